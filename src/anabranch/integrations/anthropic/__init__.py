"""The Messages API, from the `anthropic` SDK. Needs the extra `anthropic`."""

from anabranch import Message
from anabranch.integrations._relay import AsyncSource, SyncSource, drive, drive_sync
from anabranch.integrations.anthropic._decoder import MessagesDecoder
from anabranch.integrations.anthropic._request import messages_request

__all__ = ["messages_request", "relay", "relay_sync"]


async def relay(stream: AsyncSource, *, hidden: bool = False) -> Message:
    """Stream an async client's `create(..., stream=True)` or `stream(...)` as this node's reply."""
    return await drive(stream, MessagesDecoder, hidden)


def relay_sync(stream: SyncSource, *, hidden: bool = False) -> Message:
    """`relay` for a sync client, in a plain node."""
    return drive_sync(stream, MessagesDecoder, hidden)
