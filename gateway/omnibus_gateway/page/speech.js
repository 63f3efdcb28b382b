// The panels for speech: speaking, voices and transcribing.

import { call, chunks, events } from "./api.js";
import { Player, recordInto, wav } from "./audio.js";
import { Panel, element, offer } from "./panel.js";

let speakers = []; // the cards of the speech models
let uploads = [];

const figure = (id, text) => (document.getElementById(id).textContent = text);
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
  const askedAt = performance.now();
  for await (const piece of chunks((await call("v1/audio/speech", { json, signal })).body)) {
    const waited = performance.now() - askedAt;
    if (!player.pieces.length) figure("first-audio", `${Math.round(waited)} ms`);
    player.play(piece, json.sample_rate);
    figure("audio-seconds", `${player.seconds.toFixed(1)} s`);
    figure("pace", `${((1000 * player.seconds) / waited).toFixed(1)} × real time`);
    figures.hidden = false;
    speak.report("Playing…");
  }
  speak.showAudio(wav(player.pieces, json.sample_rate), "speech.wav");
  await player.finished();
});

function offerVoices() {
  const able = speakers.find((card) => card.name === speak.fields.model.value)?.capabilities ?? {};
  const fits = (upload) => (upload.embedding_dim ? upload.embedding_dim === able.embedding_length : able.reference_audio);
  const own = [...(able.supported_speakers ?? []), ...(able.precomputed_speakers ?? [])];
  const names = [...(own.length ? own : ["default"]), ...uploads.filter(fits).map((upload) => upload.name)];
  offer(speak.fields.voice, [...new Set(names)]);
  document.getElementById("instructions").hidden = !able.instructions;
}
speak.fields.model.onchange = offerVoices;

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
  offerVoices();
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
  for await (const event of events(await call("v1/audio/transcriptions", { body, signal }))) {
    if (event.delta) transcribe.result.append(event.delta);
  }
  return transcribe.result.textContent ? "" : "No speech was heard.";
});
recordInto(transcribe.form, transcribe.report, () => transcribe.form.requestSubmit());

export function showSpeech(stack) {
  speakers = stack.cards("tts");
  stack.offer(speak, "speech", "tts");
  stack.offer(transcribe, "transcription", "transcriber");
  offerVoices();
  document.getElementById("no-cloner").hidden = speakers.some((card) => card.capabilities.reference_audio);
}
