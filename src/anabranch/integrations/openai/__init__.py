"""Chat Completions and Responses, from the `openai` SDK. Needs the extra `openai`."""

from anabranch import Message, Reply
from anabranch.integrations._events import DONE
from anabranch.integrations._relay import AsyncSource, Decoder, SyncSource, drive, drive_sync
from anabranch.integrations._requests import Json
from anabranch.integrations.openai._chat_decoder import ChatDecoder
from anabranch.integrations.openai._chat_request import chat_request
from anabranch.integrations.openai._responses_decoder import ResponseFailed, ResponsesDecoder
from anabranch.integrations.openai._responses_request import responses_request

__all__ = ["ResponseFailed", "chat_request", "relay", "relay_sync", "responses_request"]


async def relay(stream: AsyncSource, *, hidden: bool = False) -> Message:
    """Stream a model's reply to the run's readers, and return it whole. Call it in a node.

    ```python
    reply = await relay(client.responses.create(model=name, stream=True, **request))
    ```

    The connection is closed however it ends, and the SDK's errors are raised as they are.

    Args:
        stream: An async client's `create(..., stream=True)` or `stream(...)`, of Chat Completions
            or Responses. It carries one reply, so `n` must be 1. If you enter a `stream(...)`
            helper yourself and pass what it gives, its `get_final_*` methods work afterwards.
        hidden: Give readers none of its content. Its usage still counts.

    Raises:
        ConnectionError: The stream closed before the reply ended.
        ResponseFailed: A stream of Responses reported an error.
        TypeError: `stream` is not an async client's stream.
    """
    return await drive(stream, _EitherDecoder, hidden)


def relay_sync(stream: SyncSource, *, hidden: bool = False) -> Message:
    """`relay` for a sync client, in a plain node. It notices a stop at its next token."""
    return drive_sync(stream, _EitherDecoder, hidden)


class _EitherDecoder(Decoder):
    """The two APIs share a stream class, so only the events tell them apart."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._chosen: Decoder | None = None
        self._is_chat = False

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "chunk":  # as the `.stream()` helper wraps it
            event = event["chunk"]
        if self._chosen is None:
            self._is_chat = "choices" in event
            if not (self._is_chat or kind == "error" or str(kind).startswith("response.")):
                return  # such as a gateway's keep-alive
            self.reply.metadata(api="chat" if self._is_chat else "responses")
            self._chosen = (ChatDecoder if self._is_chat else ResponsesDecoder)(self.reply)
        if not self._is_chat or kind in (None, "chunk") or "choices" in event or event is DONE:
            self._chosen.feed(event)

    def check_finished(self) -> None:
        if self._chosen is None:
            super().check_finished()
        else:
            self._chosen.check_finished()
