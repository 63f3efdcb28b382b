// Streams or records the microphone.

import { ApiError } from "./api.js";
import { silence } from "./player.js";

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

/** Makes a panel's record button fill its file field. Stopping or leaving the panel discards the recording. */
export function recordInto(panel, { maxSeconds, onRecorded }) {
  const button = panel.form.querySelector(".record");
  let isOpen = false;
  let recorder;
  const show = (open) => {
    isOpen = panel.goButton.hidden = button.ariaPressed = open;
    button.textContent = open ? "Finish" : "Record";
  };

  async function record(signal) {
    show(true);
    signal.addEventListener("abort", () => show(false));
    silence();
    panel.report("Waiting for the microphone…");
    const stream = await openMicrophone(true);
    if (signal.aborted) return release(stream);
    signal.addEventListener("abort", () => release(stream)); // This also ends the recorder.

    recorder = new MediaRecorder(stream);
    recorder.start();
    panel.report("Recording…");
    const timer = setTimeout(() => recorder.stop(), 1000 * maxSeconds);
    const { data } = await new Promise((resolve) => (recorder.ondataavailable = resolve));
    clearTimeout(timer);
    signal.throwIfAborted();
    const chosen = new DataTransfer();
    chosen.items.add(new File([data], "recording", { type: data.type.split(";")[0] }));
    panel.fileField.files = chosen.files;
    return "Recorded.";
  }

  show(false);
  panel.section.addEventListener("leave", () => isOpen && panel.stop());
  button.onclick = async () => {
    if (isOpen) return recorder?.state === "recording" ? recorder.stop() : panel.stop();
    if (await panel.run(record)) onRecorded?.();
  };
}
