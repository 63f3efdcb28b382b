// Puts the state of the stack into words, for the header and for each panel.

import { stack, chatParts, isUsable } from "./stack.js";

function describeError({ status, message }) {
  return status === 401 ? "Locked" : status ? message : "The gateway does not answer";
}

/** Lists the default models and the parts of pipelines that have no worker at all. */
function missingModels() {
  const parts = stack.names("pipeline").flatMap((model) => Object.values(chatParts(model)).filter(Boolean));
  const missing = parts.filter((part) => stack.status(part).state === "missing").map(({ model }) => model);
  return [...new Set([...Object.values(stack.defaults).filter((model) => !stack.knows(model)), ...missing])];
}

/** Returns the header's text and its class. */
export function describeStack() {
  if (stack.error) return [describeError(stack.error), "failed"];
  const statuses = stack.states.map((part) => stack.status(part));
  const named = (...states) => [...new Set(statuses.filter(({ state }) => states.includes(state)).map(({ model }) => model))];
  if (!statuses.length) return ["No model has a worker yet", "failed"];

  const others = named("starting", "loading", "unloading", "unloaded", "failed");
  const running = named("ready").filter((model) => !others.includes(model)).length;
  const unloaded = named("unloading", "unloaded").length;
  const missing = missingModels();
  const texts = [
    running && `${running} ${running === 1 ? "model" : "models"} running`,
    unloaded && `${unloaded} unloaded`,
    ...["starting", "loading", "failed"].map((state) => named(state).length && `${named(state).join(", ")} ${state}`),
    missing.length && `no worker for ${missing.join(", ")}`,
  ];
  const isWaiting = missing.length || named("starting", "loading").length;
  return [texts.filter(Boolean).join(" · "), named("failed").length ? "failed" : isWaiting ? "waiting" : ""];
}

/** Says whether a panel must wait for the stages that it needs, and what to tell its user. */
export function describeNeeds(parts) {
  if (stack.error) return { mustWait: true, text: "Waiting for the gateway." };
  const statuses = parts.filter(Boolean).map((part) => stack.status(part));
  const waits = statuses.filter((status) => !isUsable(status));
  if (!waits.length) return { mustWait: false, text: describeDelay(statuses) };
  const sentences = waits.map(({ model, state, problem }) => {
    if (state === "failed") return `${model} failed to start. ${problem}`;
    return state === "starting" ? `Waiting for ${model} to start.` : `Waiting for a worker for ${model}.`;
  });
  return { mustWait: true, text: [...new Set(sentences)].join(" ") };
}

function describeDelay(statuses) {
  const absent = statuses.filter(({ state }) => state !== "ready");
  const names = [...new Set(absent.map(({ model }) => model))];
  if (!names.length) return "";
  const subject = names.length === 1 ? `${names[0]} is` : `${names.length} models are`;
  const isLoading = absent.some(({ state }) => state === "loading");
  return isLoading ? `${subject} loading, so a request takes longer.` : `${subject} unloaded, so the next request takes longer.`;
}
