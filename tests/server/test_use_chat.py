"""The AI SDK's `useChat` for React, as an end user's chat page."""

from pathlib import Path

import langgraph.types
import pytest
from server.test_langgraph_clients import endless, one_node, their_endless
from serving import serving

import anabranch
from anabranch.server import create_app

HOOK = Path(__file__).with_name("node") / "node_modules" / "@ai-sdk" / "react"


@pytest.mark.parametrize("engine", ["ours", "bridged"])
def test_a_tool_of_the_pages_a_question_and_a_stop(engine, node, require):
    require(HOOK.is_dir(), "`useChat` is missing: run `npm install` in tests/server/node.")
    ask, wait = (anabranch, endless) if engine == "ours" else (langgraph.types, their_endless)

    async def reply(state):
        text = state["messages"][-1].text
        if text == "where":
            calls = [{"id": "c", "name": "locate", "args": {}}]
            return {"messages": [{"role": "ai", "content": "", "tool_calls": calls}]}
        if text == "slow":
            await wait(state)
        return {"messages": [("ai", ask.interrupt("Sure?") if text == "ask" else text.upper())]}

    with serving(create_app({"chat": one_node(engine, reply)})) as url:
        seen = node("use_chat.mjs", f"{url}/ai-sdk/chat")
    assert (seen["located"], seen["question"]) == (["where", "OSLO"], "Sure?")
    assert seen["answered"] == ["where", "OSLO", "ask", "yes"]
    assert seen["afterStop"] == [*seen["answered"], "slow", "Wait", "b", "B"]
