// The panel that speaks a text.

import { ApiError, call, fromBase64, readEvents } from "./api.js";
import { byId, setOptions } from "./dom.js";
import { Panel } from "./panel.js";
import { Player, encodeWav } from "./player.js";
import { stack } from "./stack.js";
import { uploads } from "./voices.js";
import { Words } from "./words.js";

const figures = document.querySelector(".figures");
const capabilities = () => stack.card("tts", speak.fields.model.value)?.capabilities ?? {};

const speak = new Panel("speak", async (signal) => {
  const { input, model, voice, speed, instructions, word_timestamps } = speak.fields;
  const player = new Player(signal);
  const json = {
    input: input.value,
    model: model.value,
    voice: voice.value,
    speed: speed.valueAsNumber,
    instructions: instructions.value || null,
    sample_rate: player.rate,
    response_format: "pcm",
    stream_format: "sse",
    word_timestamps: byId("align").hidden ? Boolean(capabilities().times_words) : word_timestamps.checked,
  };
  speak.clear();
  figures.hidden = true;
  const words = new Words(byId("words"));
  words.followPlayer(player);
  const chunks = [];
  const offerAudio = () => words.followElement(speak.showAudio(encodeWav(chunks, json.sample_rate), "speech.wav"));
  const requestedAt = performance.now();
  try {
    for await (const event of readEvents(await call("v1/audio/speech", { json, signal }))) {
      if (event.timestamps) words.add(event.timestamps);
      if (event.finish_reason === "length") throw new ApiError("The model did not stop by itself, so its speech was cut.");
      if (!event.audio) continue;
      chunks.push(fromBase64(event.audio));
      player.play(chunks.at(-1), json.sample_rate);
      showFigures(player.seconds, performance.now() - requestedAt);
      speak.report(player.isActive ? "Playing…" : "Working…");
    }
  } catch (error) {
    // After a failure there is no file, since it would pass for the whole speech.
    if (chunks.length && speak.wasStopped(signal)) offerAudio();
    throw error;
  }
  offerAudio();
  await player.finished();
});

function showFigures(seconds, waitedMilliseconds) {
  if (figures.hidden) byId("first-audio").textContent = `${Math.round(waitedMilliseconds)} ms`;
  byId("audio-seconds").textContent = `${seconds.toFixed(1)} s`;
  byId("pace").textContent = `${((1000 * seconds) / waitedMilliseconds).toFixed(1)} × real time`;
  figures.hidden = false;
}

export function showSpeak() {
  speak.offerModels("speech", "tts");
  const { supported_speakers = [], precomputed_speakers = [], embedding_length, reference_audio, instructions, times_words } = capabilities();
  const fits = (upload) => (upload.embedding_dim ? upload.embedding_dim === embedding_length : reference_audio);
  const builtIn = [...supported_speakers, ...precomputed_speakers];
  const names = [...(builtIn.length ? builtIn : ["default"]), ...uploads.filter(fits).map((upload) => upload.name)];
  setOptions(speak.fields.voice, [...new Set(names)]);
  byId("instructions").hidden = !instructions;
  // A transcriber can time the words of any other model. That may delay the speech, so the user chooses.
  byId("align").hidden = times_words !== false || !stack.cards("transcriber").some((card) => card.capabilities.word_timestamps);
}
