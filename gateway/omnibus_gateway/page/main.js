// Watches the stack, asks for a key if it needs one, and keeps the header and the panels up to date.

import { showChat } from "./chat.js";
import { showDiffusion } from "./diffusion.js";
import { byId, setText } from "./dom.js";
import { showSpeak } from "./speak.js";
import { stack } from "./stack.js";
import { describeStack } from "./status.js";
import { showTabs, tabs } from "./tabs.js";
import { showTalk } from "./talk.js";
import { showTranscribe } from "./transcribe.js";
import { showVoices } from "./voices.js";
import { showWorkers } from "./workers.js";

const POLL_MILLISECONDS = 2000;

const keyForm = byId("key");
const isLocked = () => stack.error?.status === 401;

function show() {
  setText(byId("state"), ...describeStack());
  keyForm.hidden = !isLocked();
  if (isLocked()) tabs.forEach((tab) => (tab.hidden = true));
  else [showTalk, showSpeak, showVoices, showTranscribe, showChat, showDiffusion, showWorkers].forEach((showPanel) => showPanel());
  showTabs();
}
document.addEventListener("change", show); // Another choice of model has other voices, and another state.

keyForm.onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.apiKey = keyForm.elements.key.value.trim();
  await stack.refresh();
  show();
  keyForm.querySelector("output").textContent = keyForm.hidden ? "" : "That key was not accepted.";
  tabs.find((tab) => !tab.hidden)?.focus();
};

for (;;) {
  // The gateway logs each refusal, so a locked page waits for a key.
  if (!document.hidden && !isLocked()) await stack.refresh().then(show);
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
