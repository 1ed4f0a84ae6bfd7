// Drives React's unmodified `useChat` as a chat page would. Arguments: the graph's URL.
import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport } from "ai";
import { mount } from "./hook.mjs";

let chat;
const transport = new DefaultChatTransport({ api: process.argv[2] });
const page = mount(
  () => useChat({ id: "t", transport }),
  (now) => (chat = now),
);
const parts = (type) => chat.messages.flatMap((m) => m.parts).filter((part) => part.type === type);
const texts = () => parts("text").map((part) => part.text);
async function settled(last) {
  await page.until(() => chat.status === "ready" && texts().at(-1) === last);
  return texts();
}

const seen = {};
await page.until(() => true);
await chat.sendMessage({ text: "where" });
await page.until(() => parts("tool-locate").length);
const [{ toolCallId }] = parts("tool-locate");
await chat.addToolOutput({ tool: "locate", toolCallId, output: "Oslo" });
await chat.sendMessage();
seen.located = await settled("OSLO");

await chat.sendMessage({ text: "ask" });
await page.until(() => parts("data-interrupt").length);
const [question] = parts("data-interrupt");
seen.question = question.data.value;
await chat.sendMessage(undefined, { body: { resume: { [question.id]: "yes" } } });
seen.answered = await settled("yes");

chat.sendMessage({ text: "slow" });
await page.until(() => texts().at(-1) === "Wait");
await chat.stop();
await page.until(() => chat.status === "ready");
await chat.sendMessage({ text: "b" });
seen.afterStop = await settled("B");

page.unmount();
console.log(JSON.stringify(seen));
