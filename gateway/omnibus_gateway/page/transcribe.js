// The panel that writes down a recording.

import { call, readEvents } from "./api.js";
import { byId, element } from "./dom.js";
import { recordInto } from "./microphone.js";
import { Panel } from "./panel.js";

const MAX_RECORDING_SECONDS = 20 * 60; // At a browser's 128 kbit/s, this is within the limit of a file.

const segmentList = byId("segments");

const transcribe = new Panel("transcribe", async (signal) => {
  transcribe.clear();
  segmentList.replaceChildren();
  const body = transcribe.formData();
  body.set("stream", "true");
  body.set("include[]", "subtitles");
  const name = body.get("file").name.replace(/\.\w+$/, "");
  let text = "";
  let subtitles = {};
  try {
    for await (const event of readEvents(await call("v1/audio/transcriptions", { body, signal }))) {
      text += event.delta ?? "";
      subtitles = event.subtitles ?? subtitles;
      for (const segment of event.segments ?? []) {
        segmentList.append(element("li", {}, element("time", {}, formatTime(segment.start)), element("span", { dir: "auto" }, segment.text.trim())));
      }
    }
  } catch (error) {
    if (text && transcribe.wasStopped(signal)) offerFiles(name, text, {});
    throw error;
  }
  if (!text) return "No speech was heard.";
  offerFiles(name, text, subtitles);
});
recordInto(transcribe, { maxSeconds: MAX_RECORDING_SECONDS, onRecorded: () => transcribe.form.requestSubmit() });

/** Writes 75 seconds as 1:15, and 3,675 as 1:01:15. */
function formatTime(seconds) {
  return new Date(1000 * seconds).toISOString().slice(11, 19).replace(/^(00:)?0/, "");
}

function offerFiles(name, text, subtitles) {
  transcribe.result.append(element("button", { onclick: () => copy(text) }, "Copy"));
  transcribe.offerFile(new Blob([text, "\n"], { type: "text/plain" }), `${name}.txt`, "Save as text");
  for (const [format, content] of Object.entries(subtitles)) {
    transcribe.offerFile(new Blob([content]), `${name}.${format}`, `Save as ${format.toUpperCase()}`);
  }
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    transcribe.report("Copied.");
  } catch {
    transcribe.report("The browser did not let the page copy, which needs https or localhost. Save it as text.", true);
  }
}

export function showTranscribe() {
  transcribe.offerModels("transcription", "transcriber");
}
