"""CopilotKit's runtime. It has a folder of its own, as it is large."""

from pathlib import Path

import pytest
from server.test_langgraph_clients import one_node
from serving import serving

from anabranch.server import create_app

FOLDER = Path(__file__).with_name("copilotkit")


@pytest.mark.parametrize("engine", ["ours", "bridged"])
def test_a_front_end_tool_and_context(engine, node, require, monkeypatch):
    missing = "CopilotKit is missing: run `npm install` in tests/server/copilotkit."
    require((FOLDER / "node_modules").is_dir(), missing)
    monkeypatch.setenv("COPILOTKIT_TELEMETRY_DISABLED", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "1")

    def reply(state, config):
        page, texts = config["configurable"]["ag_ui"], [m.text for m in state["messages"]]
        if texts[-1] == "where":
            calls = [{"id": "c", "name": page["tools"][0]["function"]["name"], "args": {}}]
            return {"messages": [{"role": "ai", "content": "Looking", "tool_calls": calls}]}
        return {"messages": [("ai", " / ".join([*texts, page["context"][0]["value"]]))]}

    with serving(create_app({"chat": one_node(engine, reply)})) as url:
        last = node(FOLDER / "runtime.mjs", f"{url}/ag-ui/chat")
    assert (last["role"], last["content"]) == ("assistant", "where / Looking / Oslo / cart")
