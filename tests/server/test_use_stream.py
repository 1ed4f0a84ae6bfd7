"""React's `useStream`, as an end user's chat page."""

from pathlib import Path

import langgraph.types
import pytest
from server.test_langgraph_clients import endless, one_node, their_endless
from serving import serving

import anabranch
from anabranch.server import create_app

REACT = Path(__file__).with_name("node") / "node_modules" / "react"


@pytest.mark.parametrize("engine", ["ours", "bridged"])
def test_send_answer_edit_and_stop(engine, node, require):
    require(REACT.is_dir(), "React is missing: run `npm install` in tests/server/node.")
    ask, wait = (anabranch, endless) if engine == "ours" else (langgraph.types, their_endless)

    async def reply(state):
        text = state["messages"][-1].content
        if text == "slow":
            await wait(state)
        return {"messages": [("ai", ask.interrupt("Sure?") if text == "ask" else text.upper())]}

    app = create_app({"chat": one_node(engine, reply)}, authenticate=lambda request: "customer")
    with serving(app) as url:
        seen = node("use_stream.mjs", url)
    assert (seen["sent"], seen["question"]) == (["a", "A"], "Sure?")
    assert seen["answered"] == seen["firstBranch"] == ["a", "A", "ask", "yes"]
    assert seen["edited"] == ["a", "A", "edit", "EDIT"]
    assert seen["afterStop"] == [*seen["edited"], "slow", "Wait", "b", "B"]
