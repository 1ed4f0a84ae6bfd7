// The pane beside the chat: the latest run's summary, graph, timeline and calls, and the state.

import { $, el, Keyed, set, write } from "./dom.js";
import { callView } from "./messages.js";
import { Timeline } from "./timeline.js";
import { duration, fold, STATUSES } from "./values.js";

const CALLS_SHOWN = 100;
const NOT_LOGGED =
  "This run began before the page was open, and its client did not ask for a log. Its state is shown as it is stored.";
const timeline = new Timeline();
const calls = new Keyed($("calls"), callView);
const state = new Keyed($("state"), keyView);

export function showInspector(thread, drawing) {
  const { run } = thread;
  const status = thread.running ? "started" : run?.logged ? run.status : null;
  write($("status"), STATUSES[status] ?? "–");
  set($("status"), "data-status", status);
  write($("time"), run?.root.at ? duration((run.root.until ?? run.now) - run.root.at) : "–");
  write($("tokens-in"), count(run?.usage?.input_tokens));
  write($("tokens-out"), count(run?.usage?.output_tokens));
  const none = thread.stored ? "The log has no recent run of this thread." : "Each step of a run will appear here.";
  write($("no-timeline"), run ? (run.logged ? "" : NOT_LOGGED) : none);
  drawing.show(thread);
  timeline.show(run);
  $("calls-section").hidden = !run?.calls.length;
  const items = (run?.calls ?? []).slice(-CALLS_SHOWN).map((span) => {
    const { name, input, output, error } = span;
    return [span, { name, input, output: output ?? error, status: run.statusOf(span) }];
  });
  calls.show(items);
  state.show(Object.entries(thread.state).map((entry) => [entry[0], entry]));
}

const count = (tokens) => (tokens ? tokens.toLocaleString() : "–");

function keyView() {
  const element = el("div");
  let shown;
  const update = ([key, value]) => {
    if (value !== shown) element.replaceChildren(fold(key, (shown = value), element.firstChild?.open ?? false));
  };
  return { element, update };
}
