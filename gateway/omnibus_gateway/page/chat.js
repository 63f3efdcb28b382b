// The panel for a typed chat.

import { call, readEvents, fromBase64 } from "./api.js";
import { Player } from "./audio.js";
import { Panel, element } from "./panel.js";

let models = [];
let history = [];

const chat = new Panel("chat", async (signal) => {
  const { text, model, aloud } = chat.fields;
  const content = text.value.trim();
  if (!content) return "Type a message first.";
  const player = aloud.checked && givesAudio() && new Player(signal);
  text.value = "";
  const messages = history;
  const question = element("p", { className: "user", dir: "auto" }, content);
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
      text.value ||= content;
    }
  }
  chat.report(note);
  if (player) await player.finished();
  return note;
});

/** Says what the model of a pipeline's or a thinker's card can do with speech. */
export function abilities(card) {
  const capabilities = card?.capabilities ?? {};
  const omni = capabilities.stages?.includes("audio-decoder");
  return { takesAudio: capabilities.transcriber || omni, givesAudio: capabilities.tts || omni };
}

const givesAudio = () => abilities(models.find((card) => card.name === chat.fields.model.value)).givesAudio;

function showAbilities() {
  chat.fields.aloud.parentElement.hidden = !givesAudio();
}
chat.fields.model.onchange = showAbilities;

document.getElementById("new-chat").onclick = () => {
  chat.stop();
  chat.clear();
  history = [];
};

export function showChat(stack) {
  models = stack.cards("pipeline", "thinker");
  stack.offerModels(chat, "chat", models);
  showAbilities();
}
