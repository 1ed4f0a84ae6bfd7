// Keeps what the server's tracker says of one run. The frames are listed in encoder.py.

const FIELDS = { text: "text", reasoning: "reasoning", tool_call: "args" };
const NOTES_KEPT = 200;

export class Run {
  spans = [];
  replies = [];
  calls = [];
  usage = null;
  error = null;
  #latest = 0;
  #offset = 0;

  constructor({ id, live, logged }) {
    Object.assign(this, { id, live, logged, status: logged ? "started" : "unknown" });
    this.root = this.#add(0, { kind: "graph", name: "", path: "" });
  }

  /** By the server's clock, which may differ from this machine's. */
  get now() {
    const running = this.live && this.status === "started";
    return running ? performance.now() + this.#offset : this.#latest;
  }

  start(number, { parent: above, ...fields }) {
    this.#tick(fields.at);
    this.root.at ??= fields.at;
    if (!number) return;
    const parent = this.spans[above];
    const path = fields.kind === "task" ? `${parent.path}/${fields.name}` : parent.path;
    const inTool = parent.inTool || parent.kind === "tool";
    const span = this.#add(number, { ...fields, parent, path, inTool });
    parent.children.push(span);
    if (span.kind === "message") this.replies.push(span);
    if (span.kind === "tool") this.calls.push(span);
  }

  piece(number, index, type, text) {
    const span = this.spans[number];
    if (!span.blocks.has(index)) span.blocks.set(index, { type });
    const [block, field] = [span.blocks.get(index), FIELDS[type]];
    block[field] = (typeof block[field] === "string" ? block[field] : "") + text;
    span.version++;
  }

  block(number, index, block) {
    this.spans[number].blocks.set(index, block);
    this.spans[number].version++;
  }

  note(number, channel, data) {
    const span = this.spans[number];
    if (span.notes.push({ channel, data }) > NOTES_KEPT) span.notes.shift();
    span.version++;
  }

  end(number, { at, ...fields }) {
    this.#tick(at);
    Object.assign(this.spans[number], fields, { until: at }).version++;
  }

  ended({ status, error }) {
    Object.assign(this, { status, error });
  }

  /** Where the log broke off, nothing is known of what was open. */
  statusOf(span) {
    return span.status === "started" && this.status === "unknown" ? "unknown" : span.status;
  }

  #add(number, fields) {
    const parts = { children: [], blocks: new Map(), notes: [] };
    return (this.spans[number] = { number, status: "started", version: 0, ...parts, ...fields });
  }

  #tick(at) {
    this.#latest = Math.max(this.#latest, at);
    this.#offset = Math.max(this.#offset, at - performance.now());
  }
}
