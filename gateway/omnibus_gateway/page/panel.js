// What the panels share: a form that runs one piece of work at a time, and waits for its models.

import { ApiError } from "./api.js";
import { byId, element, setOptions, setText } from "./dom.js";
import { stack } from "./stack.js";
import { describeNeeds } from "./status.js";

const MEGABYTE = 1024 * 1024;

export class Panel {
  #running;
  #notice = element("p", { className: "hint", role: "status" });

  /** `work` runs when the form is submitted and `accepts()` is true. It is given an AbortSignal. */
  constructor(id, work, accepts = () => true) {
    this.section = byId(id);
    this.tab = byId(`${id}-tab`);
    this.form = this.section.querySelector("form");
    this.fields = this.form.elements;
    this.result = this.section.querySelector(".result");
    this.goButton = this.form.querySelector(".go");
    this.stopButton = this.form.querySelector(".stop");
    this.fileField = this.form.querySelector("[type=file]");
    this.bar = this.form.querySelector("progress") ?? {};
    this.form.append(this.#notice);
    this.stopButton.onclick = () => this.stop();
    this.form.onsubmit = (event) => {
      event.preventDefault();
      if (!this.goButton.disabled && !this.goButton.hidden && accepts()) this.run(work);
    };
    this.form.onkeydown = (event) => {
      if (event.key === "Escape") this.stop();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.form.requestSubmit();
    };
    // The second click of a double click would undo or repeat the first.
    const ignoreRepeat = (event) => {
      if (event.detail < 2 || !event.target.closest("button")) return;
      event.preventDefault();
      event.stopPropagation();
    };
    this.form.addEventListener("click", ignoreRepeat, { capture: true });
  }

  report(text, failed = false) {
    setText(this.form.querySelector("output"), text, failed ? "failed" : "");
  }

  stop() {
    this.#running?.abort();
  }

  get isRunning() {
    return this.#running?.signal.aborted === false;
  }

  /** Says whether the work with this signal was stopped, and no other has taken its place. */
  wasStopped(signal) {
    return signal.aborted && this.#running.signal === signal;
  }

  /** `work` may return a status message to show at the end. Resolves to whether it ran to its end. */
  async run(work) {
    this.stop();
    const running = (this.#running = new AbortController());
    running.signal.addEventListener("abort", () => {
      this.report("Stopped.");
      if (document.activeElement === this.stopButton) queueMicrotask(() => this.goButton.focus());
      this.stopButton.hidden = this.bar.hidden = true;
    });
    this.stopButton.hidden = false;
    this.report("Working…");
    let message;
    let failed = false;
    try {
      message = (await work(running.signal)) ?? "";
    } catch (error) {
      [message, failed] = [this.#explain(error), true];
    }
    if (running.signal.aborted) return false;
    running.abort();
    this.report(message, failed);
    return !failed;
  }

  /** An error starts with a field's name in the API, and the user knows only its label. */
  #explain(error) {
    if (!(error instanceof ApiError)) return `It was cut off before the end (${error.message}).`;
    if (!error.message.startsWith(`${error.param}: `)) return error.message;
    const problem = error.message.slice(`${error.param}: `.length);
    const field = this.fields.namedItem(error.param);
    if (!field || field === this.fileField) return problem;
    return `${[...field.labels[0].childNodes].find((node) => node instanceof Text).data.trim()}: ${problem}`;
  }

  /** Returns the form as a request's body. A file that is too large is refused before it is uploaded. */
  formData() {
    const { files, dataset } = this.fileField;
    if (files[0].size > dataset.maxMb * MEGABYTE) {
      throw new ApiError(`This file is too large. The limit is ${dataset.maxMb} MB. Shorten it, or save it as mp3.`);
    }
    return new FormData(this.form);
  }

  /** Offers these models, with the stack's default for their kind. A panel that has none has no tab. */
  listModels(kind, names) {
    this.tab.hidden = !names.length;
    setOptions(this.fields.model, names.toSorted(), names.includes(stack.defaults[kind]) ? stack.defaults[kind] : names[0]);
  }

  /** Holds the form back until each `{ stage, model }` takes requests. */
  waitFor(parts) {
    const { mustWait, text } = describeNeeds(parts);
    this.goButton.disabled = mustWait;
    setText(this.#notice, text, "hint waiting");
  }

  /** Offers the models of one stage, and waits for the chosen one. */
  offerModels(kind, stage) {
    this.listModels(kind, stack.names(stage));
    this.waitFor([{ stage, model: this.fields.model.value }]);
  }

  progress({ step, total }) {
    Object.assign(this.bar, { hidden: false, max: total, value: step });
    this.report(`Step ${step} of ${total}`);
  }

  clear() {
    this.result.querySelectorAll("a").forEach((link) => URL.revokeObjectURL(link.href));
    this.result.replaceChildren();
  }

  offerFile(file, name, label = "Save") {
    return this.result.appendChild(element("a", { href: URL.createObjectURL(file), download: name }, label));
  }

  showAudio(file, name) {
    const link = this.offerFile(file, name);
    return this.result.insertBefore(element("audio", { controls: true, src: link.href }), link);
  }
}
