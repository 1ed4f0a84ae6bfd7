// A model's text, with the common parts of Markdown. Markup stays text, and nothing is loaded.

import { el } from "./dom.js";

const FENCE = /^\s*```/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+(.*)/;
const INLINE =
  /`([^`\n]+)`|\*\*([^*\n]+)\*\*|(?<![\w*])\*([^*\s](?:[^*\n]*[^*\s])?)\*(?![\w*])|!?\[([^[\]\n]*)\]\(([^()\s]+)\)|(https?:\/\/[^\s<>]*[^\s<>.,;:!?)"'])/g;
const PART = 4000;

/** A link if its scheme is safe, and else plain text. */
export function link(address, text) {
  const url = URL.parse(address);
  if (!["http:", "https:", "mailto:"].includes(url?.protocol)) return null;
  const attributes = { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" };
  return el("a", attributes, text || address);
}

/** Draws growing text in parts, of which only the last is drawn again. */
export class Prose {
  element = el("div.prose");
  #text = "";
  #settled = 0;
  #inCode = false;
  #last = this.element.appendChild(el("div"));

  show(text) {
    if (text === this.#text) return;
    if (text.slice(0, this.#text.length) !== this.#text) {
      [this.#settled, this.#inCode] = [0, false];
      this.element.replaceChildren((this.#last = el("div")));
    }
    this.#text = text;
    while (text.length - this.#settled > PART) {
      const part = firstPart(text.slice(this.#settled, this.#settled + PART));
      this.#inCode = this.#draw(part);
      this.#settled += part.length;
      this.#last.className = "settled";
      this.#last = this.element.appendChild(el("div"));
    }
    this.#draw(text.slice(this.#settled));
  }

  /** Gives whether the part ends inside a code block. */
  #draw(part) {
    const lines = part.split("\n");
    this.#last.replaceChildren(...blocks(this.#inCode ? ["```", ...lines] : [...lines]));
    return this.#inCode !== (lines.filter((line) => FENCE.test(line)).length % 2 === 1);
  }
}

function firstPart(text) {
  for (const gap of ["\n\n", "\n", " "]) {
    const at = text.lastIndexOf(gap);
    if (at > PART / 4) return text.slice(0, at + gap.length);
  }
  return text.isWellFormed() ? text : text.slice(0, -1);
}

function* blocks(lines) {
  const take = (fits) => {
    const end = lines.findIndex((line) => !fits(line));
    return lines.splice(0, end < 0 ? lines.length : end);
  };
  const isPlain = (line) => line.trim() && !/^(\s*```|#{1,6} |> |\|.*\|\s*$)/.test(line) && !ITEM.test(line);
  while (lines.length) {
    const [line] = lines;
    if (!line.trim()) lines.shift();
    else if (isPlain(line)) yield el("p", inline(take(isPlain).join("\n")));
    else if (ITEM.test(line)) yield list(take((each) => ITEM.test(each)));
    else if (line.startsWith("#")) yield el("h3", inline(lines.shift().replace(/^#+ /, "")));
    else if (line.startsWith("|")) yield table(take((each) => each.startsWith("|")));
    else if (line.startsWith(">")) {
      const quoted = take((each) => each.startsWith(">")).map((each) => each.slice(2));
      yield el("blockquote", inline(quoted.join("\n")));
    } else {
      lines.shift();
      yield el("pre", take((each) => !FENCE.test(each)).join("\n"));
      lines.shift();
    }
  }
}

function list(lines) {
  const items = lines.map((line) => {
    const [, indent, number, text] = ITEM.exec(line);
    const kinds = `${number ? ".numbered" : ""}${indent ? ".nested" : ""}`;
    return el(`li${kinds}`, { value: number }, inline(text));
  });
  return el(items[0].matches(".numbered") ? "ol" : "ul", items);
}

function table(lines) {
  const rows = lines.filter((line) => !/^[\s|:-]+$/.test(line)).map((line, at) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split("|");
    return el("tr", cells.map((cell) => el(at ? "td" : "th", inline(cell.trim()))));
  });
  return el("table", rows);
}

function inline(text) {
  const nodes = [];
  let from = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, code, strong, stressed, label, address, bare] = match;
    nodes.push(text.slice(from, match.index));
    if (code) nodes.push(el("code", code));
    else if (strong) nodes.push(el("strong", inline(strong)));
    else if (stressed) nodes.push(el("em", stressed));
    else nodes.push(link(address ?? bare, label) ?? whole);
    from = match.index + whole.length;
  }
  return [...nodes, text.slice(from)];
}
