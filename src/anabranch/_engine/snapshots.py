"""What users see of a stored thread."""

from typing import Any, NamedTuple

from anabranch._protocol.commands import RunConfig
from anabranch._protocol.interrupts import Interrupt


class TaskSnapshot(NamedTuple):
    """One task that is due at a checkpoint. A task is one run of one node."""

    id: str
    """The task's id."""
    name: str
    """The name of its node."""
    result: dict[str, Any] | None = None
    """Its writes, if it has finished while its step has not."""
    error: str | None = None
    """The text of its exception, if it failed."""
    interrupts: tuple[Interrupt, ...] = ()
    """Its questions that wait for an answer."""
    error_type: str | None = None
    """The class name of its exception, if it failed."""
    state: StateSnapshot | None = None
    """With `subgraphs=True`, the state of the subgraph that it has under way."""


class StateSnapshot(NamedTuple):
    """A thread at one checkpoint, as `graph.get_state()` gives it."""

    values: dict[str, Any]
    """The state. In an unfinished step, it includes finished work and the text streamed so far."""
    next: tuple[str, ...]
    """The nodes still to run. Empty once the thread has finished."""
    config: RunConfig
    """Names this checkpoint. Run or update with it to fork the thread from here."""
    metadata: dict[str, Any] | None = None
    """The `step` number, and the `source`: `input`, `loop` (a step), `update` or `fork`."""
    created_at: str | None = None
    """When the checkpoint was stored, in ISO 8601."""
    parent_config: RunConfig | None = None
    """Names the checkpoint before this one. None for the first."""
    tasks: tuple[TaskSnapshot, ...] = ()
    """The tasks of the next step, with those that have finished already."""
    interrupts: tuple[Interrupt, ...] = ()
    """The questions of all its tasks that wait for an answer."""
