"""For a saver or an event log whose own threads must wake tasks, on asyncio or trio."""

from anabranch._protocol.waking import Signal, send

__all__ = ["Signal", "send"]
