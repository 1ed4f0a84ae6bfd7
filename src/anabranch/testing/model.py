"""A model that streams the replies it was given."""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from anyio.lowlevel import checkpoint

from anabranch import Message, Reply, add_messages, stream_message


@dataclass(frozen=True)
class ScriptedReply:
    """One reply of a `ScriptedModel`."""

    text: str | Sequence[str] = ""
    """A string, which streams word by word, or a list of the exact pieces."""
    _: KW_ONLY
    reasoning: str | Sequence[str] = ""
    """The model's thinking, in the same form. It streams before the text."""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Dicts with a `name`, and perhaps an `id` and `args`: a dict, or JSON text, valid or not."""
    blocks: Sequence[Mapping[str, Any]] = ()
    """Whole blocks of any kind, such as images, which come after the text."""
    name: str | None = None
    """The message's `name`."""
    metadata: Mapping[str, Any] | None = None
    """The message's `metadata`."""
    usage: Mapping[str, Any] | None = None
    """Its token counts, such as `{"input_tokens": 3, "output_tokens": 5}`."""
    error: BaseException | None = None
    """An exception to raise once the rest has streamed, so that the reply fails."""


class ScriptedModel:
    """A stand-in for a model, which streams the next of its replies at each call.

    Add it as a node of a graph whose state has `messages`, or await `ainvoke` in a node of your
    own. Calls take replies in the order in which they arrive, so give each parallel agent its own
    model.

    Args:
        *replies: Each is a reply's text, or a `ScriptedReply`.
    """

    def __init__(self, *replies: str | ScriptedReply) -> None:
        for reply in replies:
            if not isinstance(reply, str | ScriptedReply):
                raise TypeError(f"Each reply is a str or a ScriptedReply, not {reply!r:.80}.")
        self._script = deque(ScriptedReply(r) if isinstance(r, str) else r for r in replies)
        self.requests: list[list[Message]] = []
        """The messages of each call so far."""

    async def __call__(self, state: Any) -> dict[str, list[Message]]:
        messages = state["messages"] if isinstance(state, Mapping) else state.messages
        return {"messages": [await self.ainvoke(messages)]}

    async def ainvoke(self, messages: Any) -> Message:
        """Stream the next reply from inside a node, and return it whole.

        Args:
            messages: The chat, in any form that `add_messages` takes. It is added to `requests`.

        Raises:
            AssertionError: The script has no reply left.
        """
        self.requests.append(add_messages([], messages))
        if not self._script:
            raise AssertionError(f"The script has no reply for call {len(self.requests)}.")
        scripted = self._script.popleft()
        async with stream_message() as reply:
            await _write(scripted, reply)
        return reply.message


async def _write(scripted: ScriptedReply, reply: Reply) -> None:
    for write, text in ((reply.reasoning, scripted.reasoning), (reply.text, scripted.text)):
        for piece in _pieces(text):
            await write(piece)
            await checkpoint()  # readers get a turn between pieces, as with a real model
    for block in scripted.blocks:
        await reply.block(block)
    if scripted.name is not None:
        await reply.name(scripted.name)
    await reply.metadata(**scripted.metadata or {})
    for index, call in enumerate(scripted.tool_calls):
        args = call.get("args", {})
        await reply.tool_call(id=call.get("id"), name=call["name"], index=index)
        for piece in _pieces(args if isinstance(args, str) else json.dumps(args)):
            await reply.tool_call(piece, index=index)
            await checkpoint()
    if scripted.usage is not None:
        await reply.usage(**scripted.usage)
    if scripted.error is not None:
        raise scripted.error
    reason = "tool_call" if reply.message.tool_calls or scripted.tool_calls else "stop"
    await reply.finish_reason(reason, reason)


def _pieces(text: str | Sequence[str]) -> Iterable[str]:
    return re.findall(r"\S+\s*|\s+", text) if isinstance(text, str) else text
