// An audio worklet that resamples its input, and posts it as 16-bit PCM.

const CHUNK_SECONDS = 0.04;
const SILENCE = new Float32Array(128);

class Capture extends AudioWorkletProcessor {
  #filled = 0;
  #previous = 0;
  #position = 0; // This is where the next output lies, in input samples after the previous one.

  constructor({ processorOptions: { rate } }) {
    super();
    this.step = sampleRate / rate;
    this.chunk = new Int16Array(Math.round(CHUNK_SECONDS * rate));
  }

  process([[samples = SILENCE]]) {
    for (const sample of samples) {
      for (; this.#position < 1; this.#position += this.step) this.#add(this.#previous + this.#position * (sample - this.#previous));
      this.#position -= 1;
      this.#previous = sample;
    }
    return true;
  }

  #add(sample) {
    this.chunk[this.#filled++] = 32767 * Math.max(-1, Math.min(1, sample));
    if (this.#filled < this.chunk.length) return;
    this.port.postMessage(this.chunk);
    this.#filled = 0;
  }
}

registerProcessor("capture", Capture);
