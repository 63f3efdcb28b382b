// Plays streamed 16-bit PCM, and records from the microphone.

const DELAY_SECONDS = 0.1;
let activePlayer;

export class Player {
  chunks = [];
  seconds = 0;
  #context = new AudioContext(); // A phone keeps it silent unless it is created during the click.
  #bufferedUntil = 0;
  #rest = new Uint8Array();

  constructor(signal) {
    activePlayer?.stop();
    activePlayer = this;
    signal.addEventListener("abort", () => this.stop());
  }

  /** Queues mono audio. A chunk may end in the middle of a sample. */
  play(chunk, rate) {
    this.chunks.push(chunk);
    const bytes = new Uint8Array(this.#rest.length + chunk.length);
    bytes.set(this.#rest);
    bytes.set(chunk, this.#rest.length);
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    this.#rest = bytes.slice(2 * samples.length);
    this.seconds += samples.length / rate;
    if (!samples.length || this.#context.state === "closed") return;

    const buffer = new AudioBuffer({ length: samples.length, sampleRate: rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (this.#bufferedUntil <= this.#context.currentTime) this.#bufferedUntil = this.#context.currentTime + DELAY_SECONDS;
    source.start(this.#bufferedUntil);
    this.#bufferedUntil += buffer.duration;
  }

  /** Request this rate, because a browser resamples each chunk separately, which clicks at the joins. */
  get rate() {
    return Math.min(this.#context.sampleRate, 192000);
  }

  /** Resolves when playback has ended or been stopped. */
  async finished() {
    const left = () => (this.#context.state === "running" ? this.#bufferedUntil - this.#context.currentTime : 0);
    while (left() > 0) await new Promise((resolve) => setTimeout(resolve, 100));
  }

  stop() {
    if (this.#context.state !== "closed") this.#context.close();
  }
}

export function encodeWav(chunks, rate, channels = 1) {
  const size = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
  const format = [16, 1 | (channels << 16), rate, 2 * channels * rate, (2 * channels) | (16 << 16)];
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", Uint32Array.from(format), "data", Uint32Array.of(size)];
  return new Blob([...header, ...chunks], { type: "audio/wav" });
}

/** Makes a form's record button fill its file field. */
export function recordInto(form, report, onRecorded = () => {}) {
  const button = form.querySelector(".record");
  const idleLabel = button.textContent;
  let recorder;
  const show = (recording) => {
    button.textContent = recording ? "Finish" : idleLabel;
    button.ariaPressed = recording;
  };
  show(false);
  button.onclick = async () => {
    if (recorder?.state === "recording") return recorder.stop();
    if (!navigator.mediaDevices) return report("A browser records only over https, or on localhost.", true);
    try {
      recorder = new MediaRecorder(await navigator.mediaDevices.getUserMedia({ audio: true }));
    } catch (error) {
      return report(`The microphone cannot be used: ${error.message}`, true);
    }
    recorder.ondataavailable = ({ data }) => {
      recorder.stream.getTracks().forEach((track) => track.stop());
      const chosen = new DataTransfer();
      chosen.items.add(new File([data], "recording", { type: data.type.split(";")[0] }));
      form.querySelector("[type=file]").files = chosen.files;
      show(false);
      report("Recorded.");
      onRecorded();
    };
    activePlayer?.stop();
    recorder.start();
    show(true);
    report("Recording…");
  };
}
