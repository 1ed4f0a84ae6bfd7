// The list of a graph's threads, whichever client made them.

import { call, path } from "./api.js";
import { $, el, Keyed, set, write } from "./dom.js";
import { readMessage, textOf } from "./messages.js";
import { brief } from "./values.js";

const PAGE = 20;
const STATUSES = { busy: ["started", "Running"], interrupted: ["interrupted", "Waiting"], error: ["failed", "Unfinished"] };
const WHEN = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
const titles = new Map();

export const addressOf = (graph, id) => path`#/${graph}/${id}`;

export class ThreadList {
  #rows = new Keyed($("threads"), (found) => this.#rowView(found));
  #limit = PAGE;
  #asked = 0;

  constructor(onDelete) {
    this.onDelete = onDelete;
    $("more").onclick = () => ((this.#limit += PAGE), this.refresh(this.thread, this.graph));
  }

  async refresh(thread, graph) {
    Object.assign(this, { thread, graph });
    const [asked, limit] = [++this.#asked, Math.min(this.#limit, graph.max_page)];
    const search = (query) => call("POST", "threads/search", { limit, ...query });
    try {
      const select = ["thread_id", "status", "updated_at"];
      const found = await search({ metadata: { graph_id: thread.graph }, sort_by: "updated_at", select });
      const ids = found.map(({ thread_id }) => thread_id).filter((id) => !titles.has(id));
      for (const { thread_id, values } of ids.length ? await search({ ids, select: ["thread_id", "values"] }) : []) {
        if (Object.keys(values ?? {}).length) titles.set(thread_id, titleOf(values));
      }
      if (asked !== this.#asked) return;
      this.#rows.show(found.map((each) => [addressOf(thread.graph, each.thread_id), each]));
      $("more").hidden = found.length < this.#limit;
    } catch (error) {
      if (error.status === undefined) throw error; // of an outage, the thread's own stream tells
    }
  }

  #rowView({ thread_id: id }) {
    const [title, status, time] = [el("span.title"), el("span.status"), el("time")];
    const link = el("a", { href: addressOf(this.thread.graph, id) }, title, el("small", time, status));
    const remove = el("button.quiet", { onclick: () => this.#delete(id, title.textContent) }, "×");
    const update = (found) => {
      write(title, titles.get(id) || id);
      write(time, WHEN.format(new Date(found.updated_at)));
      write(status, STATUSES[found.status]?.[1] ?? "");
      set(status, "data-status", STATUSES[found.status]?.[0]);
      set(link, "aria-current", id === this.thread.id ? "page" : null);
      set(remove, "aria-label", `Delete ${title.textContent}`);
    };
    return { element: el("li", link, remove), update };
  }

  async #delete(id, title) {
    if (!confirm(`Delete the thread “${title}” for good?`)) return;
    try {
      await call("DELETE", path`threads/${id}`);
      titles.delete(id);
      this.onDelete(id);
    } catch (error) {
      this.thread.tell(error.message);
    }
  }
}

function titleOf(values) {
  const asked = [values.messages ?? []].flat().map(readMessage).find(({ role }) => role === "human");
  return brief(asked ? textOf(asked.blocks) : (Object.values(values).find((each) => typeof each === "string") ?? ""), 80);
}
