// The panel for a live conversation over /v1/realtime.

import { ApiError, fromBase64, openRealtime, toBase64 } from "./api.js";
import { element, followEnd } from "./dom.js";
import { Microphone } from "./microphone.js";
import { Panel } from "./panel.js";
import { Player } from "./player.js";
import { stack, chatParts } from "./stack.js";

const RATE = 24000;
const AUDIBLE = 328; // A sample of this size is 40 dB below full scale.

let canTranscribe = false;

/** Sends the microphone, and shows and plays the events that come back. Times are in seconds. */
class Conversation {
  #socket;
  #player;
  #lines = new Map(); // Each item has a paragraph, by its id.
  #sent = 0;
  #sentAt;
  #silence;
  #spokeUntil;
  #answer; // This has the id of the last spoken answer, and where it starts in the player's audio.
  failure;

  constructor(socket, player, microphone, session) {
    this.#socket = socket;
    this.#player = player;
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    socket.onopen = () => {
      this.#send("session.update", { session });
      microphone.onaudio = (bytes) => {
        this.#send("input_audio_buffer.append", { audio: toBase64(bytes) });
        this.#sent += bytes.length / 2 / RATE;
        this.#sentAt = performance.now() / 1000;
      };
    };
  }

  #send(type, fields) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify({ type, ...fields }));
  }

  #receive(event) {
    const id = event.item_id;
    switch (event.type) {
      case "session.created":
      case "session.updated":
        this.#silence = (event.session.audio.input?.turn_detection?.silence_duration_ms ?? 0) / 1000;
        return talk.report("Listening…");
      case "input_audio_buffer.speech_started":
        this.#interrupt();
        this.#line(id, "user").append(...(canTranscribe ? [] : ["(No transcriber is running to write this down.)"]));
        this.failure = null;
        return talk.report("Listening…");
      case "input_audio_buffer.speech_stopped":
        this.#spokeUntil = this.#sentAt - this.#sent + event.audio_end_ms / 1000 - this.#silence;
        return;
      case "conversation.item.input_audio_transcription.delta":
        this.#line(id, "user").append(event.delta);
        break;
      case "conversation.item.input_audio_transcription.completed":
        this.#line(id, "user").textContent = event.transcript;
        this.#line(id, "user").hidden = !event.transcript;
        break;
      case "response.output_text.delta":
      case "response.output_audio_transcript.delta":
        this.#line(id, "assistant").append(event.delta);
        break;
      case "response.output_audio.delta":
        this.#play(id, fromBase64(event.delta));
        break;
      case "conversation.item.truncated":
        return this.#send("conversation.item.retrieve", { item_id: id });
      case "conversation.item.retrieved": {
        const [{ transcript, text } = {}] = event.item.content;
        this.#line(event.item.id, "assistant").textContent = `${(transcript ?? text ?? "").trim()}…`;
        break;
      }
      case "response.done": {
        const { status, status_details, output } = event.response;
        if (status === "failed") this.#fail(status_details.error);
        // An answer that was cut short shows only the words that the history keeps.
        if (status !== "completed") output.forEach((item) => this.#send("conversation.item.retrieve", { item_id: item.id }));
        return;
      }
      case "conversation.item.input_audio_transcription.failed":
      case "error":
        return this.#fail(event.error);
    }
  }

  #line(id, className) {
    if (!this.#lines.has(id)) this.#lines.set(id, talk.result.appendChild(element("p", { className, dir: "auto" })));
    return this.#lines.get(id);
  }

  #play(id, bytes) {
    if (this.#answer?.id !== id) this.#answer = { id, start: this.#player.seconds };
    this.#player.play(bytes, RATE);
    const samples = new Int16Array(bytes.buffer);
    const first = this.#spokeUntil ? samples.findIndex((sample) => Math.abs(sample) >= AUDIBLE) : -1;
    if (first < 0) return;
    const heardAt = performance.now() / 1000 + this.#player.left - (samples.length - first) / RATE;
    this.#line(id, "assistant").after(element("p", { className: "hint" }, `Delay ${(heardAt - this.#spokeUntil).toFixed(2)} s`));
    this.#spokeUntil = null;
  }

  /** Audio arrives faster than it plays, so only the page knows how much of the answer was heard. */
  #interrupt() {
    const { seconds, left } = this.#player;
    if (!left) return;
    this.#player.clear();
    const audio_end_ms = Math.max(0, Math.round(1000 * (seconds - left - this.#answer.start)));
    this.#send("conversation.item.truncate", { item_id: this.#answer.id, content_index: 0, audio_end_ms });
  }

  #fail(error) {
    this.failure = error.message ?? error.code;
    talk.report(this.failure, true);
  }
}

const talk = new Panel("talk", async (signal) => {
  const { model, mute } = talk.fields;
  const player = Object.assign(new Player(signal, RATE), { onstop: () => talk.stop() });
  const microphone = new Microphone(signal, RATE);
  const session = {
    type: "realtime",
    output_modalities: [chatParts(model.value).speech ? "audio" : "text"],
    audio: { input: { transcription: canTranscribe ? { delay: "low" } : null } },
  };
  mute.onclick = () => {
    mute.ariaPressed = mute.ariaPressed === "false";
    if (mute.ariaPressed === "true") return microphone.mute();
    microphone.unmute().catch((error) => {
      mute.ariaPressed = true;
      talk.report(error.message, true);
    });
  };
  showCall(true);
  signal.addEventListener("abort", () => showCall(false));
  talk.clear();

  await microphone.start();
  const socket = await openRealtime(model.value, signal);
  const conversation = new Conversation(socket, player, microphone, session);
  const { reason } = await new Promise((resolve) => (socket.onclose = resolve));
  throw new ApiError(conversation.failure || reason || "The connection to the gateway was lost.");
});

talk.section.addEventListener("leave", () => talk.stop());
followEnd(talk.result, talk.goButton.parentElement);

function showCall(isOpen) {
  if (isOpen && document.activeElement === talk.goButton) talk.stopButton.focus();
  talk.goButton.hidden = talk.fields.model.disabled = isOpen;
  Object.assign(talk.fields.mute, { hidden: !isOpen, ariaPressed: false });
}

export function showTalk() {
  const { model } = talk.fields;
  // The tab of an open call stays, even while its workers restart.
  if (!model.disabled) {
    // Until a pipeline has started, nothing says whether it takes speech.
    talk.listModels("chat", stack.names("pipeline").filter((name) => !stack.card("pipeline", name) || chatParts(name).hearing));
    canTranscribe = stack.cards("transcriber").length > 0;
  }
  talk.waitFor(Object.values(chatParts(model.value)));
}
