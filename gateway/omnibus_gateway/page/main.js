// Watches the workers, and shows the tabs that they can serve.

import { call } from "./api.js";
import { showChat } from "./chat.js";
import { showDiffusion } from "./diffusion.js";
import { element, setOptions } from "./panel.js";
import { listUploads, showSpeech } from "./speech.js";
import { showTalk } from "./talk.js";

const POLL_MILLISECONDS = 2000;
const ROUNDS_KEPT = 3; // A busy worker may miss a round of discovery, which must not make its tab flicker.

const isModel = (card) => !["voices", "turns"].includes(card.stage);
const byId = (id) => document.getElementById(id);
const tabs = [...document.querySelectorAll("[role=tab]")];
const panelOf = (tab) => byId(tab.getAttribute("aria-controls"));
const keyForm = byId("key");
const rounds = [];
let chosen = location.hash.slice(1);

function showTabs() {
  const shown = tabs.filter((tab) => !tab.hidden);
  const current = shown.find((tab) => panelOf(tab).id === chosen) ?? shown[0];
  for (const tab of tabs) {
    Object.assign(tab, { ariaSelected: tab === current, tabIndex: tab === current ? 0 : -1 });
    panelOf(tab).hidden = tab !== current;
  }
}

function choose(tab) {
  chosen = panelOf(tab).id;
  history.replaceState(null, "", `#${chosen}`);
  showTabs();
  tab.focus();
}

for (const tab of tabs) {
  tab.onclick = () => choose(tab);
  tab.onkeydown = (event) => {
    const shown = tabs.filter((each) => !each.hidden);
    const here = shown.indexOf(tab);
    const next = { ArrowRight: here + 1, ArrowLeft: here - 1, Home: 0, End: -1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    choose(shown.at(next % shown.length));
  };
}

function showWorkers(cards) {
  const rows = cards
    .filter((card) => card.stage !== "voices" || card.name === "list") // The voices service has a card for each operation.
    .map(({ name, stage, load, record, worker }) => [
      isModel({ stage }) ? name : "",
      stage,
      `${load.running} / ${load.max_jobs}`,
      `${load.queued} / ${load.max_queue}`,
      record.requests,
      record.failures,
      record.first_audio === null ? "" : `${Math.round(1000 * record.first_audio)} ms`,
      worker,
    ]);
  const cells = (row) => row.map((cell) => element("td", {}, cell));
  document.querySelector("tbody").replaceChildren(...rows.map((row) => element("tr", {}, ...cells(row))));
}

function showStack({ data, defaults }) {
  rounds.push(data);
  rounds.splice(0, rounds.length - ROUNDS_KEPT);
  const stack = {
    cards: (...stages) => stages.flatMap((stage) => rounds.flat().filter((card) => card.stage === stage)),
    offerModels(panel, kind, cards) {
      const names = [...new Set(cards.map((card) => card.name))];
      byId(`${panel.section.id}-tab`).hidden = !names.length;
      setOptions(panel.fields.model, names.toSorted(), names.includes(defaults[kind]) ? defaults[kind] : names[0]);
    },
  };
  [showTalk, showSpeech, showChat, showDiffusion, () => showWorkers(data)].forEach((showPart) => showPart(stack));
  const hadVoices = !byId("voices-tab").hidden;
  byId("voices-tab").hidden = !stack.cards("voices").length;
  if (!hadVoices && !byId("voices-tab").hidden) refreshUploads();
  byId("workers-tab").hidden = false;
}

const refreshUploads = () => listUploads().catch((error) => showStatus(error.message, true));
byId("voices-tab").addEventListener("focus", refreshUploads);

function showStatus(text, failed) {
  if (byId("state").textContent !== text) Object.assign(byId("state"), { textContent: text, className: failed ? "failed" : "" });
}

async function poll() {
  try {
    const workers = await (await call("v1/workers")).json();
    keyForm.hidden = true;
    showStack(workers);
    const models = new Set(workers.data.filter(isModel).map((card) => card.name)).size;
    showStatus(models ? `${models} ${models === 1 ? "model" : "models"} running` : "No model has a worker yet", !models);
  } catch (error) {
    const locked = error.status === 401;
    showStatus(locked ? "Locked" : error.status ? error.message : "The gateway does not answer", true);
    if (locked) {
      keyForm.hidden = false;
      keyForm.querySelector("output").textContent = sessionStorage.apiKey ? "That key was not accepted." : "";
      tabs.forEach((tab) => (tab.hidden = true));
    }
  }
  showTabs();
}

keyForm.onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.apiKey = keyForm.elements.key.value.trim();
  await poll();
  tabs.find((tab) => !tab.hidden)?.focus();
};

for (;;) {
  if (!document.hidden) await poll();
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
}
