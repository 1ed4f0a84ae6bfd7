"""LangChain's chat models and messages. Needs the extra `langchain`."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing, closing
from inspect import iscoroutine
from typing import Any

from anyio import get_cancelled_exc_class
from langchain_core.messages import AIMessage

from anabranch import Message, Reply
from anabranch.integrations._relay import Decoder, drive, drive_sync
from anabranch.integrations.langchain._chunks import ChunkReader
from anabranch.integrations.langchain._history import to_langchain

__all__ = ["relay", "relay_sync", "to_langchain"]

_REASON_FIELDS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


async def relay(stream: AsyncIterator[AIMessage], *, hidden: bool = False) -> Message:
    """Stream a LangChain chat model's reply to the run's readers, and return it whole.

    ```python
    reply = await relay(model.astream(to_langchain(state["messages"])))
    ```

    The reply has LangChain's standard blocks. Its handle exists before the request is sent, so a
    failed request gives a `failed` handle. The usage of the chunks is added up, except that one
    which repeats the input count is taken as a running total.

    Args:
        stream: The model's `astream(...)`, with no output parser after it.
        hidden: Give readers none of its content. Its usage still counts.

    Raises:
        RuntimeError: It is on trio, and LangChain's `astream` needs asyncio. Use `relay_sync`.
        TypeError: `stream` is not an async generator of messages.
    """
    if not isinstance(stream, AsyncGenerator):
        raise _not_a_stream(stream)
    if get_cancelled_exc_class().__module__.startswith("trio"):
        await stream.aclose()
        raise RuntimeError(
            "LangChain's astream() runs only on asyncio. On trio, make the node a plain "
            "function that calls relay_sync(model.stream(...))."
        )
    return await drive(aclosing(stream), _ChunkDecoder, hidden)


def relay_sync(stream: Iterator[AIMessage], *, hidden: bool = False) -> Message:
    """`relay` for `model.stream(...)`, in a plain node. It works on asyncio and on trio."""
    if not isinstance(stream, Generator):
        raise _not_a_stream(stream)
    return drive_sync(closing(stream), _ChunkDecoder, hidden)


class _ChunkDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._reader = ChunkReader(reply, apart=True)

    def take(self, event: Any) -> None:
        if not isinstance(event, AIMessage):
            raise TypeError(
                f"The stream gave a {type(event).__name__}, not a message. "
                "Relay the chat model itself, with no output parser after it."
            )
        super().take(event)

    def feed(self, event: Any) -> None:
        self.finished |= self._reader.read(event)
        self.refused |= _refuses(event)
        self._read_ending(event.response_metadata)

    def _read_ending(self, metadata: dict[str, Any]) -> None:
        """LangChain passes on each provider's own field and word."""
        if metadata.get("status") == "incomplete":
            details = metadata.get("incomplete_details") or {}
            self.ended_by(details.get("reason") or "incomplete", "incomplete")
        elif metadata.get("status") == "completed":
            self.ended_by("completed", "tool_call" if self.reply.message.tool_calls else "stop")
        elif reason := next(filter(None, map(metadata.get, _REASON_FIELDS)), None):
            # A provider may give an enum or a number.
            word = str(getattr(reason, "name", reason))
            self.ended_by(word, metadata.get("normalized_finish_reason") or "other")


def _refuses(message: AIMessage) -> bool:
    blocks = () if isinstance(message.content, str) else message.content
    return bool(message.additional_kwargs.get("refusal")) or any(map(_is_refusal, blocks))


def _is_refusal(block: object) -> bool:
    match block:
        case {"type": "refusal"} | {"value": {"type": "refusal"}}:
            return True
    return False


def _not_a_stream(value: object) -> TypeError:
    if iscoroutine(value):
        value.close()
    return TypeError(
        f"Cannot relay a {type(value).__name__}. Give `model.astream(...)` to `await relay()`, "
        "or `model.stream(...)` to `relay_sync()`."
    )
