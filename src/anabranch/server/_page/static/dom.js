// Builds elements. Strings only ever become text nodes.

export const $ = (id) => document.getElementById(id);

/** `el("p.hint", {title}, "text")`. The attributes may be left out, and `onclick` is a listener. */
export const el = (name, ...rest) => build((tag) => document.createElement(tag), name, rest);

export const svg = (name, ...rest) =>
  build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), name, rest);

function build(create, name, children) {
  const [tag, ...classes] = name.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else set(element, key, value);
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

// These write only what differs, as views call them on every frame.

export function set(element, name, value) {
  if (value == null) element.removeAttribute(name);
  else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
}

export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Keeps one child for each key, so that focus, selection and open folds outlast an update. */
export class Keyed {
  #views = new Map();

  /** `make(item)` gives `{element, update(item)?}`. */
  constructor(parent, make) {
    this.parent = parent;
    this.make = make;
  }

  show(pairs) {
    const wanted = new Map(pairs);
    for (const [key, view] of this.#views) {
      if (!wanted.has(key)) {
        view.element.remove();
        this.#views.delete(key);
      }
    }
    let next = this.parent.firstChild;
    for (const [key, item] of wanted) {
      if (!this.#views.has(key)) this.#views.set(key, this.make(item));
      const view = this.#views.get(key);
      view.update?.(item);
      if (view.element === next) next = next.nextSibling;
      else this.parent.insertBefore(view.element, next);
    }
  }

  elementOf(key) {
    return this.#views.get(key)?.element;
  }
}
