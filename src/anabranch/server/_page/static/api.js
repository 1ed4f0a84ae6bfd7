// Talks to the server. Paths are relative, so that the app can be mounted under any prefix.

import { $, write } from "./dom.js";

const STORED = `anabranch:${location.pathname}`;
const UNREACHABLE = "The server cannot be reached. Check your connection, and try again.";
const KEEPALIVE_LENGTH = 16_000; // browsers allow 64 KiB
let credentials = JSON.parse(sessionStorage.getItem(STORED) ?? "{}");
let asking = null;

/** Its message is fit to show. `status` is 0 if no answer came. */
export class Refusal extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const path = (parts, ...values) =>
  String.raw({ raw: parts }, ...values.map(encodeURIComponent));

export async function call(method, url, body) {
  const response = await request(method, url, body);
  const text = await response.text().catch(unreachable);
  return text ? JSON.parse(text) : null;
}

/** Gives each frame of an event stream to `take`, and returns when the stream ends or is silent. */
export async function stream(url, signal, take, patience) {
  const response = await request("GET", url, undefined, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, rested] = ["", performance.now()];
  for (;;) {
    const silence = setTimeout(() => reader.cancel(), patience());
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    clearTimeout(silence);
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      if (signal.aborted) return;
      if (line.startsWith("data: ")) take(JSON.parse(line.slice(6)));
      if (performance.now() > rested + 10) {
        await new Promise((resolve) => setTimeout(resolve)); // a long replay must not block input
        rested = performance.now();
      }
    }
  }
}

async function request(method, url, json, signal) {
  const body = JSON.stringify(json);
  for (;;) {
    const used = credentials;
    const headers = {
      ...(body && { "content-type": "application/json" }),
      ...(used.key && { "x-api-key": used.key }),
      ...(used.token && { authorization: `Bearer ${used.token}` }),
    };
    const keepalive = body?.length < KEEPALIVE_LENGTH; // so that a reload does not unsend it
    const response = await fetch(url, { method, headers, body, signal, keepalive }).catch(unreachable);
    if (response.ok) return response;
    const { detail } = await response.json().catch(() => ({}));
    if (response.status !== 401) {
      const fallback = `The server answered with status ${response.status}.`;
      throw new Refusal(typeof detail === "string" ? detail : fallback, response.status);
    }
    if (used === credentials) await (asking ??= signIn());
  }
}

function unreachable() {
  throw new Refusal(UNREACHABLE);
}

async function signIn() {
  const form = $("sign-in").querySelector("form");
  const tried = credentials.key || credentials.token;
  write(form.querySelector(".notice"), tried ? "The server did not accept that." : "");
  $("sign-in").showModal();
  await new Promise((resolve) => {
    form.onsubmit = (event) => resolve(event.preventDefault());
    $("sign-in").onclose = () => asking && !$("sign-in").open && $("sign-in").showModal();
  });
  credentials = { key: form.key.value.trim(), token: form.token.value.trim() };
  sessionStorage.setItem(STORED, JSON.stringify(credentials));
  asking = null;
  form.reset();
  $("sign-in").close();
  $("sign-out").hidden = false;
}

$("sign-out").hidden = !sessionStorage.getItem(STORED);
$("sign-out").onclick = () => {
  sessionStorage.removeItem(STORED);
  location.reload();
};

/** `crypto.randomUUID` is missing on plain HTTP, except from this machine. */
export function newId() {
  const digit = (mask) => crypto.getRandomValues(new Uint8Array(1))[0] & mask;
  const pattern = "xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx";
  return pattern.replace(/[xy]/g, (c) => (c === "x" ? digit(15) : 8 | digit(3)).toString(16));
}
