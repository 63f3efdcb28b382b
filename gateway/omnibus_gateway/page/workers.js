// The table of workers.

import { byId, element } from "./dom.js";
import { stack, isModel, isUsable } from "./stack.js";

const COLUMNS = document.querySelectorAll("#workers th").length;

function cardCells({ name, stage, state, load, record, worker }) {
  return [
    isModel({ stage }) ? name : "",
    stage,
    state,
    `${load.running} / ${load.max_jobs}`,
    `${load.queued} / ${load.max_queue}`,
    record.requests,
    record.failures,
    record.first_audio === null ? "" : `${Math.round(1000 * record.first_audio)} ms`,
    worker,
  ];
}

export function showWorkers() {
  const [{ cards, states }] = stack.rounds;
  // A manager has a card but is no worker, and the voices service has a card for each operation.
  const serving = cards.filter(({ stage, name }) => stage !== "models" && (stage !== "voices" || name === "list"));
  const cardless = states.filter((each) => !isUsable(each));
  const rows = [...serving.map(cardCells), ...cardless.map(({ model, stage, state }) => [model, stage, state])];
  const cells = (row) => Array.from({ length: COLUMNS }, (_, index) => element("td", {}, row[index] ?? ""));
  document.querySelector("tbody").replaceChildren(...rows.map((row) => element("tr", {}, ...cells(row))));
  byId("workers-tab").hidden = false;
}
