// What the panels share. Content from a user or the server is always inserted as text, never as HTML.

import { ApiError } from "./api.js";

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Replaces the options only if the names have changed, so that an open list stays open. */
export function setOptions(select, names, preferred) {
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((option) => option.value))) return;
  const chosen = [select.value, preferred, names[0]].find((name) => names.includes(name));
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

export class Panel {
  #running;

  /** `work` runs when the form is submitted, and is given an AbortSignal. */
  constructor(id, work) {
    this.section = document.getElementById(id);
    this.form = this.section.querySelector("form");
    this.fields = this.form.elements;
    this.result = this.section.querySelector(".result");
    this.stopButton = this.form.querySelector(".stop") ?? {};
    this.bar = this.form.querySelector("progress") ?? {};
    this.stopButton.onclick = () => this.stop();
    this.form.onsubmit = (event) => {
      event.preventDefault();
      this.run(work);
    };
    this.form.onkeydown = (event) => {
      if (event.key === "Escape") this.stop();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.form.requestSubmit();
    };
  }

  report = (text, failed = false) => {
    Object.assign(this.form.querySelector("output"), { textContent: text, className: failed ? "failed" : "" });
  };

  stop() {
    this.#running?.abort();
  }

  /** `work` may return a status message to show at the end. */
  async run(work) {
    this.stop();
    const running = (this.#running = new AbortController());
    this.stopButton.hidden = false;
    this.report("Working…");
    let outcome;
    try {
      outcome = [(await work(running.signal)) ?? ""];
    } catch (error) {
      const message = error instanceof ApiError ? error.message : `It was cut off before the end (${error.message}).`;
      outcome = running.signal.aborted ? ["Stopped."] : [message, true];
    }
    running.abort();
    if (this.#running !== running) return;
    this.report(...outcome);
    if (document.activeElement === this.stopButton) this.form.querySelector(".go").focus();
    this.stopButton.hidden = this.bar.hidden = true;
  }

  progress({ step, total }) {
    Object.assign(this.bar, { hidden: false, max: total, value: step });
    this.report(`Step ${step} of ${total}`);
  }

  clear() {
    this.result.querySelectorAll("audio").forEach((audio) => URL.revokeObjectURL(audio.src));
    this.result.replaceChildren();
  }

  showAudio(file, name) {
    const src = URL.createObjectURL(file);
    this.result.append(element("audio", { controls: true, src }), element("a", { href: src, download: name }, "Save"));
  }
}
