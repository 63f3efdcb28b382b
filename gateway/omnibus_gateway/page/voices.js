// The panel that adds and deletes uploaded voices.

import { call } from "./api.js";
import { byId, element } from "./dom.js";
import { recordInto } from "./microphone.js";
import { Panel } from "./panel.js";
import { stack } from "./stack.js";

const MAX_RECORDING_SECONDS = 29; // The server takes 30, and a timer may be late.

export let uploads = [];

/** The server ignores the same differences between names. */
const fold = (name) => name.trim().normalize("NFD").toLowerCase();

async function add(signal) {
  const body = voices.formData();
  await listUploads(signal); // Someone else may have added the name.
  const old = uploads.find(({ name }) => fold(name) === fold(body.get("name")));
  if (old && !confirm(`The voice ${old.name} exists. Replace its recording for everyone?`)) return `Kept the old ${old.name}.`;
  const { name } = await (await call("v1/audio/voices", { body, signal })).json();
  voices.form.reset();
  await listUploads(signal);
  return old ? `Replaced ${old.name}.` : `Added ${name}.`;
}

async function remove(name, signal) {
  await call(`v1/audio/voices/${encodeURIComponent(name)}`, { method: "DELETE", signal });
  await listUploads(signal);
  voices.fields.name.focus();
  return `Deleted ${name}.`;
}

async function listUploads(signal) {
  uploads = (await (await call("v1/audio/voices", { signal })).json()).uploaded_voices;
  voices.result.replaceChildren(
    ...uploads.map(({ name }) => {
      const onclick = () => confirm(`Delete the voice ${name} for everyone?`) && voices.run((signal) => remove(name, signal));
      return element("li", {}, element("bdi", {}, name), element("button", { onclick, ariaLabel: `Delete ${name}` }, "Delete"));
    }),
  );
  voices.section.dispatchEvent(new Event("change", { bubbles: true })); // Speak lists the uploads too.
}

const voices = new Panel("voices", add, () => !voices.isRunning);
recordInto(voices, { maxSeconds: MAX_RECORDING_SECONDS });

const refreshUploads = () => listUploads().catch((error) => voices.report(error.message, true));
voices.tab.addEventListener("focus", refreshUploads);

export function showVoices() {
  const wasHidden = voices.tab.hidden;
  voices.tab.hidden = !stack.cards("voices").length;
  if (wasHidden && !voices.tab.hidden && !stack.error) refreshUploads();
  voices.waitFor([]);
  byId("no-cloner").hidden = stack.cards("tts").some((card) => card.capabilities.reference_audio);
}
