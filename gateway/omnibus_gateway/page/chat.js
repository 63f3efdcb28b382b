// The panel for a chat, typed or spoken.

import { call, dataUri, events, fromBase64 } from "./api.js";
import { Player, recordInto } from "./audio.js";
import { Panel, element } from "./panel.js";

let models = [];
let history = [];

const chat = new Panel("chat", async (signal) => {
  const { text, file, model, aloud } = chat.fields;
  const [typed, recording] = [text.value.trim(), file.files[0]];
  if (!typed && !recording) return "Type a message first.";
  const player = aloud.checked && able().speaks && new Player(signal);
  const content = typed ? [{ type: "text", text: typed }] : [];
  if (recording) content.push({ type: "audio_url", audio_url: { url: await dataUri(recording) } });
  text.value = file.value = "";
  const turns = history;
  const question = element("p", { className: "user", dir: "auto" }, typed || "(spoken)");
  const answer = element("p", { className: "assistant", dir: "auto" });
  chat.result.append(question, answer);

  const json = { model: model.value, messages: [...turns, { role: "user", content }], stream: true, modalities: ["text"] };
  if (player) {
    Object.assign(json, { modalities: ["text", "audio"], audio: { voice: "default", format: "pcm16" }, sample_rate: player.rate });
  }
  const askedAt = performance.now();
  let note = "";
  try {
    for await (const { choices } of events(await call("v1/chat/completions", { json, signal }))) {
      const { delta, finish_reason } = choices[0];
      if (delta.content) answer.append(delta.content);
      if (delta.audio?.data && player) {
        note ||= `First audio after ${Math.round(performance.now() - askedAt)} ms.`;
        player.play(fromBase64(delta.audio.data), json.sample_rate);
      }
      if (finish_reason === "length") note += " The answer was cut at its limit.";
    }
  } finally {
    // An interrupted answer stays in the chat as far as it came. A question with none can be asked again.
    if (answer.textContent) {
      turns.push({ role: "user", content }, { role: "assistant", content: answer.textContent });
    } else {
      question.remove();
      answer.remove();
      text.value ||= typed;
    }
  }
  chat.report(note);
  if (player) await player.finished();
  return note;
});
recordInto(chat.form, chat.report, () => chat.form.requestSubmit());

function able() {
  const has = models.find((card) => card.name === chat.fields.model.value)?.capabilities ?? {};
  const omni = has.stages?.includes("audio-decoder");
  return { hears: has.transcriber || omni, speaks: has.tts || omni };
}

function showAbilities() {
  chat.form.querySelector(".record").hidden = !able().hears;
  chat.fields.aloud.parentElement.hidden = !able().speaks;
}
chat.fields.model.onchange = showAbilities;

document.getElementById("new-chat").onclick = () => {
  chat.stop();
  chat.clear();
  history = [];
};

export function showChat(stack) {
  models = stack.cards("pipeline", "thinker");
  stack.offer(chat, "chat", "pipeline", "thinker");
  showAbilities();
}
