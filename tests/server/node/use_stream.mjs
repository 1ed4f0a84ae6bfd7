// Drives React's unmodified `useStream` as a chat page would. Arguments: the base URL.
import { useStream } from "@langchain/langgraph-sdk/react";
import { mount } from "./hook.mjs";

let stream;
const page = mount(
  () => {
    const now = useStream({ apiUrl: process.argv[2], apiKey: null, assistantId: "chat", fetchStateHistory: true });
    void [now.messages, now.history, now.interrupt]; // the hook fetches only what a render reads
    return now;
  },
  (now) => (stream = now),
);
const { until } = page;
const texts = () => stream.messages.map((message) => message.content);
const say = (content) => ({ messages: [{ type: "human", content }], context: {} });
async function settled(last) {
  await until(() => !stream.isLoading && texts().at(-1) === last);
  return texts();
}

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

stream.submit(say("slow"), { streamResumable: true, onDisconnect: "cancel" });
await until(() => texts().at(-1) === "Wait");
await stream.stop();
await until(() => !stream.isLoading);
stream.submit(say("c"));
seen.afterResumableStop = await settled("C");

stream.submit(say("weather"));
await settled("Reply 1");
const before = (message) => stream.getMessagesMetadata(message)?.firstSeenState?.parent_checkpoint;
await until(() => before(stream.messages.at(-1)));
const first = stream.messages[stream.messages.findLastIndex((m) => m.type === "human") + 1];
const [midTurn, turn] = [before(stream.messages.at(-1)), before(first)];
stream.submit(undefined, { checkpoint: turn });
seen.regenerated = (await settled("Reply 2")).slice(-4);
console.error = () => {}; // the hook logs the refusal
stream.submit(undefined, { checkpoint: midTurn });
seen.midTurn = await until(() => false).catch((error) => error.message);

page.unmount();
console.log(JSON.stringify(seen));
