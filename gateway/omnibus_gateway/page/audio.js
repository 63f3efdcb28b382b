// Plays streamed 16-bit PCM, and records from the microphone.

import { ApiError } from "./api.js";

const DELAY_SECONDS = 0.1;
let activePlayer;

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
    activePlayer?.stop();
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
    if (!samples.length || this.#context.state === "closed") return;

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
    if (activePlayer !== this) return;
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

async function openMicrophone(audio) {
  if (!navigator.mediaDevices) throw new ApiError("A browser records only over https, or on localhost.");
  return navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new ApiError(`The microphone cannot be used: ${error.message}`);
  });
}

const release = (stream) => stream?.getTracks().forEach((track) => track.stop());

/** Streams the microphone as 16-bit PCM. While it is muted, the device is released and the audio is silence. */
export class Microphone {
  onaudio = () => {};
  #context = new AudioContext(); // Some browsers capture only at the device's own rate.
  #filter;
  #source;
  #rate;
  #muted = true;

  constructor(signal, rate) {
    this.#rate = rate;
    // The filter removes what would alias at the lower rate.
    this.#filter = new BiquadFilterNode(this.#context, { frequency: 0.4 * Math.min(rate, this.#context.sampleRate) });
    signal.addEventListener("abort", () => {
      this.mute();
      this.#context.close();
    });
  }

  async start() {
    await this.unmute();
    await this.#context.audioWorklet.addModule("page/capture.js");
    const options = { channelCount: 1, channelCountMode: "explicit", processorOptions: { rate: this.#rate } };
    const capture = new AudioWorkletNode(this.#context, "capture", options);
    capture.port.onmessage = ({ data }) => this.onaudio(new Uint8Array(data.buffer));
    this.#filter.connect(capture).connect(this.#context.destination);
  }

  async unmute() {
    this.#muted = false;
    const mediaStream = await openMicrophone({ echoCancellation: true, noiseSuppression: true });
    if (this.#muted || this.#source) return release(mediaStream); // Things changed while the browser asked.
    this.#source = new MediaStreamAudioSourceNode(this.#context, { mediaStream });
    this.#source.connect(this.#filter);
  }

  mute() {
    this.#muted = true;
    release(this.#source?.mediaStream);
    this.#source?.disconnect();
    this.#source = null;
  }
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
    try {
      recorder = new MediaRecorder(await openMicrophone(true));
    } catch (error) {
      return report(error.message, true);
    }
    recorder.ondataavailable = ({ data }) => {
      release(recorder.stream);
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
