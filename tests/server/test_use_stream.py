"""React's `useStream`, as an end user's chat page."""

from itertools import count
from pathlib import Path

import langgraph.graph
import langgraph.types
import pytest
from server.test_langgraph_clients import endless, their_endless
from serving import serving

import anabranch
from anabranch.server import create_app

REACT = Path(__file__).with_name("node") / "node_modules" / "react"


@pytest.mark.parametrize("engine", ["ours", "bridged"])
def test_send_answer_edit_stop_and_regenerate(engine, node, require):
    require(REACT.is_dir(), "React is missing: run `npm install` in tests/server/node.")
    ask, wait = (anabranch, endless) if engine == "ours" else (langgraph.types, their_endless)

    graphs, replies = anabranch if engine == "ours" else langgraph.graph, count(1)

    def tool(state):
        return {"messages": [{"role": "tool", "tool_call_id": "c", "content": "Sun"}]}

    async def reply(state):
        text = state["messages"][-1].content
        if text == "weather":
            calls = [{"id": "c", "name": "weather", "args": {}}]
            return {"messages": [{"role": "ai", "content": "Looking", "tool_calls": calls}]}
        if text == "Sun":
            return {"messages": [("ai", f"Reply {next(replies)}")]}
        if text == "slow":
            await wait(state)
        return {"messages": [("ai", ask.interrupt("Sure?") if text == "ask" else text.upper())]}

    builder = graphs.StateGraph(graphs.MessagesState).add_node(reply).add_node(tool)
    builder.add_edge(graphs.START, "reply").add_edge("tool", "reply").add_conditional_edges(
        "reply", lambda state: "tool" if state["messages"][-1].tool_calls else graphs.END
    )
    app = create_app({"chat": builder.compile()}, authenticate=lambda request: "customer")
    with serving(app) as url:
        seen = node("use_stream.mjs", url)
    assert (seen["sent"], seen["question"]) == (["a", "A"], "Sure?")
    assert seen["answered"] == seen["firstBranch"] == ["a", "A", "ask", "yes"]
    assert seen["edited"] == ["a", "A", "edit", "EDIT"]
    assert seen["afterStop"] == [*seen["edited"], "slow", "Wait", "b", "B"]
    assert seen["afterResumableStop"] == [*seen["afterStop"], "slow", "Wait", "c", "C"]
    assert seen["regenerated"] == ["weather", "Looking", "Sun", "Reply 2"]
    assert "Regenerate the first reply" in seen["midTurn"]
