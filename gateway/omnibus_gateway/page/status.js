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
  const sentences = (waits.length ? waits : statuses).map(({ model, state, problem }) => {
    if (state === "ready") return "";
    if (state === "failed") return `${model} failed to start. ${problem}`;
    if (state === "starting") return `Waiting for ${model} to start.`;
    if (state === "missing") return `Waiting for a worker for ${model}.`;
    return state === "loading" ? `${model} is loading, so a request takes longer.` : `${model} is unloaded, so the next request takes longer.`;
  });
  return { mustWait: waits.length > 0, text: [...new Set(sentences)].join(" ").trim() };
}
