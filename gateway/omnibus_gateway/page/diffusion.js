// The panels for sounds and pictures.

import { call, events, fromBase64 } from "./api.js";
import { wav } from "./audio.js";
import { Panel, element } from "./panel.js";

const sound = new Panel("sound", async (signal) => {
  const { input, model, seconds, steps } = sound.fields;
  const json = {
    input: input.value,
    model: model.value,
    audio_length: seconds.valueAsNumber,
    num_inference_steps: steps.valueAsNumber, // an empty field goes as null, which is the default
    response_format: "pcm",
    stream_format: "sse",
  };
  sound.clear();
  const response = await call("v1/audio/generate", { json, signal });
  const pieces = [];
  for await (const event of events(response)) {
    if (event.type === "progress") sound.progress(event);
    if (event.audio) pieces.push(fromBase64(event.audio));
  }
  const [rate, channels] = ["x-sample-rate", "x-channels"].map((name) => Number(response.headers.get(name)));
  sound.showAudio(wav(pieces, rate, channels), "sound.wav");
});

const picture = new Panel("picture", async (signal) => {
  const { prompt, model, size, steps } = picture.fields;
  const json = {
    prompt: prompt.value,
    model: model.value,
    size: size.value || null,
    num_inference_steps: steps.valueAsNumber,
    stream: true,
    progress: true,
  };
  picture.clear();
  for await (const event of events(await call("v1/images/generations", { json, signal }))) {
    if (event.type === "progress") picture.progress(event);
    if (event.b64_json) {
      const src = `data:image/png;base64,${event.b64_json}`;
      picture.result.append(element("img", { src, alt: json.prompt }), element("a", { href: src, download: "picture.png" }, "Save"));
    }
  }
});

export function showMaking(stack) {
  stack.offer(sound, "sound", "audio-diffusion");
  stack.offer(picture, "image", "vision");
}
