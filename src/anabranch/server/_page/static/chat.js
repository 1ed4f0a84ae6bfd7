// The conversation: the thread's stored messages, then the replies that have not joined them.

import { $, el, Keyed, write } from "./dom.js";
import { isCall, messageView, readMessage, textOf } from "./messages.js";
import { fold } from "./values.js";

const CUT = "Cut short";
const LIVE_REPLIES = 12;
const PAGE = 100;
const limits = new WeakMap();
const log = new Keyed($("log"), (item) => (item.view ?? messageView)(item));

export function showChat(thread, graph) {
  const stored = [thread.state.messages ?? []].flat().map(readMessage);
  const items = [...storedItems(stored, thread), ...liveItems(stored, thread, graph)];
  const error = thread.run?.error ?? (thread.stored?.failed && "The last run failed.");
  if (error && (!thread.running || thread.running === thread.run?.id)) {
    items.push(["error", { view: lineView, text: error }]);
  }
  if (!graph.chats && thread.stored && !thread.running) {
    items.push([thread.state, { view: outputView, state: thread.state }]);
  }
  const limit = limits.get(thread) ?? PAGE;
  log.show(items.slice(-limit));
  $("older").hidden = items.length <= limit;
  $("older").onclick = () => {
    const top = $("log").firstChild;
    limits.set(thread, limit + PAGE);
    showChat(thread, graph);
    top.scrollIntoView();
  };
  $("empty").hidden = items.length > 0 || thread.stored !== null;
  announce(thread, stored, error);
}

function storedItems(messages, { run, running, questions }) {
  const items = new Map();
  const callers = new Map();
  let last;
  messages.forEach((message, at) => {
    if (callers.has(message.answers)) {
      const status = message.failed ? "failed" : "completed";
      const plain = message.blocks.every((block) => block.type === "text");
      const output = plain ? textOf(message.blocks) : message.blocks;
      return callers.get(message.answers).set(message.answers, { status, output });
    }
    const growing = running && at === messages.length - 1; // a draft, stored while it streams
    last = { ...message, outcomes: new Map(), mark: message.cut && !growing ? CUT : "" };
    for (const call of message.blocks.filter(isCall)) callers.set(call.id, last.outcomes);
    const key = `${message.role} ${message.id}`;
    items.set(message.id && !items.has(key) ? key : at, last);
  });
  for (const { id } of last?.blocks.filter(isCall) ?? []) {
    if (last.outcomes.has(id)) continue;
    const span = run?.calls.findLast((call) => call.id === id);
    const status = span ? run.statusOf(span) : questions.length ? "interrupted" : undefined;
    last.outcomes.set(id, { status, output: span?.output });
  }
  return items;
}

function liveItems(messages, { run, running }, graph) {
  const ids = new Set(messages.map((message) => message.id));
  // After the run, the state has what counts, unless the run broke off or the graph has no chat.
  const all = running === run?.id || !graph.chats;
  const brokeOff = !running && run?.status !== "completed" && run?.status !== "interrupted";
  const replies = (run?.replies ?? []).filter(
    (span) => !span.hidden && !span.inTool && !ids.has(span.id) && span.blocks.size &&
      (all || (brokeOff && span.status !== "completed")),
  );
  const items = replies.slice(-LIVE_REPLIES).map((span) => {
    const status = run.statusOf(span);
    const item = {
      role: "ai",
      blocks: [...span.blocks.values()],
      speaker: span.parent.parent === run.root && graph.chats ? "" : span.path.slice(1),
      streaming: status === "started",
      mark: status === "started" || status === "completed" ? "" : CUT,
    };
    return [`ai ${span.id}`, item];
  });
  const text = `${replies.length - LIVE_REPLIES} more replies are in the timeline.`;
  return replies.length > LIVE_REPLIES ? [["more", { view: hintView, text }], ...items] : items;
}

const textIn = (element) => ({ element, update: ({ text }) => write(element, text) });
const lineView = () => textIn(el("p.failure"));
const hintView = () => textIn(el("p.hint"));

function outputView({ state }) {
  const rows = Object.entries(state).map(([key, value]) => fold(key, value, typeof value === "string"));
  return { element: el("section.card", { "aria-label": "Output" }, el("h2", "Output"), el("div", rows)) };
}

/** A screen reader hears a reply once, when it is whole, and not token by token. */
let heard = null;
function announce(thread, messages, error) {
  if (thread.running) {
    heard = thread;
    write($("spoken"), "Working…");
  } else if (heard === thread) {
    heard = null;
    const reply = messages.at(-1)?.role === "ai" ? textOf(messages.at(-1).blocks).slice(0, 2000) : "";
    const waits = thread.questions.length ? "The run waits for you." : "Done.";
    write($("spoken"), `${reply} ${error || waits}`);
  }
}
