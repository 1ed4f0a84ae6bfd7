"""A chat's file grows with its messages, not with their square."""

from typing import Annotated, TypedDict

import anyio
import pytest
from checkpoint.saver_support import on
from support import chain

from anabranch import add_messages
from anabranch.checkpoint import SqliteSaver

TEXT = "word " * 40


class Chat(TypedDict):
    messages: Annotated[list, add_messages]


async def reply(state):
    return {"messages": [{"role": "assistant", "content": TEXT}]}


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("nested", "total"), [(False, 1000), (True, 300)], ids=["flat", "a subgraph per turn"]
)
def test_a_long_chat_grows_linearly(tmp_path, nested, total):
    path = tmp_path / "chat.db"
    node = chain(Chat, reply=reply).compile() if nested else reply

    async def size_after(turns):
        async with SqliteSaver(path) as saver:
            graph = chain(Chat, turn=node).compile(checkpointer=saver)
            for _ in range(turns):
                state = await graph.ainvoke(
                    {"messages": [{"role": "user", "content": TEXT}]}, on("t")
                )
        return path.stat().st_size, len(state["messages"])

    early, _ = anyio.run(size_after, total // 10)
    late, messages = anyio.run(size_after, total - total // 10)
    assert messages == 2 * total
    assert late < 13 * early
    assert late < 6 * messages * len(TEXT)
