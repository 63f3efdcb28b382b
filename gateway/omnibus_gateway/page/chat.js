// The panel for a typed chat. The lines on the screen are its history.

import { call, readEvents, fromBase64 } from "./api.js";
import { byId, element, followEnd } from "./dom.js";
import { Panel } from "./panel.js";
import { Player } from "./player.js";
import { stack, chatParts } from "./stack.js";

async function send(signal) {
  const { text, model, aloud } = chat.fields;
  const player = aloud.checked && chatParts(model.value).speech && new Player(signal);
  const question = chat.result.appendChild(element("p", { className: "user", dir: "auto" }, text.value.trim()));
  text.value = "";
  const lines = [...chat.result.children].filter((line) => line.textContent);
  const messages = lines.map((line) => ({ role: line.className, content: line.textContent }));
  const answer = chat.result.appendChild(element("p", { className: "assistant", dir: "auto" }));

  const json = { model: model.value, messages, stream: true, modalities: ["text"] };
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
    if (!answer.textContent) answer.remove();
    // A last question that got no answer goes back into the input field, if that is free.
    if (question === chat.result.lastChild && !text.value) {
      text.value = question.textContent;
      question.remove();
    }
  }
  chat.report(note);
  if (player) await player.finished();
  return note;
}

const chat = new Panel("chat", send, () => chat.fields.text.value.trim());
followEnd(chat.result, chat.goButton.parentElement);

byId("new-chat").onclick = () => {
  chat.stop();
  chat.clear();
  chat.report("");
};

export function showChat() {
  const { model, aloud } = chat.fields;
  chat.listModels("chat", stack.names("pipeline", "thinker"));
  const { own, thinker, speech } = chatParts(model.value);
  aloud.parentElement.hidden = !speech;
  chat.waitFor([own, thinker, aloud.checked && speech]);
}
