// A form for an object, from its JSON Schema. What has no control of its own is written as JSON.

import { el } from "./dom.js";
import { asText } from "./values.js";

/** Gives `{element, read()}`, or null for no fields. Empty fields are left out of what is read. */
export function fieldsFor(legend, schema, strict) {
  const fields = Object.entries(schema?.properties ?? {}).map(([name, property]) => {
    const resolved = resolve(property, schema);
    const { control, read, hint } = controlFor(resolved);
    const required = strict && schema.required?.includes(name);
    const about = [hint, required && "required", resolved.description].filter(Boolean).join(" · ");
    control.ariaLabel = name;
    control.ariaDescription = about;
    if (resolved.default != null) control.placeholder = asText(resolved.default);
    return { name, control, read, row: el("label", el("span", name, el("small", about)), control) };
  });
  const valueOf = ({ name, control, read }) => {
    try {
      return [name, read(control.value)];
    } catch {
      control.focus();
      throw new Error(`${name} is not valid JSON.`);
    }
  };
  const read = () => Object.fromEntries(fields.filter(({ control }) => control.value).map(valueOf));
  const element = el("fieldset", el("legend", legend), fields.map(({ row }) => row));
  return fields.length ? { element, read } : null;
}

function resolve(property, root) {
  const choices = property.anyOf?.filter((choice) => choice.type !== "null");
  const own = choices?.length === 1 ? { ...choices[0], ...property } : property;
  return { ...root.$defs?.[own.$ref?.split("/").pop()], ...own };
}

function controlFor({ type, enum: listed }) {
  const choices = type === "boolean" ? [true, false] : listed;
  if (choices) {
    const options = choices.map((choice) => el("option", { value: JSON.stringify(choice) }, asText(choice)));
    return { control: el("select", el("option"), options), read: JSON.parse };
  }
  if (type === "integer" || type === "number") {
    const step = type === "integer" ? 1 : "any";
    return { control: el("input", { type: "number", step }), read: Number, hint: type };
  }
  if (type === "string") return { control: el("textarea", { rows: 1 }), read: String, hint: "text" };
  const control = el("textarea.code", { rows: 1, spellcheck: false });
  if (type) return { control, read: JSON.parse, hint: `JSON ${type}` };
  return { control, read: jsonOrText, hint: "JSON or text" };
}

function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
