// Follows one thread, and acts on it. The frames are listed in watching.py.

import { call, path, stream } from "./api.js";
import { Run } from "./run.js";

const RECONNECTING = "The connection to the server was lost. Reconnecting…";
const LOST_IN_RUN = "The connection to the server was lost during this run.";
const GONE = "The server no longer has this thread. Your next message starts it afresh.";

export class Thread {
  state = {};
  /** What the server says of it: null if it has none, and undefined until it has said. */
  stored = undefined;
  run = null;
  connection = "";
  notice = "";
  sending = false;
  #accepted = null;
  #heartbeat = 5;
  #following = null;

  constructor(graph, id, onChange) {
    Object.assign(this, { graph, id, onChange });
  }

  /** The id of the run under way, if any. */
  get running() {
    return this.#accepted ?? this.stored?.run ?? null;
  }

  get questions() {
    return this.running ? [] : (this.stored?.questions ?? []);
  }

  async follow() {
    this.leave();
    const { signal } = (this.#following = new AbortController());
    const url = path`page/threads/${this.id}/stream`;
    for (let pause = 250; !signal.aborted; pause = Math.min(2 * pause, 3000)) {
      let problem = RECONNECTING;
      const take = ([name, ...values]) => {
        if (name === "thread") pause = 250;
        if (name === "refused") problem = values[0];
        else this.#take(name, ...values);
      };
      try {
        await stream(url, signal, take, () => 3000 * this.#heartbeat + 2000);
      } catch (error) {
        if (error.status === undefined) reportError(error);
        if (error.status >= 400 && error.status < 500) problem = error.message;
      }
      if (signal.aborted) return;
      this.connection = problem;
      this.onChange();
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }

  leave() {
    this.#following?.abort();
  }

  /** Starts a run with an `input` or a `command`. Gives whether the server took it. */
  async send(request) {
    if (this.sending) return false;
    this.sending = true;
    const taken = await this.#trying(async () => {
      const body = { assistant_id: this.graph, ...request };
      const { run_id } = await call("POST", path`page/threads/${this.id}/runs`, body);
      if (this.run?.id !== run_id) this.#accepted = run_id;
    });
    this.sending = false;
    return taken;
  }

  stop() {
    return this.#trying(() => call("POST", path`threads/${this.id}/runs/${this.running}/cancel`, {}));
  }

  tell(notice) {
    this.notice = notice;
    this.onChange();
  }

  async #trying(action) {
    this.tell("");
    try {
      await action();
      return true;
    } catch (error) {
      this.notice = error.message;
      return false;
    } finally {
      this.onChange();
    }
  }

  #take(name, ...values) {
    const [value] = values;
    if (name === "hello") {
      this.#heartbeat = value.heartbeat;
      if (this.connection && this.running) this.notice = LOST_IN_RUN;
      this.#accepted = null;
      if (this.run?.status === "started") this.run.ended({ status: "unknown" });
    } else if (name === "thread") {
      if (this.stored && !value) this.notice = GONE;
      this.stored = value;
      this.connection = "";
    } else if (name === "state") {
      const changed = Object.entries(value).map(([key, change]) => [key, this.#changed(key, change)]);
      this.state = Object.fromEntries(changed);
    } else if (name === "run") {
      this.run = new Run(value);
      this.#accepted = null;
    } else if (name === "usage") {
      this.run.usage = value;
    } else {
      this.run[name](...values);
    }
    this.onChange();
  }

  #changed(key, change) {
    if (change.length === 2) return [...this.state[key].slice(0, change[0]), ...change[1]];
    return change.length ? change[0] : this.state[key];
  }
}
