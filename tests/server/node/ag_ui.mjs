// Plays a list of actions with AG-UI's own client, and prints what it has after each.
import { HttpAgent } from "@ag-ui/client";

const [url, threadId, script] = process.argv.slice(2);
let agent = new HttpAgent({ url, threadId });
let count = 0;

async function run(parameters = {}, watch = () => {}) {
  const events = [];
  await agent.runAgent(parameters, { onEvent: ({ event }) => void (events.push(event), watch(event)) });
  return structuredClone({ events, messages: agent.messages, state: agent.state });
}

const add = (content) => agent.addMessage({ id: `user-${++count}`, role: "user", content });
const resume = (entry) => agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...entry }));
const onText = (act) => (event) => event.type === "TEXT_MESSAGE_CONTENT" && act();
const post = (path) => fetch(path, { method: "POST", headers: { "content-type": "application/json" }, body: "{}" });

const actions = {
  say: (text) => (add(text), run()),
  forge: (message) => (agent.addMessage(message), null),
  load: () => ((agent = new HttpAgent({ url, threadId })), run()),
  attach: (parts) => actions.say(parts),
  move: (threadId) => ((agent = new HttpAgent({ url, threadId, initialMessages: agent.messages })), null),
  answer: (payload) => run({ resume: resume({ status: "resolved", payload }) }),
  decline: () => run({ resume: resume({ status: "cancelled" }) }),
  instead: (text) => (add(text), run({ resume: resume({ status: "cancelled" }) })),
  state: ([state, text]) => (agent.setState({ ...agent.state, ...state }), actions.say(text)),
  regenerate() {
    agent.setMessages(agent.messages.slice(0, agent.messages.findLastIndex((m) => m.role === "user") + 1));
    return actions.decline();
  },
  stop: (text) => (add(text), run({}, onText(() => post(`${url}/${threadId}/cancel`)))),
  leave: (text) => (add(text), run({}, onText(() => agent.abortRun()))),
  release: (path) => post(path).then(() => null),
  async reload([text, release]) {
    add(text);
    const initialMessages = structuredClone(agent.messages);
    await run({ forwardedProps: { resumable: true } }, onText(() => agent.abortRun()));
    agent = new HttpAgent({ url: `${url}/${threadId}/stream`, threadId, initialMessages });
    return run({}, (event) => event.type === "RUN_STARTED" && post(release));
  },
};

const results = [];
for (const [name, argument] of JSON.parse(script)) results.push(await actions[name](argument));
console.log(JSON.stringify(results));
