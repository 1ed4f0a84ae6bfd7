import pydantic
import pytest
from support import chain

from anabranch import InvalidUpdateError
from anabranch.checkpoint import InMemorySaver


class Order(pydantic.BaseModel):
    count: int = 0


async def test_input_that_the_model_refuses_leaves_the_thread_unchanged():
    graph = chain(Order, read=lambda state: None).compile(InMemorySaver())
    config = {"configurable": {"thread_id": "t"}}
    await graph.ainvoke({"count": 1}, config)
    with pytest.raises(InvalidUpdateError, match="'count' does not fit the state"):
        await graph.ainvoke({"count": "many"}, config)
    assert (await graph.aget_state(config)).values == {"count": 1}
