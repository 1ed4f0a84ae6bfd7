"""What users see of a stored thread."""

from typing import Any, NamedTuple

from anabranch._protocol.commands import RunConfig
from anabranch._protocol.interrupts import Interrupt


class TaskSnapshot(NamedTuple):
    id: str
    name: str
    result: dict[str, Any] | None = None
    """Its writes, if it has finished while its step has not."""
    error: str | None = None
    interrupts: tuple[Interrupt, ...] = ()
    error_type: str | None = None
    """The name of the class of `error`."""
    state: StateSnapshot | None = None
    """With `subgraphs=True`, that of the graph which it has under way."""


class StateSnapshot(NamedTuple):
    values: dict[str, Any]
    next: tuple[str, ...]
    """The nodes still to run. Empty once the thread has finished."""
    config: RunConfig
    """Names this checkpoint. Run or update with it to fork the thread from here."""
    metadata: dict[str, Any] | None = None
    created_at: str | None = None
    parent_config: RunConfig | None = None
    tasks: tuple[TaskSnapshot, ...] = ()
    interrupts: tuple[Interrupt, ...] = ()
