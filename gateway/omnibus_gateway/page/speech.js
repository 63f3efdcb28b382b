// The panels for speech: speaking, voices and transcribing.

import { call, readChunks, readEvents } from "./api.js";
import { Player, encodeWav, recordInto } from "./audio.js";
import { Panel, element, setOptions } from "./panel.js";

let ttsCards = []; // These are the cards of the speech models.
let uploads = [];

const showFigure = (id, text) => (document.getElementById(id).textContent = text);
const figures = document.querySelector(".figures");

const speak = new Panel("speak", async (signal) => {
  const { input, model, voice, speed, instructions } = speak.fields;
  const player = new Player(signal);
  const json = {
    input: input.value,
    model: model.value,
    voice: voice.value,
    speed: speed.valueAsNumber,
    instructions: instructions.value || null,
    sample_rate: player.rate,
    response_format: "pcm",
    stream_format: "audio",
  };
  speak.clear();
  figures.hidden = true;
  const chunks = [];
  const requestedAt = performance.now();
  for await (const chunk of readChunks((await call("v1/audio/speech", { json, signal })).body)) {
    const waited = performance.now() - requestedAt;
    if (!chunks.length) showFigure("first-audio", `${Math.round(waited)} ms`);
    chunks.push(chunk);
    player.play(chunk, json.sample_rate);
    showFigure("audio-seconds", `${player.seconds.toFixed(1)} s`);
    showFigure("pace", `${((1000 * player.seconds) / waited).toFixed(1)} × real time`);
    figures.hidden = false;
    speak.report("Playing…");
  }
  speak.showAudio(encodeWav(chunks, json.sample_rate), "speech.wav");
  await player.finished();
});

function showVoices() {
  const capabilities = ttsCards.find((card) => card.name === speak.fields.model.value)?.capabilities ?? {};
  const fits = (upload) => (upload.embedding_dim ? upload.embedding_dim === capabilities.embedding_length : capabilities.reference_audio);
  const builtIn = [...(capabilities.supported_speakers ?? []), ...(capabilities.precomputed_speakers ?? [])];
  const names = [...(builtIn.length ? builtIn : ["default"]), ...uploads.filter(fits).map((upload) => upload.name)];
  setOptions(speak.fields.voice, [...new Set(names)]);
  document.getElementById("instructions").hidden = !capabilities.instructions;
}
speak.fields.model.onchange = showVoices;

const voices = new Panel("voices", async (signal) => {
  const { name } = await (await call("v1/audio/voices", { body: new FormData(voices.form), signal })).json();
  voices.form.reset();
  await listUploads();
  return `Added ${name}.`;
});
recordInto(voices.form, voices.report);

export async function listUploads() {
  uploads = (await (await call("v1/audio/voices")).json()).uploaded_voices;
  voices.result.replaceChildren(
    ...uploads.map(({ name }) => {
      const onclick = () => confirm(`Delete the voice ${name} for everyone?`) && voices.run(() => remove(name));
      return element("li", {}, element("bdi", {}, name), element("button", { onclick, ariaLabel: `Delete ${name}` }, "Delete"));
    }),
  );
  showVoices();
}

async function remove(name) {
  await call(`v1/audio/voices/${encodeURIComponent(name)}`, { method: "DELETE" });
  await listUploads();
  voices.fields.name.focus();
  return `Deleted ${name}.`;
}

const transcribe = new Panel("transcribe", async (signal) => {
  const body = new FormData(transcribe.form);
  body.set("stream", "true");
  transcribe.clear();
  for await (const event of readEvents(await call("v1/audio/transcriptions", { body, signal }))) {
    if (event.delta) transcribe.result.append(event.delta);
  }
  return transcribe.result.textContent ? "" : "No speech was heard.";
});
recordInto(transcribe.form, transcribe.report, () => transcribe.form.requestSubmit());

export function showSpeech(stack) {
  ttsCards = stack.cards("tts");
  stack.offerModels(speak, "speech", ttsCards);
  stack.offerModels(transcribe, "transcription", stack.cards("transcriber"));
  showVoices();
  document.getElementById("no-cloner").hidden = ttsCards.some((card) => card.capabilities.reference_audio);
}
