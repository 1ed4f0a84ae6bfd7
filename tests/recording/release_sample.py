"""The two runs in fixtures/v1_release.jsonl, which 0.1.0 wrote by running this file.

git archive 7c95158 src | tar -x -C old
PYTHONPATH=old/src python tests/recording/release_sample.py
"""

from pathlib import Path

import anabranch as ab
from anabranch.checkpoint import InMemorySaver
from anabranch.recording import record
from anabranch.testing import ScriptedModel, ScriptedReply

FIXTURE = Path(__file__).parent / "fixtures" / "v1_release.jsonl"
THREAD = {"configurable": {"thread_id": "1"}}
CALL = {"id": "call_1", "name": "refund", "args": {"order": 7}}


def refund(order: int):
    """Refund an order."""
    ab.get_tool_writer()("Asking")
    return f"Order {order}: {ab.interrupt('Refund it?')}"


def desk():
    usage = {"input_tokens": 3, "output_tokens": 5}
    asks = ScriptedModel(ScriptedReply("One moment.", reasoning="Hm.", tool_calls=[CALL]))
    answers = ScriptedModel(ScriptedReply("Refunded, café.", usage=usage))
    writer = ab.StateGraph(ab.MessagesState).add_node("answers", answers)
    builder = ab.StateGraph(ab.MessagesState).add_node("asks", asks).add_node(ab.ToolNode([refund]))
    builder.add_node("writer", writer.add_edge(ab.START, "answers").compile())
    builder.add_edge(ab.START, "asks").add_edge("asks", "tools").add_edge("tools", "writer")
    return builder.compile(InMemorySaver(), name="desk")


if __name__ == "__main__":
    graph = desk()
    with FIXTURE.open("wb") as file:
        for given in ({"messages": ["Refund order 7"]}, ab.Command(resume="yes")):
            with graph.stream_events(given, THREAD) as run:
                record(run, file)
