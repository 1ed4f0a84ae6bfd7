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
    """One reply. A string streams word by word, and a list of strings piece by piece."""

    text: str | Sequence[str] = ""
    _: KW_ONLY
    reasoning: str | Sequence[str] = ""
    tool_calls: Sequence[Mapping[str, Any]] = ()
    """Each has a `name`, and may have an `id` and `args`: a dict, or JSON text."""
    blocks: Sequence[Mapping[str, Any]] = ()
    """Whole blocks of any kind, such as images, which come after the text."""
    name: str | None = None
    metadata: Mapping[str, Any] | None = None
    usage: Mapping[str, Any] | None = None
    error: BaseException | None = None
    """Raised once the rest has streamed, in place of the reply's finish."""


class ScriptedModel:
    """Gives one reply per call, in order. It is a node over a state with `messages`."""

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
        """Stream the next reply from inside a node, and return it whole."""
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
