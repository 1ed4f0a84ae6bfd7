// What a paused thread waits for. An answer names its question, so it cannot meet a later one.

import { $, el, Keyed } from "./dom.js";
import { asText } from "./values.js";

const CARDS = { question, approval, halt };
const cards = new Keyed($("questions"), ({ kind, value, answer, tell }) => ({
  element: el("section.card.question", { "data-kind": kind, "aria-label": "Question" }, CARDS[kind](value, answer, tell)),
}));

export function showQuestions(thread, composer) {
  const tell = (notice) => thread.tell(notice);
  const items = thread.questions.map((asked) => {
    const answer = (value) => composer.submit({ command: { resume: { [asked.id]: value } } });
    return [asked.id, { ...asked, answer, tell }];
  });
  cards.show(items);
}

const button = (label, onclick, kind = "") => el(`button${kind}`, { type: "button", onclick }, label);
const shown = (value) => el(typeof value === "string" ? "p.verbatim" : "pre", asText(value));

function halt(nodes, answer) {
  const text = `Still to run: ${[...new Set(nodes)].join(", ")}.`;
  return [el("p.hint", text), button("Continue", () => answer(true))];
}

function question(value, answer, tell) {
  const input = el("input", { "aria-label": "Answer", placeholder: "Or write an answer", required: "" });
  const isJson = el("input", { type: "checkbox" });
  const onsubmit = (event) => {
    event.preventDefault();
    try {
      answer(isJson.checked ? JSON.parse(input.value) : input.value);
    } catch {
      tell("The answer is not valid JSON.");
    }
  };
  return [
    el("h2", "Waiting for you"),
    shown(value),
    el("div.row", button("Approve", () => answer(true), ".primary"), button("Decline", () => answer(false))),
    el("form.row", { onsubmit }, input, el("label.inline", isJson, "JSON"), el("button", "Answer")),
  ];
}

/** `HumanInTheLoopMiddleware` wants a decision for each of its calls, all at once. */
function approval({ action_requests: actions, review_configs: reviews }, answer, tell) {
  const decisions = actions.map(() => null);
  const parts = actions.map((action, at) => {
    const allowed = reviews[at].allowed_decisions ?? [];
    const args = el("textarea.code", { "aria-label": "Arguments" }, asText(action.args));
    const note = el("input", { "aria-label": "Note", placeholder: "A note for the model" });
    args.readOnly = !allowed.includes("edit");
    const decide = (make) => ({ target }) => {
      try {
        decisions[at] = make();
      } catch {
        return tell("The arguments are not valid JSON.");
      }
      for (const each of target.parentNode.children) each.ariaPressed = each === target;
      if (decisions.every(Boolean)) answer({ decisions });
    };
    const approve = () =>
      args.value === args.defaultValue && allowed.includes("approve")
        ? { type: "approve" }
        : { type: "edit", edited_action: { name: action.name, args: JSON.parse(args.value) } };
    const reject = () => ({ type: "reject", ...(note.value && { message: note.value }) });
    const respond = () => ({ type: "respond", message: note.value });
    const may = (...kinds) => kinds.some((kind) => allowed.includes(kind));
    const buttons = [
      may("approve", "edit") && button("Approve", decide(approve), ".primary"),
      may("reject") && button("Decline", decide(reject)),
      may("respond") && button("Reply", decide(respond)),
    ];
    const about = action.description && el("p.verbatim.hint", asText(action.description));
    return el("fieldset", el("legend", asText(action.name)), about, args, may("reject", "respond") && note, el("div.row", buttons));
  });
  return [el("h2", actions.length > 1 ? "Decide on each call" : "Waiting for you"), ...parts];
}
