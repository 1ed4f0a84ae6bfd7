// Opens the thread that the address names, `#/GRAPH/THREAD`, and draws it when it changes.

import { call, newId, path } from "./api.js";
import { showChat } from "./chat.js";
import { Composer } from "./composer.js";
import { $, el, set, write } from "./dom.js";
import { Drawing } from "./drawing.js";
import { showInspector } from "./inspector.js";
import { showQuestions } from "./questions.js";
import { toEnd } from "./scrolling.js";
import { Thread } from "./thread.js";
import { addressOf, ThreadList } from "./threads.js";

const list = new ThreadList((id) => (id === open.thread.id ? startAfresh() : refreshList()));
const drawChat = atMostEvery(30, () => {
  const { thread, graph, composer } = open;
  write($("connection"), thread.connection);
  write($("notice"), thread.notice);
  showChat(thread, graph);
  showQuestions(thread, composer);
  composer.show();
  if (open.listed !== thread.stored) refreshList();
  open.listed = thread.stored;
  const owner = thread.stored?.graph;
  if (owner && owner !== thread.graph) location.replace(addressOf(owner, thread.id));
});
const drawInspector = atMostEvery(150, () => {
  showInspector(open.thread, open.drawing);
  if (open.thread.running) drawInspector(); // its clocks go on
});
let open = null;
let visits = 0;

/** However fast the frames come, drawing leaves most of the time to the person's input. */
function atMostEvery(ms, draw) {
  let [waiting, due] = [false, 0];
  const run = () => {
    const start = performance.now();
    waiting = false;
    due = start + ms;
    draw();
    due += 4 * (performance.now() - start);
  };
  return () => {
    if (!waiting) setTimeout(() => requestAnimationFrame(run), due - performance.now());
    waiting = true;
  };
}

function redraw() {
  drawChat();
  drawInspector();
}

async function describe(name) {
  const graph = await call("GET", path`page/graphs/${name}`);
  const schemas = graph.outline && (await call("GET", path`assistants/${name}/schemas`).catch(() => null));
  return { ...graph, ...schemas, chats: graph.keys?.includes("messages") ?? true };
}

async function visit() {
  const number = ++visits;
  try {
    const { graphs } = await call("GET", "info");
    const [, named, id] = location.hash.split("/").map(decodeURIComponent);
    const name = graphs.includes(named) ? named : graphs[0];
    $("graphs").replaceChildren(...graphs.map((each) => new Option(each, each, false, each === name)));
    const graph = await describe(name);
    if (number !== visits) return;
    show(new Thread(name, (name === named && id) || newId(), redraw), graph);
    if (named && name !== named) open.thread.tell(`This server has no graph named ${named}.`);
  } catch (error) {
    if (number !== visits) return;
    write($("connection"), error instanceof URIError ? "This address is not that of a thread." : error.message);
    if (error.status === 0 || error.status >= 500) setTimeout(() => number === visits && visit(), 2000);
  }
}

function show(thread, graph) {
  open?.thread.leave();
  open = { thread, graph, composer: new Composer(thread, graph), drawing: new Drawing(graph.outline, redraw) };
  history.replaceState(null, "", addressOf(thread.graph, thread.id));
  document.title = `${thread.graph} · anabranch`;
  const invitation = graph.chats ? "Send a message to start a thread." : "Fill in the input, and run the graph.";
  $("empty").replaceChildren(el("h2", thread.graph), el("p", invitation));
  if (document.activeElement !== $("graphs") && matchMedia("(hover: hover)").matches) open.composer.focus();
  followIfSeen();
  redraw();
  toEnd();
}

/** A browser gives a host six connections, so a tab in the background gives up its own. */
function followIfSeen() {
  if (document.hidden) open?.thread.leave();
  else open?.thread.follow();
}

function refreshList() {
  if (open && !document.hidden) list.refresh(open.thread, open.graph);
}

function startAfresh() {
  location.hash = addressOf($("graphs").value, newId());
}

function showPane(name) {
  document.body.dataset.pane = name;
  for (const button of $("panes").children) set(button, "aria-pressed", button.value === name);
}

$("new").onclick = $("graphs").onchange = startAfresh;
$("skip").onclick = () => (showPane("chat"), open?.composer.focus());
$("panes").onclick = ({ target }) => target.value && showPane(target.value);
$("threads").onclick = ({ target }) => target.closest("a") && showPane("chat");
$("composer").onsubmit = (event) => event.preventDefault();
addEventListener("hashchange", () => (showPane("chat"), visit()));
document.addEventListener("visibilitychange", followIfSeen);
setInterval(refreshList, 4000);
visit();
