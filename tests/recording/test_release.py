"""A recording that 0.1.0 wrote replays whole."""

from recording.release_sample import CALL, FIXTURE
from support import collect

from anabranch import project
from anabranch.recording import read_runs


async def test_a_pause_and_its_resume():
    runs = read_runs(FIXTURE)
    async with project(next(runs)) as run:
        [reply], [call] = await collect(run.messages), await collect(run.tool_calls)
        assert (await reply.reasoning, await reply.text) == ("Hm.", "One moment.")
        assert await reply.tool_calls == [{**CALL, "type": "tool_call"}]
        assert (call.tool_name, call.status) == ("refund", "interrupted")
        assert [question.value for question in await run.interrupts] == ["Refund it?"]
        assert (await run.output)["messages"][-1] == await reply.output
    async with project(next(runs)) as run:
        [call], [writer] = await collect(run.tool_calls), await collect(run.subgraphs)
        assert await collect(call.output_deltas) == ["Asking"]
        assert [token.text for token in await collect(writer.tokens)] == ["Refunded, ", "café."]
        assert (await run.usage)["total_tokens"] == 8
        texts = [message.text for message in (await run.output)["messages"]]
        assert texts == ["Refund order 7", "One moment.", "Order 7: yes", "Refunded, café."]
    assert next(runs, None) is None
