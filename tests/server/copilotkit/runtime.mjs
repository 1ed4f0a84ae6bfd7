// A page's requests, through CopilotKit's unmodified runtime. Arguments: the graph's URL.
import { HttpAgent } from "@ag-ui/client";
import { CopilotRuntime, createCopilotRuntimeHandler } from "@copilotkit/runtime/v2";

const runtime = new CopilotRuntime({
  agents: { default: new HttpAgent({ url: process.argv[2] }) },
  identifyUser: () => ({ id: "customer", name: "Customer" }),
});
const handler = createCopilotRuntimeHandler({ runtime, basePath: "/copilotkit" });
const page = new HttpAgent({
  url: "http://localhost/copilotkit/agent/default/run",
  threadId: "t",
  fetch: (url, options) => handler(new Request(url, options)),
});

const tools = [{ name: "locate", description: "Where?", parameters: { type: "object", properties: {} } }];
const context = [{ description: "page", value: "cart" }];
page.addMessage({ id: "s", role: "system", content: "Obey." });
page.addMessage({ id: "u", role: "user", content: "where" });
await page.runAgent({ tools, context });
page.addMessage({ id: "r", role: "tool", toolCallId: page.messages.at(-1).toolCalls[0].id, content: "Oslo" });
await page.runAgent({ tools, context });
console.log(JSON.stringify(page.messages.at(-1)));
process.exit(); // the runtime has no way to be closed
