// Where a person writes: a message, or the input of a graph that has no chat.

import { newId } from "./api.js";
import { $, set, write } from "./dom.js";
import { fieldsFor } from "./fields.js";
import { toEnd } from "./scrolling.js";

const box = $("message");

export class Composer {
  /** The message that was last sent, until the server is known to have it. */
  #unsure = null;

  constructor(thread, graph) {
    Object.assign(this, { thread, graph });
    const untyped = Object.fromEntries((graph.keys ?? []).map((key) => [key, {}]));
    const schema = graph.input_schema ?? { properties: untyped };
    const { messages, ...properties } = schema.properties ?? {};
    this.input = fieldsFor("Input", { ...schema, properties }, !graph.chats);
    this.context = fieldsFor("Context", graph.context_schema, true);
    const forms = [this.input, this.context].filter(Boolean);
    $("fields").replaceChildren(...forms.map(({ element }) => element));
    Object.assign($("options"), { hidden: !forms.length, open: !graph.chats });
    box.hidden = $("keys").hidden = !graph.chats;
    write($("send"), graph.chats ? "Send" : "Run");
    $("composer").onsubmit = (event) => (event.preventDefault(), this.#send());
    $("stop").onclick = () => thread.stop();
  }

  focus() {
    ($("composer").querySelector("[open] :is(input, textarea, select), #message:not([hidden])") ?? $("send")).focus();
  }

  show() {
    const { running, sending, state } = this.thread;
    const onButton = [$("send"), $("stop")].includes(document.activeElement);
    $("send").hidden = Boolean(running);
    $("stop").hidden = !running;
    set($("send"), "aria-disabled", sending || null);
    if (onButton && document.activeElement.hidden) running ? $("stop").focus() : this.focus();
    // Its request may have arrived although the answer to it did not.
    if (this.#unsure && [state.messages].flat().some((each) => each?.id === this.#unsure.id)) this.#clear();
  }

  /** Starts a run with the context of the form. Nothing on the page goes until the server has it. */
  async submit(request, makeInput) {
    const inCard = $("questions").contains(document.activeElement);
    try {
      request = { ...request, input: makeInput?.(), context: this.context?.read() };
    } catch (error) {
      return this.thread.tell(error.message);
    }
    toEnd();
    const taken = await this.thread.send(request);
    if (taken && inCard) this.focus();
    return taken;
  }

  async #send() {
    const { thread, graph } = this;
    if (thread.sending || (graph.chats && !box.value.trim())) return;
    if (thread.running) return thread.tell("A run is under way. Wait for it, or stop it.");
    if (graph.chats) this.#unsure = { id: newId(), role: "user", content: box.value };
    const messages = graph.chats && { messages: [this.#unsure] };
    if (!(await this.submit({}, () => ({ ...this.input?.read(), ...messages })))) return;
    this.#clear();
    // A reducer would add these to the state again with every message.
    if (graph.chats) for (const control of this.input?.element.elements ?? []) control.value = "";
  }

  #clear() {
    const sent = this.#unsure?.content;
    if (sent && box.value.startsWith(sent)) box.value = box.value.slice(sent.length);
    this.#unsure = null;
  }
}

box.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
