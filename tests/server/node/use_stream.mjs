// Drives React's unmodified `useStream` as a chat page would. Arguments: the base URL.
import { useStream } from "@langchain/langgraph-sdk/react";
import { createElement, useEffect } from "react";
import { create } from "react-test-renderer";

globalThis.IS_REACT_NATIVE_TEST_ENVIRONMENT = true; // or the renderer prints that it is deprecated

let stream;
let rendered = Promise.withResolvers();
function Chat() {
  const now = useStream({ apiUrl: process.argv[2], apiKey: null, assistantId: "chat", fetchStateHistory: true });
  const { messages, history, interrupt } = now; // the hook fetches only what a render reads
  useEffect(() => {
    stream = now;
    rendered.resolve([messages, history, interrupt]);
    rendered = Promise.withResolvers();
  });
  return null;
}

async function until(holds) {
  while (!stream || !holds()) {
    if (stream?.error) throw stream.error;
    await rendered.promise;
  }
}
const texts = () => stream.messages.map((message) => message.content);
const say = (content) => ({ messages: [{ type: "human", content }], context: {} });
async function settled(last) {
  await until(() => !stream.isLoading && texts().at(-1) === last);
  return texts();
}

const page = create(createElement(Chat));
const seen = {};
await until(() => true);
stream.submit(say("a"));
seen.sent = await settled("A");

stream.submit(say("ask"));
await until(() => !stream.isLoading && stream.interrupt);
seen.question = stream.interrupt.value;
stream.submit(undefined, { command: { resume: "yes" } });
seen.answered = await settled("yes");

const checkpoint = stream.getMessagesMetadata(stream.messages[2]).firstSeenState.parent_checkpoint;
stream.submit(say("edit"), { checkpoint });
seen.edited = await settled("EDIT");
await until(() => stream.getMessagesMetadata(stream.messages[2])?.branchOptions);
const { branch, branchOptions } = stream.getMessagesMetadata(stream.messages[2]);
stream.setBranch(branchOptions.find((other) => other !== branch));
seen.firstBranch = await settled("yes");
stream.setBranch(branch);
await settled("EDIT");

stream.submit(say("slow"));
await until(() => texts().at(-1) === "Wait");
await stream.stop();
await until(() => !stream.isLoading);
stream.submit(say("b"));
seen.afterStop = await settled("B");

page.unmount();
console.log(JSON.stringify(seen));
