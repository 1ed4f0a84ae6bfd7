import re
import runpy
from pathlib import Path

from model_server import chat_call, chat_chunk, chat_reply, model_server

EXAMPLE = Path(__file__).parents[2] / "examples" / "tool_agent.py"


async def test_it_runs_a_tool_loop_against_a_server(monkeypatch, capsys):
    calling = [
        chat_call('{"zones": ', id="a", name="local_time"),
        chat_call('["UTC"]}'),
        chat_call("{}", id="b", name="local_time", index=1),
        chat_chunk(finish_reason="tool_calls"),
    ]
    requests = []
    with model_server(calling, chat_reply("It is ", "\x1blate."), requests=requests) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "unused")
        await runpy.run_path(str(EXAMPLE))["main"]("m", "What time is it?")
    shown = capsys.readouterr().out
    assert re.search(r"\[local_time \{'zones': \['UTC'\]\}\]\nUTC: \w+ [\d:]+\n\[completed", shown)
    assert shown.endswith("It is late.\n7 tokens\n")
    assert requests[0]["tools"][0]["function"]["name"] == "local_time"
    good, bad = requests[1]["messages"][-2:]
    assert (good["tool_call_id"], good["content"][:4]) == ("a", "UTC:")
    assert "zones: Missing required" in bad["content"]
