// Drives the unmodified JS SDK, and prints what it saw. Arguments: the base URL.
import { Client } from "@langchain/langgraph-sdk";

const apiUrl = process.argv[2];
const client = new Client({ apiUrl, apiKey: null });
const input = { messages: [{ type: "human", content: "Hi" }] };
const streamMode = ["values", "messages-tuple", "tools"];
const newThread = async () => (await client.threads.create()).thread_id;

async function all(stream, each = () => {}) {
  const parts = [];
  for await (const part of stream) {
    parts.push(part);
    await each(part);
  }
  return parts;
}

const seen = {};
const thread = await newThread();
const onRunCreated = (run) => (seen.created = run);
seen.paused = await all(client.runs.stream(thread, "agent", { input, streamMode, onRunCreated }));
seen.state = await client.threads.getState(thread);
seen.resumed = await all(client.runs.stream(thread, "agent", { command: { resume: "yes" }, streamMode }));
seen.history = await client.threads.getHistory(thread, { limit: 2 });
seen.found = await client.threads.search({ metadata: { graph_id: "agent" } });
seen.failed = await all(client.runs.stream(null, "failing", { input }));

// The first connection breaks after its first token. The SDK reconnects, and then we cancel.
const slow = await newThread();
seen.reconnects = [];
let runId;
async function breakingFetch(url, options) {
  const response = await fetch(url, options);
  if (options.method !== "POST") {
    seen.reconnects.push(new Headers(options.headers).get("last-event-id"));
    await client.runs.cancel(slow, runId, true);
    return response;
  }
  const reader = response.body.getReader();
  let text = "";
  const body = new ReadableStream({
    async pull(controller) {
      if (text.includes("AIMessageChunk")) {
        await Promise.all([reader.cancel(), gotToken.promise]);
        return controller.error(new TypeError("terminated"));
      }
      const { value } = await reader.read();
      text += Buffer.from(value);
      controller.enqueue(value);
    },
  });
  return new Response(body, response);
}
const gotToken = {};
gotToken.promise = new Promise((resolve) => (gotToken.resolve = resolve));
const breaking = new Client({ apiUrl, apiKey: null, callerOptions: { fetch: breakingFetch } });
const options = { input, streamMode, streamResumable: true, onDisconnect: "continue" };
seen.cancelled = await all(breaking.runs.stream(slow, "endless", options), ({ event, data }) => {
  if (event === "metadata") runId = data.run_id;
  if (event === "messages") gotToken.resolve();
});
seen.joined = await all(client.runs.joinStream(slow, runId));
seen.run = await client.runs.get(slow, runId);
console.log(JSON.stringify(seen));
