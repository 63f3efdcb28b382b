// The panels for the diffusion models, which generate sounds and images.

import { call, readEvents, fromBase64 } from "./api.js";
import { element } from "./dom.js";
import { Panel } from "./panel.js";
import { encodeWav } from "./player.js";

const sound = new Panel("sound", async (signal) => {
  const { input, model, audio_length, num_inference_steps } = sound.fields;
  const json = {
    input: input.value,
    model: model.value,
    audio_length: audio_length.valueAsNumber,
    num_inference_steps: num_inference_steps.valueAsNumber, // An empty field is sent as null, which selects the default.
    response_format: "pcm",
    stream_format: "sse",
  };
  sound.clear();
  const response = await call("v1/audio/generate", { json, signal });
  const chunks = [];
  for await (const event of readEvents(response)) {
    if (event.type === "progress") sound.progress(event);
    if (event.audio) chunks.push(fromBase64(event.audio));
  }
  const [rate, channels] = ["x-sample-rate", "x-channels"].map((name) => Number(response.headers.get(name)));
  sound.showAudio(encodeWav(chunks, rate, channels), "sound.wav");
});

const image = new Panel("image", async (signal) => {
  const { prompt, model, size, num_inference_steps } = image.fields;
  const json = {
    prompt: prompt.value,
    model: model.value,
    size: size.value || null,
    num_inference_steps: num_inference_steps.valueAsNumber,
    stream: true,
    progress: true,
  };
  image.clear();
  for await (const event of readEvents(await call("v1/images/generations", { json, signal }))) {
    if (event.type === "progress") image.progress(event);
    if (event.b64_json) {
      const src = `data:image/png;base64,${event.b64_json}`;
      image.result.append(element("img", { src, alt: json.prompt }), element("a", { href: src, download: "image.png" }, "Save"));
    }
  }
});

export function showDiffusion() {
  sound.offerModels("sound", "audio-diffusion");
  image.offerModels("image", "vision");
}
