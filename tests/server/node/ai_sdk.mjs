// Plays a list of actions with the class behind `useChat`, and prints what it has after each.
import { AbstractChat, DefaultChatTransport } from "ai";

let [api, id, script] = process.argv.slice(2);
let events, watch;

class Transport extends DefaultChatTransport {
  processResponseStream(stream) {
    const transform = (chunk, next) => (events.push(structuredClone(chunk)), next.enqueue(chunk), watch(chunk));
    return super.processResponseStream(stream).pipeThrough(new TransformStream({ transform }));
  }
}

function open(messages) {
  const state = {
    messages,
    status: "ready",
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
    snapshot: (value) => structuredClone(value),
  };
  return new (class extends AbstractChat {})({ id, state, transport: new Transport({ api }) });
}

let chat = open([]);
const onText = (act) => (watch = (chunk) => void (chunk.type === "text-delta" && act()));
const post = (path) => fetch(path, { method: "POST", headers: { "content-type": "application/json" }, body: "{}" });

const actions = {
  say: (text) => chat.sendMessage({ text }),
  attach: (parts) => chat.sendMessage({ parts }),
  move: (thread) => ((id = thread), (chat = open(chat.messages))),
  edit: ([index, text]) => chat.sendMessage({ text, messageId: chat.messages[index].id }),
  regenerate: () => chat.regenerate(),
  async approve(answers) {
    const asking = chat.lastMessage.parts.filter((part) => part.state === "approval-requested");
    for (const { approval, input } of asking.filter((part) => part.input.order in answers)) {
      await chat.addToolApprovalResponse({ id: approval.id, approved: answers[input.order] });
    }
    await chat.sendMessage();
  },
  answer(value) {
    const question = chat.lastMessage.parts.findLast((part) => part.type === "data-interrupt");
    return chat.sendMessage(undefined, { body: { resume: { [question.id]: value } } });
  },
  stop: (text) => (onText(() => post(`${api}/${id}/cancel`)), chat.sendMessage({ text })),
  leave: (text) => (onText(() => chat.stop()), chat.sendMessage({ text })),
  release: (path) => post(path),
  join: () => chat.resumeStream(),
  async reload([text, release]) {
    onText(() => chat.stop());
    await chat.sendMessage({ text }, { body: { resumable: true } });
    chat = open(chat.messages.filter((message) => message.role === "user"));
    [events, watch] = [[], (chunk) => void (chunk.type === "start" && post(release))];
    await chat.resumeStream();
  },
};

const results = [];
for (const [name, argument] of JSON.parse(script)) {
  [events, watch] = [[], () => {}];
  await actions[name](argument);
  results.push(structuredClone({ events, messages: chat.messages, error: chat.error?.message ?? null }));
}
console.log(JSON.stringify(results));
