import runpy
from contextlib import closing
from pathlib import Path

import pytest

from anabranch import Command
from anabranch.history import pair_calls
from anabranch.testing import ScriptedModel, ScriptedReply

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "support_desk.py"))


async def test_the_whole_conversation(capsys):
    state, prompts = await EXAMPLE["main"]()
    shown = capsys.readouterr().out
    for part in (
        "triage: Billing can help.\n",
        "Waits for a supervisor.\nsupervisor: Make it 25 EUR.\n",
        "    Refunded 25 EUR of order 1.\n",
        "    Asking the depot...\n    Parcel P2 is in Bergen.\n",
        "shipping: Your teapot [broke off]\nshipping: Your teapot is in Bergen.\n",
        "to the depot, [stopped]\n",
        "shipping: By van.\n",
        "shipping: This chat is at its limit.",
    ):
        assert part in shown
    assert "teapot" in shown and "piano" not in shown

    chat = state["messages"]
    assert state["agent"] == "shipping"
    assert [each.result.status for each in pair_calls(chat)] == ["success"] * 5
    assert len(chat) == 20
    assert [(message.role, message.finish_reason) for message in prompts[-1]] == [
        ("system", None),
        ("human", None),
        ("ai", "cut_short"),
        ("human", None),
    ]


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        (None, "A supervisor declined"),
        ({"order": 3, "amount": 5}, "The customer has no such order"),
    ],
)
async def test_a_refund_needs_approval_and_the_customer_s_own_order(answer, result):
    call = {"name": "refund", "args": {"order": 3, "amount": 5}}
    model = ScriptedModel(ScriptedReply(tool_calls=[call]), "Sorry.")
    desk, thread = EXAMPLE["build"]([]), {"configurable": {"thread_id": "t"}}
    with closing(EXAMPLE["open_shop"]()) as db:
        session = EXAMPLE["Session"]("u1", db, lambda chat, _: model.ainvoke(chat), None, 100)
        await desk.ainvoke({"messages": ["Refund it"], "agent": "billing"}, thread, context=session)
        state = await desk.ainvoke(Command(resume=answer), thread, context=session)
        assert state["messages"][-2].text.startswith(result)
        assert db.execute("SELECT sum(refunded) FROM orders").fetchone()[0] == 0
