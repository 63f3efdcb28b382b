// What the page knows of the stack: the workers' cards, and the state of each model.

import { call } from "./api.js";

const TIMEOUT_MILLISECONDS = 5000; // A frozen gateway takes a connection, and never answers.
const ROUNDS_KEPT = 3; // A busy worker may miss a round of discovery, which must not make its tab flicker.
const USABLE = ["ready", "loading", "unloading", "unloaded"];
const STATES = [...USABLE, "starting", "failed"]; // The best is first.

export const isModel = ({ stage }) => !["voices", "turns", "models"].includes(stage);
export const isUsable = ({ state }) => USABLE.includes(state);

/** A pipeline may write a model's name in any way that gives the same subject. */
const token = (name) => name.toLowerCase().replace(/[^a-z0-9-]/g, "_");

export const stack = {
  // The latest round is first. Its `states` cover the workers that have no card, because they do not serve.
  rounds: [{ cards: [], states: [] }],
  defaults: {},
  error: null, // This is why the last refresh failed.

  async refresh() {
    const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
    const get = async (path) => (await call(path, { signal })).json();
    try {
      const [{ data: cards, defaults }, { data: rows }] = await Promise.all([get("v1/workers"), get("v1/stack/models")]);
      const ofCards = cards.filter(isModel).map(({ name, stage, state }) => ({ model: name, stage, state }));
      const states = [...rows.filter((row) => row.managed), ...ofCards];
      Object.assign(this, { rounds: [{ cards, states }, ...this.rounds].slice(0, ROUNDS_KEPT), defaults, error: null });
    } catch (error) {
      this.error = error;
    }
  },

  cards(stage) {
    return this.rounds.flatMap(({ cards }) => cards).filter((card) => card.stage === stage);
  },

  card(stage, name) {
    return this.cards(stage).find((card) => card.name === name);
  },

  get states() {
    return this.rounds.flatMap(({ states }) => states);
  },

  knows(model) {
    return this.states.some((each) => token(each.model) === token(model));
  },

  /** Lists the models of some stages, with those that do not serve yet. */
  names(...stages) {
    return [...new Set(stages.flatMap((stage) => this.states.filter((each) => each.stage === stage).map(({ model }) => model)))];
  },

  /** Gives the state of a model's best worker for a stage. A model with no worker at all is `missing`. */
  status({ stage, model }) {
    for (const { states } of this.rounds) {
      const own = states.filter((each) => each.stage === stage && token(each.model) === token(model));
      if (own.length) return own.toSorted((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state))[0];
    }
    return { model, state: "missing" };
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
