"""Pausing: the question that a node asks, and how it unwinds meanwhile."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol

INTERRUPT: Final = "__interrupt__"


@dataclass(frozen=True, slots=True)
class Interrupt:
    """A question that was asked with `interrupt()`, and that waits for an answer."""

    value: Any
    """What was given to `interrupt()`."""
    id: str
    """Names the question when several wait: `Command(resume={question.id: answer})`."""


class Paused(BaseException):
    """Unwinds a node that waits for answers. Like a cancellation, it is no `Exception`."""

    def __init__(self, interrupts: tuple[Interrupt, ...], state: Any = None) -> None:
        super().__init__("The run is paused.")
        self.interrupts = interrupts
        self.state = state
        """That of the subgraph that paused, if one did."""


def interrupts_in(error: BaseException) -> tuple[Interrupt, ...] | None:
    """The questions, if `error` is only a pause, or pauses from a node's own task group."""
    if isinstance(error, Paused):
        return error.interrupts
    if not isinstance(error, BaseExceptionGroup):
        return None
    parts = [interrupts_in(part) for part in error.exceptions]
    return None if None in parts else tuple(item for part in parts for item in part or ())


def failures_first(error: BaseException) -> BaseException:
    """A failure outranks the pauses in its group, which would hide it from `except Exception`."""
    if isinstance(error, BaseExceptionGroup) and error.subgroup(Paused) is not None:
        return error.split(Paused)[1] or error
    return error


def as_output(state: Any, keys: Collection[str] | None, interrupts: Collection[Any]) -> Any:
    """What a run gives its caller: the output keys, and the questions if it has paused."""
    if not isinstance(state, dict):
        return state
    output = {key: value for key, value in state.items() if keys is None or key in keys}
    if interrupts:
        output[INTERRUPT] = list(interrupts)
    return output


class Ledger(Protocol):
    """The stored progress of a task, or of one tool call in it."""

    acted: bool
    running: int
    owner: int | None

    def ask(self, value: Any) -> Any:
        """The stored answer to the next question. Raises `Paused` if there is none."""

    def next_call(self, call: Mapping[str, Any]) -> Ledger:
        """The ledger of a tool call that the task is about to make."""

    def stored_call(self, call: Mapping[str, Any]) -> Ledger: ...

    def recall(self) -> dict[str, Any]: ...

    async def note(self, **entries: Any) -> None: ...

    async def note_start(self) -> None: ...

    async def note_pause(self, interrupts: Sequence[Interrupt]) -> None: ...

    async def note_attempt(self, turn: int, outcome: Mapping[str, Any]) -> None: ...

    def skip_attempt(self, turn: int) -> Mapping[str, Any] | None: ...

    async def restart(self) -> None: ...
