// Helpers for the document. Content from a user or the server is always inserted as text, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Leaves the same text alone, so that a screen reader does not say it again. */
export function setText(node, textContent, className) {
  if (node.textContent !== textContent) node.textContent = textContent;
  node.className = className;
}

/** Replaces the options only if the names have changed, so that an open list stays open. */
export function setOptions(select, names, preferred) {
  if (JSON.stringify(names) === JSON.stringify([...select.options].map((option) => option.value))) return;
  const chosen = [select.value, preferred, names[0]].find((name) => names.includes(name));
  select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
}

/** Keeps the end of a log and its controls in view. A reader who has scrolled up stays there until another line begins. */
export function followEnd(log, controls) {
  let end = 0;
  const follow = (always) => {
    const wasAtEnd = log.scrollTop > end - 20;
    end = log.scrollHeight - log.clientHeight;
    if (always || wasAtEnd) log.scrollTop = log.scrollHeight;
  };
  new MutationObserver((changes) => follow(changes.some(({ target }) => target === log))).observe(log, { childList: true, subtree: true });
  new ResizeObserver(() => {
    follow(true);
    controls.scrollIntoView({ block: "nearest" }); // In a low window, a growing log pushes them down.
  }).observe(log);
}
