"""A run that a client asks for, as plain data that can be stored and given to another worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from anabranch import Command
from anabranch.server._runner.threads import state_key

NO_ANSWER = Command[str]().resume


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """Every field is JSON or messages, except that `input` can be a `Command` of those."""

    graph: str
    owner: str | None
    thread_id: str | None
    input: Mapping[str, Any] | Command[Any] | None
    format: str
    """The wire format of the client that starts it."""
    options: Mapping[str, Any] = frozendict()
    """What that format's encoder is made from."""
    run_id: str = field(default_factory=lambda: str(uuid4()))
    """Never the client's, which could be another caller's too."""
    config: Mapping[str, Any] = frozendict()
    """Within the limits, and without the keys that are the server's."""
    context: Mapping[str, Any] = frozendict()
    """The client's part of it."""
    user: Mapping[str, Any] | None = None
    """The owner's fields, as a LangGraph `Auth` gave them."""
    thread_metadata: Mapping[str, Any] = frozendict()
    """For its thread, if the run makes that."""
    checkpoint_id: str | None = None
    breakpoints: Sequence[Any] = ()
    """If it has its own: the nodes to pause before, and those to pause after."""
    modes: Sequence[str] = ()
    """The stream modes that its client wants, as some are produced only on request."""
    by_operator: bool = False
    """Otherwise the run is held to what an end user may do: see `_trust`."""
    logged: bool = False
    outlives_client: bool = False
    leased: bool = False
    """It outlives a connection, but is cancelled once its client stops renewing: see `leases`."""
    if_busy: str = "reject"
    """Or `interrupt`, or `enqueue`. A `rollback` has been done by now, and waits likewise."""

    @property
    def key(self) -> str | None:
        """The id under which the graph stores the thread."""
        return None if self.thread_id is None else state_key(self.owner, self.thread_id)

    def to_dict(self) -> dict[str, Any]:
        if not isinstance(given := self.input, Command):
            return dict(vars(self))
        answer = {} if given.resume is NO_ANSWER else {"resume": given.resume}
        command = {"update": given.update, "goto": given.goto, **answer}
        return {**vars(self), "input": None, "command": command}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> RunSpec:
        fields = dict(stored)
        if command := fields.pop("command", None):
            fields["input"] = Command(**command)
        return cls(**fields)
