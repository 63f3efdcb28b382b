// Playing 16-bit samples as they come, and recording.

const DELAY_SECONDS = 0.1;
let playing;

export class Player {
  pieces = [];
  seconds = 0;
  #context = new AudioContext(); // made in the click, or a phone would keep it silent
  #dryAt = 0;
  #rest = new Uint8Array();

  constructor(signal) {
    playing?.stop();
    playing = this;
    signal.addEventListener("abort", () => this.stop());
  }

  /** Mono. A piece may end in the middle of a sample. */
  play(piece, rate) {
    this.pieces.push(piece);
    const bytes = new Uint8Array(this.#rest.length + piece.length);
    bytes.set(this.#rest);
    bytes.set(piece, this.#rest.length);
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    this.#rest = bytes.slice(2 * samples.length);
    this.seconds += samples.length / rate;
    if (!samples.length || this.#context.state === "closed") return;

    const buffer = new AudioBuffer({ length: samples.length, sampleRate: rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (this.#dryAt <= this.#context.currentTime) this.#dryAt = this.#context.currentTime + DELAY_SECONDS;
    source.start(this.#dryAt);
    this.#dryAt += buffer.duration;
  }

  /** The rate to ask for. A browser resamples each piece by itself, which would click at their joins. */
  get rate() {
    return Math.min(this.#context.sampleRate, 192000);
  }

  /** Resolves when it has been heard, or stopped. */
  async finished() {
    const left = () => (this.#context.state === "running" ? this.#dryAt - this.#context.currentTime : 0);
    while (left() > 0) await new Promise((resolve) => setTimeout(resolve, 100));
  }

  stop() {
    if (this.#context.state !== "closed") this.#context.close();
  }
}

export function wav(pieces, rate, channels = 1) {
  const size = pieces.reduce((sum, piece) => sum + piece.length, 0);
  const format = [16, 1 | (channels << 16), rate, 2 * channels * rate, (2 * channels) | (16 << 16)];
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", Uint32Array.from(format), "data", Uint32Array.of(size)];
  return new Blob([...header, ...pieces], { type: "audio/wav" });
}

/** Makes a form's record button fill its file field. */
export function recordInto(form, report, then = () => {}) {
  const button = form.querySelector(".record");
  const idle = button.textContent;
  let recorder;
  const show = (recording) => {
    button.textContent = recording ? "Finish" : idle;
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
      then();
    };
    playing?.stop();
    recorder.start();
    show(true);
    report("Recording…");
  };
}
