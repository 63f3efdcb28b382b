// Shows the panel of one tab. A panel that goes out of sight gets the event `leave`.

import { byId } from "./dom.js";

export const tabs = [...document.querySelectorAll("[role=tab]")];

const panelOf = (tab) => byId(tab.getAttribute("aria-controls"));
let chosen = location.hash.slice(1);

export function showTabs() {
  const shown = tabs.filter((tab) => !tab.hidden);
  const current = shown.find((tab) => panelOf(tab).id === chosen) ?? shown[0];
  for (const tab of tabs) {
    const panel = panelOf(tab);
    if (tab !== current && !panel.hidden) panel.dispatchEvent(new Event("leave"));
    Object.assign(tab, { ariaSelected: tab === current, tabIndex: tab === current ? 0 : -1 });
    panel.hidden = tab !== current;
  }
}

function choose(tab) {
  chosen = panelOf(tab).id;
  history.replaceState(null, "", `#${chosen}`);
  showTabs();
  tab.focus();
}

for (const tab of tabs) {
  // A panel that is in use stays, even if a model that starts later brings a tab before it.
  panelOf(tab).addEventListener("focusin", () => (chosen = panelOf(tab).id));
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
