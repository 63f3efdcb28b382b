// The panel for a chat, typed or spoken.

import { call, toDataUri, readEvents, fromBase64 } from "./api.js";
import { Player, recordInto } from "./audio.js";
import { Panel, element } from "./panel.js";

let models = [];
let history = [];

const chat = new Panel("chat", async (signal) => {
  const { text, file, model, aloud } = chat.fields;
  const [typed, recording] = [text.value.trim(), file.files[0]];
  if (!typed && !recording) return "Type a message first.";
  const player = aloud.checked && abilities().givesAudio && new Player(signal);
  const content = typed ? [{ type: "text", text: typed }] : [];
  if (recording) content.push({ type: "audio_url", audio_url: { url: await toDataUri(recording) } });
  text.value = file.value = "";
  const messages = history;
  const question = element("p", { className: "user", dir: "auto" }, typed || "(spoken)");
  const answer = element("p", { className: "assistant", dir: "auto" });
  chat.result.append(question, answer);

  const json = { model: model.value, messages: [...messages, { role: "user", content }], stream: true, modalities: ["text"] };
  if (player) {
    Object.assign(json, { modalities: ["text", "audio"], audio: { voice: "default", format: "pcm16" }, sample_rate: player.rate });
  }
  const requestedAt = performance.now();
  let note = "";
  try {
    for await (const { choices } of readEvents(await call("v1/chat/completions", { json, signal }))) {
      const { delta, finish_reason } = choices[0];
      if (delta.content) answer.append(delta.content);
      if (delta.audio?.data && player) {
        note ||= `First audio after ${Math.round(performance.now() - requestedAt)} ms.`;
        player.play(fromBase64(delta.audio.data), json.sample_rate);
      }
      if (finish_reason === "length") note += " The answer was cut at its limit.";
    }
  } finally {
    // A partial answer stays in the chat. A question with no answer goes back into the input field.
    if (answer.textContent) {
      messages.push({ role: "user", content }, { role: "assistant", content: answer.textContent });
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

function abilities() {
  const capabilities = models.find((card) => card.name === chat.fields.model.value)?.capabilities ?? {};
  const omni = capabilities.stages?.includes("audio-decoder");
  return { takesAudio: capabilities.transcriber || omni, givesAudio: capabilities.tts || omni };
}

function showAbilities() {
  chat.form.querySelector(".record").hidden = !abilities().takesAudio;
  chat.fields.aloud.parentElement.hidden = !abilities().givesAudio;
}
chat.fields.model.onchange = showAbilities;

document.getElementById("new-chat").onclick = () => {
  chat.stop();
  chat.clear();
  history = [];
};

export function showChat(stack) {
  models = stack.cards("pipeline", "thinker");
  stack.offerModels(chat, "chat", "pipeline", "thinker");
  showAbilities();
}
