"""The steps of a chat stream, which each chat format writes in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.server._formats.chat_calls import Call
from anabranch.server._formats.encoder import Ending

type Scope = tuple[str, ...]

BREAKPOINT = "breakpoint"
"""Stands for the id of a pause that asks no question."""


class Subagent(NamedTuple):
    id: str
    name: str
    parent: str | None
    call: Call | None


class Question(NamedTuple):
    id: str
    value: Any
    call: Call | None


@dataclass(slots=True)
class Reply:
    id: str
    scope: Scope
    subagent: str | None
    blocks: dict[Any, Block] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)


@dataclass(slots=True)
class Block:
    id: str
    kind: str
    """`text`, `reasoning` or `call`."""
    reply: Reply
    call: Call | None = None
    empty: bool = True


def given(**fields: Any) -> dict[str, Any]:
    """Both formats refuse `null` for an optional field."""
    return {key: value for key, value in fields.items() if value is not None}


def token_counts(ending: Ending) -> dict[str, Any] | None:
    usage: Any = ending.usage
    if not usage or not usage["total_tokens"]:
        return None
    return {f"{kind}Tokens": usage[f"{kind}_tokens"] for kind in ("input", "output", "total")}


class ChatSteps(ABC):
    def reply_started(self, *, alone: bool) -> Iterable[str]:
        """`alone`: no other reply is open, and no call waits for its result."""
        return ()

    def reply_ended(self, reply: Reply) -> Iterable[str]:
        return ()

    @abstractmethod
    def block_started(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def delta(self, block: Block, piece: str) -> str: ...

    @abstractmethod
    def block_ended(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def call_appeared(self, call: Call) -> Iterable[str]:
        """A call that no reply of this stream has made."""

    @abstractmethod
    def call_answered(self, call: Call, output: Any, *, failed: bool) -> Iterable[str]: ...

    @abstractmethod
    def subagent_started(self, subagent: Subagent) -> Iterable[str]: ...

    @abstractmethod
    def subagent_ended(self, subagent: Subagent, status: str) -> Iterable[str]: ...

    @abstractmethod
    def state_changed(self, state: dict[str, Any]) -> Iterable[str]: ...

    @abstractmethod
    def custom(self, name: str, value: Any, subagent: str | None) -> Iterable[str]: ...

    @abstractmethod
    def run_ended(self, ending: Ending, questions: Sequence[Question]) -> Iterable[str]: ...
