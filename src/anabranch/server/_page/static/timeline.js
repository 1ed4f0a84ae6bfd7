// The run's tree, with a bar for the time of each step, and the details of the selected one.

import { $, el, Keyed, set, write } from "./dom.js";
import { messageView } from "./messages.js";
import { brief, duration, labelled, STATUSES } from "./values.js";

const PAGE = 300;
const CROWD = 12; // among more siblings than this, a step starts folded

export class Timeline {
  #rows = new Keyed($("tree"), (item) => this.#rowView(item));
  #detail = new Keyed($("detail"), detailView);
  #unfolded = new Map();
  #visible = [];
  #selected = null;
  #limit = PAGE;
  #run = null;

  constructor() {
    $("earlier").onclick = () => ((this.#limit += PAGE), this.show(this.#run));
    $("tree").onkeydown = (event) => this.#onKey(event);
  }

  show(run) {
    if (run?.id !== this.#run?.id) [this.#selected, this.#limit, this.#unfolded] = [null, PAGE, new Map()];
    this.#run = run;
    const all = run ? this.#flatten(run.root, 1, []) : [];
    this.#visible = all.slice(-this.#limit);
    $("earlier").hidden = all.length <= this.#limit;
    const selected = run?.spans[this.#selected];
    const entry = this.#visible.find(({ span }) => span === selected) ?? this.#visible[0];
    const now = run?.now;
    this.#rows.show(this.#visible.map((row) => [row.span, { ...row, now, isEntry: row === entry }]));
    $("detail").hidden = !selected;
    this.#detail.show(selected ? [[selected, selected]] : []);
  }

  #flatten(parent, level, rows) {
    const siblings = below(parent);
    for (const span of siblings) {
      const open = below(span).length ? (this.#unfolded.get(span.number) ?? siblings.length <= CROWD) : null;
      rows.push({ span, level, open });
      if (open) this.#flatten(span, level + 1, rows);
    }
    return rows;
  }

  #rowView({ span, level }) {
    const [twist, time, bar] = [el("span.twist", { "aria-hidden": true }), el("span.time"), el("i")];
    const name = span.kind === "message" ? "reply" : span.name;
    const element = el(
      "div.step",
      { role: "treeitem", "aria-level": level, "data-kind": span.kind },
      el("span.name", twist, el("span.dot"), el("span", { title: name }, name)), time, el("span.track", bar),
    );
    element.style.setProperty("--level", Math.min(level - 1, 8));
    element.onclick = ({ target }) => {
      if (target === twist) this.#unfolded.set(span.number, element.ariaExpanded !== "true");
      this.#select(span);
    };
    const update = ({ open, now, isEntry }) => {
      const [status, from] = [this.#run.statusOf(span), this.#run.root.at];
      const [spent, total] = [Math.max(0, (span.until ?? now) - span.at), Math.max(1, now - from)];
      set(element, "data-status", status);
      set(element, "aria-label", `${name}, ${STATUSES[status]}`);
      set(element, "aria-expanded", open);
      set(element, "aria-selected", span.number === this.#selected);
      set(element, "tabindex", isEntry ? 0 : -1);
      write(time, duration(spent));
      bar.style.left = `${((99 * (span.at - from)) / total).toFixed(1)}%`;
      bar.style.width = `${((99 * spent) / total).toFixed(1)}%`;
    };
    return { element, update };
  }

  #select(span) {
    this.#selected = span.number;
    this.show(this.#run);
    $("detail").scrollIntoView({ block: "nearest" });
    this.#rows.elementOf(span)?.focus();
  }

  #onKey(event) {
    const rows = this.#visible;
    const at = rows.findIndex(({ span }) => this.#rows.elementOf(span) === event.target);
    const moves = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: rows.length - 1 };
    const to = { ...moves, ArrowRight: at, ArrowLeft: at, Enter: at, " ": at }[event.key];
    if (!rows[to]) return;
    event.preventDefault();
    if (/Right|Left/.test(event.key)) this.#unfolded.set(rows[at].span.number, event.key === "ArrowRight");
    this.#select(rows[to].span);
  }
}

/** A subgraph that is all that its node does shares the node's row. */
function below({ children, kind }) {
  return kind === "task" && children.length === 1 && children[0].kind === "graph" ? children[0].children : children;
}

function detailView(span) {
  const [message, facts] = [messageView({ role: "ai" }), el("div")];
  const title = `${span.path.slice(1)}${span.kind === "tool" ? ` · ${span.name}` : ""}`;
  let drawn;
  const update = () => {
    if (drawn === span.version) return;
    drawn = span.version;
    message.update({ blocks: [...span.blocks.values()] });
    const notes = span.notes.map(({ channel, data }) => (channel && `${channel}: `) + brief(data, 2000));
    const { input, output, error, usage } = span;
    const known = { Arguments: input, Progress: notes.join("\n") || null, Result: output, Error: error, Usage: usage };
    facts.replaceChildren(...Object.entries(known).flatMap(([key, value]) => (value == null ? [] : labelled(key, value))));
  };
  return { element: el("div", el("h3", title), span.kind === "message" && message.element, facts), update };
}
