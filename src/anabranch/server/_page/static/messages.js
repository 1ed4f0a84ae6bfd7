// Draws one message, stored or still streaming, from its role and its blocks.

import { el, Keyed, set, write } from "./dom.js";
import { link, Prose } from "./prose.js";
import { asText, brief, fold, isObject, labelled, STATUSES } from "./values.js";

const ROLES = { user: "human", assistant: "ai", developer: "system" };
const SPEAKERS = { human: "You", ai: "Assistant", system: "System", tool: "Tool" };
const CALLS = ["tool_call", "tool_call_chunk", "invalid_tool_call", "server_tool_call"];
const known = new WeakMap();

export const isCall = (block) => CALLS.includes(block.type);

export const textOf = (blocks) =>
  blocks.filter((block) => block.type === "text").map((block) => asText(block.text)).join("");

/** A state can hold messages, `{role, content}`, pairs or bare text. */
export function readMessage(stored) {
  if (!isObject(stored)) return readMessage({ content: asText(stored) });
  if (Array.isArray(stored)) return readMessage({ role: stored[0], content: stored[1] });
  if (!known.has(stored)) {
    const role = asText(stored.role ?? stored.type ?? "human");
    const blocks = [stored.reasoning_blocks, stored.content, stored.tool_calls, stored.invalid_tool_calls]
      .flatMap((view, at) => [view ?? []].flat().filter(Boolean).map((block) => asBlock(block, at > 1)));
    known.set(stored, {
      id: stored.id,
      role: Object.hasOwn(ROLES, role) ? ROLES[role] : role,
      blocks: inOrder(blocks, stored.layout),
      answers: stored.tool_call_id,
      failed: stored.status === "error",
      cut: (stored.finish_reason ?? stored.metadata?.response_metadata?.finish_reason) === "cut_short",
    });
  }
  return known.get(stored);
}

function asBlock(block, called) {
  if (!isObject(block)) return { type: "text", text: asText(block) };
  return called ? { type: "tool_call", ...block } : block;
}

/** `layout` lists the types of the blocks, if the views have lost their order. */
function inOrder(blocks, layout) {
  if (!Array.isArray(layout)) return blocks;
  const take = (entry) => {
    const at = blocks.findIndex((block) => block.type === (entry?.type ?? entry));
    return at < 0 ? [] : blocks.splice(at, 1);
  };
  return [...layout.flatMap(take), ...blocks];
}

/** Its items have `role`, `blocks`, and maybe `speaker`, `mark` and `outcomes` by call id. */
export function messageView({ role }) {
  const [speaker, body, mark] = [el("div.speaker"), el("div.blocks"), el("div.mark")];
  const name = Object.hasOwn(SPEAKERS, role) ? SPEAKERS[role] : role;
  const element = el("article", { "data-role": role, "aria-label": name }, speaker, body, mark);
  const views = new Keyed(body, ({ block }) => blockView(block, role));
  const update = (item) => {
    write(speaker, item.speaker ?? (role === "human" || role === "ai" ? "" : name));
    write(mark, item.mark ?? "");
    set(element, "aria-busy", item.streaming || null);
    views.show(
      item.blocks.map((block, at) => [
        `${at} ${isCall(block) ? "call" : block.type}`,
        { block, outcome: item.outcomes?.get(block.id) },
      ]),
    );
  };
  return { element, update };
}

function blockView(block, role) {
  if (isCall(block)) {
    const { element, update } = callView();
    return { element, update: ({ block, outcome }) => update({ ...outcome, name: block.name, input: block.args }) };
  }
  if (block.type === "text" && role !== "ai") {
    const element = el("p.verbatim");
    return { element, update: ({ block }) => write(element, asText(block.text)) };
  }
  if (block.type === "text") return textView();
  if (block.type === "reasoning") {
    const prose = new Prose();
    const element = el("details.reasoning", el("summary", "Reasoning"), prose.element);
    return { element, update: ({ block }) => prose.show(asText(block.reasoning || "")) };
  }
  const element = el("div");
  let shown;
  return { element, update: ({ block }) => block !== shown && element.replaceChildren(attachment((shown = block))) };
}

function textView() {
  const [prose, sources] = [new Prose(), el("div.sources")];
  const links = new Keyed(sources, (element) => ({ element }));
  const update = ({ block }) => {
    prose.show(asText(block.text));
    const cited = [block.annotations].flat().map((note) => note?.url && link(note.url, asText(note.title)));
    links.show(cited.filter(Boolean).map((element) => [element.href, element]));
  };
  return { element: el("div", prose.element, sources), update };
}

/** An image is shown only if the message holds its bytes. */
function attachment(block) {
  const address = block.base64
    ? `data:${block.mime_type};base64,${block.base64}`
    : asText(block.url ?? block.image_url?.url);
  const name = asText(block.filename ?? block.type);
  if (/^data:image\/(png|jpeg|gif|webp);base64,/.test(address)) return el("img", { src: address, alt: name });
  return link(address, `${name}: ${address}`) ?? fold(name, block);
}

/** Its items have `name` and `input`, and maybe `status` and `output`. */
export function callView() {
  const [name, args, status, body] = [el("b"), el("span.brief"), el("span.status"), el("div")];
  const element = el("details.call", el("summary", name, args, status), body);
  let shown = {};
  const fill = () => {
    const result = shown.output != null && labelled("Result", shown.output);
    if (element.open) body.replaceChildren(labelled("Arguments", shown.input ?? {}), result || "");
  };
  element.addEventListener("toggle", fill);
  const update = (call) => {
    if (["name", "input", "status", "output"].every((key) => call[key] === shown[key])) return;
    shown = call;
    write(name, asText(call.name));
    write(args, brief(call.input ?? "") + (call.output == null ? "" : ` → ${brief(call.output)}`));
    write(status, STATUSES[call.status] ?? "");
    set(status, "data-status", call.status);
    fill();
  };
  return { element, update };
}
