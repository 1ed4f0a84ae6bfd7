"""A transformer that reports tool activity at every depth, on a named channel.

    python examples/tool_activity.py

It declares no stream modes: the built-ins already ask for `tools`.
"""

import anyio

from anabranch import (
    START,
    Message,
    MessagesState,
    StateGraph,
    StreamChannel,
    StreamTransformer,
    ToolNode,
)


class ToolActivity(StreamTransformer):
    def init(self):
        self.names = {}
        self.activity = StreamChannel("tool_activity")
        return {"tool_activity": self.activity}

    def process(self, event):
        if event["method"] == "tools":
            data = event["params"]["data"]
            call = (*event["params"]["namespace"], data["tool_call_id"], data.get("run_id"))
            status = data["event"].removeprefix("tool-")
            if status == "started":
                self.names[call] = data["tool_name"]
                self.activity.push({"tool": data["tool_name"], "status": status})
            elif status in ("finished", "error"):
                self.activity.push({"tool": self.names.pop(call), "status": status})
        return True


def divide(a: float, b: float) -> float:
    """Divide a by b."""
    return a / b


async def main():
    graph = StateGraph(MessagesState).add_node(ToolNode([divide])).add_edge(START, "tools")
    calls = [{"id": f"call_{b}", "name": "divide", "args": {"a": 1, "b": b}} for b in (4, 0)]
    request = {"messages": [Message("ai", tool_calls=calls)]}
    async with graph.compile().stream_events(request, transformers=[ToolActivity]) as run:
        async for activity in run.extensions["tool_activity"]:
            print(activity["tool"], activity["status"])
        # The channel has a name, so its items are in the raw log too.
        logged = [event async for event in run if event["method"] == "custom:tool_activity"]
        print(len(logged), "events in the raw log")


if __name__ == "__main__":
    anyio.run(main)
