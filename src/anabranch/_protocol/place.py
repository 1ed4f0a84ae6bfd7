"""Where in a run some code is running."""

from typing import NamedTuple

from anabranch._protocol.events import Namespace


class Place(NamedTuple):
    """Where in a run some code is running, as `current_place()` gives it.

    Its ids are those that the run's events use.
    """

    namespace: Namespace
    """The path of its graph. That of the outermost graph is `()`."""
    node: str
    """The name of its node."""
    task_id: str
    """The id of this run of that node."""
    tool_call_id: str | None = None
    """The tool call that it is part of, if any."""
    caller: Place | None = None
    """Where its graph was called, if that was in another graph."""
