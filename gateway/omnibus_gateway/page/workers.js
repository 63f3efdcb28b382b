// The table of workers.

import { byId, element } from "./dom.js";
import { stack, isModel } from "./stack.js";

const COLUMNS = document.querySelectorAll("#workers th").length;

function cardCells({ name, stage, load, record, worker }) {
  return [
    isModel({ stage }) ? name : "",
    stage,
    stack.status({ stage, model: name }).state,
    `${load.running} / ${load.max_jobs}`,
    `${load.queued} / ${load.max_queue}`,
    record.requests,
    record.failures,
    record.first_audio === null ? "" : `${Math.round(1000 * record.first_audio)} ms`,
    worker,
  ];
}

export function showWorkers() {
  // The voices service has a card for each operation.
  const cards = stack.rounds[0].filter((card) => card.stage !== "voices" || card.name === "list");
  const cardless = stack.rows.filter(({ state }) => ["starting", "failed"].includes(state));
  const rows = [...cards.map(cardCells), ...cardless.map(({ model, stage, state }) => [model, stage, state])];
  const cells = (row) => Array.from({ length: COLUMNS }, (_, index) => element("td", {}, row[index] ?? ""));
  document.querySelector("tbody").replaceChildren(...rows.map((row) => element("tr", {}, ...cells(row))));
  byId("workers-tab").hidden = false;
}
