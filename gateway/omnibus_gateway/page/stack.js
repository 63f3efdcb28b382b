// What the page knows of the stack: the workers' cards, and the state of each model.

import { call } from "./api.js";

const TIMEOUT_MILLISECONDS = 5000; // A frozen gateway takes a connection, and never answers.
const ROUNDS_KEPT = 3; // A busy worker may miss a round of discovery, which must not make its tab flicker.
const USABLE = ["ready", "loading", "unloading", "unloaded"];

export const isModel = ({ stage }) => !["voices", "turns"].includes(stage);
export const isUsable = ({ state }) => USABLE.includes(state);

/** A pipeline may write a model's name in any way that gives the same subject. */
const token = (name) => name.toLowerCase().replace(/[^a-z0-9-]/g, "_");

export const stack = {
  rounds: [[]], // Each has the cards that one discovery found, and the latest is first.
  rows: [], // These are the workers that a manager runs, whether or not they have cards.
  defaults: {},
  error: null, // This is why the last refresh failed.

  async refresh() {
    const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
    const get = async (path) => (await call(path, { signal })).json();
    try {
      const [workers, models] = await Promise.all([get("v1/workers"), { data: [] }]);
      this.rounds = [workers.data, ...this.rounds].slice(0, ROUNDS_KEPT);
      Object.assign(this, { rows: models.data, defaults: workers.defaults, error: null });
    } catch (error) {
      this.error = error;
    }
  },

  cards(stage) {
    return this.rounds.flat().filter((card) => card.stage === stage);
  },

  card(stage, name) {
    return this.cards(stage).find((card) => card.name === name);
  },

  /** Lists the models of some stages, with those that do not serve yet. */
  names(...stages) {
    const named = (stage) => [...this.cards(stage).map((card) => card.name), ...this.rows.filter((row) => row.stage === stage).map((row) => row.model)];
    return [...new Set(stages.flatMap(named))];
  },

  /** Gives the state of a model's best worker for a stage. A model with no worker at all is `missing`. */
  status({ stage, model }) {
    const rows = this.rows.filter((row) => row.stage === stage && token(row.model) === token(model));
    const best = [...USABLE, "starting", "failed"].map((state) => rows.find((row) => row.state === state)).find(Boolean);
    if (best && isUsable(best)) return best;
    // A worker that no manager runs has only its card. An old card may be that of a worker that has failed.
    const cards = best ? this.rounds[0] : this.rounds.flat();
    const serves = cards.some((card) => card.stage === stage && token(card.name) === token(model));
    return serves ? { model, state: "ready" } : (best ?? { model, state: "missing" });
  },
};

/** Gives the stage and model of each part of a pipeline or a thinker. It lacks the parts that it cannot do. */
export function chatParts(model) {
  if (!stack.names("pipeline").includes(model)) return { own: { stage: "thinker", model } };
  const { transcriber, thinker, tts, stages } = stack.card("pipeline", model)?.capabilities ?? {};
  const isOmni = stages?.includes("audio-decoder");
  return {
    own: { stage: "pipeline", model },
    thinker: (thinker || stages) && { stage: "thinker", model: thinker ?? model },
    hearing: isOmni ? { stage: "thinker", model } : transcriber && { stage: "transcriber", model: transcriber },
    speech: isOmni ? { stage: "audio-decoder", model } : tts && { stage: "tts", model: tts },
  };
}
