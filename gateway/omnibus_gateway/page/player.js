// Plays streamed 16-bit PCM, and lets one thing on the page sound at a time.

const DELAY_SECONDS = 0.1;
let activePlayer;

/** Stops the active player, and pauses every audio element but the one that is given. */
export function silence(except) {
  activePlayer?.stop();
  document.querySelectorAll("audio").forEach((audio) => audio === except || audio.pause());
}
document.addEventListener("play", ({ target }) => silence(target), { capture: true });

export class Player {
  seconds = 0; // This is the length of all the audio that was queued.
  onstop = () => {};
  #context;
  #sources = new Set();
  #bufferedUntil = 0;
  #rest = new Uint8Array();

  /** A phone keeps a player silent unless it is created during the click. */
  constructor(signal, sampleRate) {
    this.#context = new AudioContext({ sampleRate });
    silence();
    activePlayer = this;
    signal.addEventListener("abort", () => this.stop());
  }

  /** Queues mono audio. A chunk may end in the middle of a sample. */
  play(chunk, rate) {
    const bytes = new Uint8Array(this.#rest.length + chunk.length);
    bytes.set(this.#rest);
    bytes.set(chunk, this.#rest.length);
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    this.#rest = bytes.slice(2 * samples.length);
    this.seconds += samples.length / rate;
    if (!samples.length || !this.isActive) return;

    const buffer = new AudioBuffer({ length: samples.length, sampleRate: rate });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (this.#bufferedUntil <= this.#context.currentTime) this.#bufferedUntil = this.#context.currentTime + DELAY_SECONDS;
    source.start(this.#bufferedUntil);
    this.#bufferedUntil += buffer.duration;
    this.#sources.add(source);
    source.onended = () => this.#sources.delete(source);
  }

  /** The seconds until all the queued audio has been played. */
  get left() {
    return this.#context.state === "running" ? Math.max(0, this.#bufferedUntil - this.#context.currentTime) : 0;
  }

  /** The seconds of audio that have come out of the speakers. */
  get position() {
    return this.seconds - this.left - (this.#context.outputLatency ?? 0);
  }

  get isActive() {
    return activePlayer === this;
  }

  /** Drops the queued audio. */
  clear() {
    this.#sources.forEach((source) => source.stop());
    this.#bufferedUntil = 0;
  }

  /** Request this rate, because a browser resamples each chunk separately, which clicks at the joins. */
  get rate() {
    return Math.min(this.#context.sampleRate, 192000);
  }

  /** Resolves when playback has ended or been stopped. */
  async finished() {
    while (this.left > 0) await new Promise((resolve) => setTimeout(resolve, 100));
  }

  stop() {
    if (!this.isActive) return;
    activePlayer = null;
    this.#context.close();
    this.onstop();
  }
}

export function encodeWav(chunks, rate, channels = 1) {
  const size = chunks.reduce((sum, chunk) => sum + chunk.length, 0);
  const format = [16, 1 | (channels << 16), rate, 2 * channels * rate, (2 * channels) | (16 << 16)];
  const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", Uint32Array.from(format), "data", Uint32Array.of(size)];
  return new Blob([...header, ...chunks], { type: "audio/wav" });
}
