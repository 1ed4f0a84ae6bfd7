"""The `debug` mode: the events of `tasks` and `checkpoints`, with their step and time."""

from typing import Any
lazy from datetime import UTC, datetime

from anabranch._protocol.sink import Sink


def emit_debug(sink: Sink, kind: str, step: int, payload: dict[str, Any]) -> None:
    when = datetime.now(UTC).isoformat()
    sink.emit("debug", {"step": step, "timestamp": when, "type": kind, "payload": payload})
