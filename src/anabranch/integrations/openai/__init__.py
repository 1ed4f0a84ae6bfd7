"""Chat Completions and Responses, from the `openai` SDK. Needs the extra `openai`."""

from typing import Any

from anabranch import Message, Reply
from anabranch.integrations._relay import AsyncSource, Decoder, SyncSource, drive, drive_sync
from anabranch.integrations.openai._chat import ChatDecoder, chat_request
from anabranch.integrations.openai._responses import (
    ResponseFailed,
    ResponsesDecoder,
    responses_request,
)

__all__ = ["ResponseFailed", "chat_request", "relay", "relay_sync", "responses_request"]


async def relay(stream: AsyncSource, *, hidden: bool = False) -> Message:
    """Stream an async client's `create(..., stream=True)` or `stream(...)` as this node's reply."""
    return await drive(stream, _EitherDecoder, hidden)


def relay_sync(stream: SyncSource, *, hidden: bool = False) -> Message:
    """`relay` for a sync client, in a plain node."""
    return drive_sync(stream, _EitherDecoder, hidden)


class _EitherDecoder(Decoder):
    """The two APIs share a stream class, so only the events tell them apart."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._chat, self._responses = ChatDecoder(reply), ResponsesDecoder(reply)

    def feed(self, event: Any) -> None:
        if "type" not in event:
            self._chat.feed(event)
        elif event["type"] == "chunk":  # as the `.stream()` helper wraps it
            self._chat.feed(event["chunk"])
        else:
            self._responses.feed(event)

    def check_finished(self) -> None:
        if not self._chat.finished:
            self._responses.check_finished()
