// Shows data of any shape and size.

import { el } from "./dom.js";

const PAGE = 100;

export const STATUSES = {
  started: "Running",
  completed: "Done",
  failed: "Failed",
  interrupted: "Paused",
  cancelled: "Stopped",
  unknown: "Unknown",
};

export const isObject = (value) => typeof value === "object" && value !== null;

export const asText = (value) =>
  typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? "");

export function brief(value, length = 120) {
  const text = typeof value === "string" ? value : (JSON.stringify(value) ?? "");
  return text.length > length ? `${text.slice(0, length)}…` : text;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60_000) return `${(ms / 1000).toFixed(1)} s`;
  return `${Math.floor(ms / 60_000)} min ${Math.floor(ms / 1000) % 60} s`;
}

export const labelled = (label, value) =>
  el("div.labelled", el("span", label), el("pre", asText(value)));

/** A row that unfolds. What is inside is built only then, a page at a time. */
export function fold(name, value, open = false) {
  const key = el("span.key", name);
  const long = typeof value === "string" && value.length > 200;
  const size = isObject(value) ? Object.keys(value).length : 0;
  if (!long && !size) return el("div.leaf", key, el("span", JSON.stringify(value)));
  const about = Array.isArray(value) ? `${size} item${size === 1 ? "" : "s"}` : brief(value);
  const element = el("details.fold", el("summary", key, el("span.brief", about)));
  const fill = (from) => {
    if (long) return element.append(el("pre", value));
    const entries = Object.entries(value).slice(from, from + PAGE);
    element.append(...entries.map((entry) => fold(...entry)));
    if (from + PAGE >= size) return;
    const onclick = ({ target }) => (target.remove(), fill(from + PAGE));
    element.append(el("button.quiet", { onclick }, "Show more"));
  };
  element.addEventListener("toggle", () => fill(0), { once: true });
  element.open = open;
  return element;
}
