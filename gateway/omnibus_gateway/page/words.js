// Shows the words of speech, and lights the one that is being said.

import { element } from "./dom.js";

const UNSPACED = /[\u3001-\u30ff\u3400-\u9fff\uff01-\uff9f]/; // Chinese and Japanese have no spaces between words.

export class Words {
  #paragraph;
  #words = [];
  #lit;

  constructor(paragraph) {
    this.#paragraph = paragraph;
    paragraph.replaceChildren();
  }

  add(timestamps) {
    for (const { word, start_ms, end_ms } of timestamps) {
      const isJoined = UNSPACED.test(word[0]) && UNSPACED.test(this.#words.at(-1)?.node.textContent.at(-1));
      const node = element("span", {}, word);
      this.#paragraph.append(isJoined ? "" : " ", node);
      this.#words.push({ node, start: start_ms / 1000, end: end_ms / 1000 });
    }
  }

  /** Lights the word at this time of the audio. In a pause, no word is lit. */
  light(seconds) {
    const node = this.#words.find(({ start, end }) => start <= seconds && seconds < end)?.node;
    if (node === this.#lit) return;
    this.#lit?.removeAttribute("aria-current");
    this.#lit = node;
    if (!node) return;
    node.ariaCurrent = true;
    this.#paragraph.scrollTop = node.offsetTop - this.#paragraph.clientHeight / 3;
  }

  /** Lights the words of a streaming player, until it stops. */
  async followPlayer(player) {
    for (; player.isActive; await new Promise(requestAnimationFrame)) this.light(player.position);
    this.light(-1);
  }

  /** Lights the words of an audio element. Its `timeupdate` comes too seldom for short words. */
  followElement(audio) {
    audio.onseeked = () => this.light(audio.currentTime);
    audio.onended = () => this.light(-1);
    audio.onplay = async () => {
      for (; !audio.paused; await new Promise(requestAnimationFrame)) this.light(audio.currentTime);
    };
  }
}
