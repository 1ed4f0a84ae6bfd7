"""The Messages API, from the `anthropic` SDK. Needs the extra `anthropic`."""

from anabranch import Message
from anabranch.integrations._relay import AsyncSource, SyncSource, drive, drive_sync
from anabranch.integrations.anthropic._decoder import MessagesDecoder
from anabranch.integrations.anthropic._request import messages_request

__all__ = ["messages_request", "relay", "relay_sync"]


async def relay(stream: AsyncSource, *, hidden: bool = False) -> Message:
    """Stream a model's reply to the run's readers, and return it whole. Call it in a node.

    ```python
    reply = await relay(client.messages.stream(model=name, max_tokens=1024, **request))
    ```

    The connection is closed however it ends, and the SDK's errors are raised as they are.

    Args:
        stream: An async client's `create(..., stream=True)` or `stream(...)`, of Messages. If you
            enter a `stream(...)` helper yourself and pass what it gives, its `get_final_*` methods
            work afterwards. The helper then parses the stream too, and raises on bad argument JSON.
        hidden: Give readers none of its content. Its usage still counts.

    Raises:
        ConnectionError: The stream closed before the reply ended.
        TypeError: `stream` is not an async client's stream.
    """
    return await drive(stream, MessagesDecoder, hidden)


def relay_sync(stream: SyncSource, *, hidden: bool = False) -> Message:
    """`relay` for a sync client, in a plain node. It notices a stop at its next token."""
    return drive_sync(stream, MessagesDecoder, hidden)
