"""The steps of a chat stream, which each chat format writes in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.recording import to_json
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
    calls: Sequence[Call] = ()
    """Those that it asks to have approved."""


@dataclass(slots=True)
class ChatMessage:
    """A model's reply, as the client knows it."""

    id: str
    scope: Scope
    subagent: str | None
    blocks: dict[Any, Block] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    has_text: bool = False
    pieces: list[str] = field(default_factory=list)
    """Of its text, as they were sent."""
    contents: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """By index, the fields so far of each open block that does not stream in pieces."""
    newest: Any = None
    """The index of the block that began last."""
    told: dict[Any, Any] = field(default_factory=dict)
    """By index, what the client has had of such a block, or of a text block's citations."""


@dataclass(slots=True)
class Block:
    id: str
    kind: str
    """`text`, `reasoning` or `call`."""
    reply: ChatMessage
    call: Call | None = None
    empty: bool = True
    delta_head: str = ""
    """What precedes the piece in each of its delta frames, encoded once."""

    def delta(self, piece: str) -> str:
        self.empty = False
        if self.kind == "text":
            self.reply.pieces.append(piece)
        return f"{self.delta_head}{to_json(piece)}}}"


def given(**fields: Any) -> dict[str, Any]:
    """Both formats refuse `null` for an optional field."""
    return {key: value for key, value in fields.items() if value is not None}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def token_counts(ending: Ending) -> dict[str, Any] | None:
    usage: Any = ending.usage
    if not usage or not usage["total_tokens"]:
        return None
    return {f"{kind}Tokens": usage[f"{kind}_tokens"] for kind in ("input", "output", "total")}


class ChatSteps(ABC):
    def reply_started(self, *, alone: bool) -> Iterable[str]:
        """`alone`: no other reply is open, and no call waits for its result."""
        return ()

    def reply_ended(self, reply: ChatMessage) -> Iterable[str]:
        return ()

    @abstractmethod
    def block_started(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def empty_delta(self, block: Block) -> str:
        """The frame for a piece of the block, whose last field is that piece, here `""`."""

    @abstractmethod
    def block_ended(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def cited(self, source_id: str, citation: dict[str, Any], block: Block) -> Iterable[str]: ...

    @abstractmethod
    def file_appeared(
        self, part_id: str, file: dict[str, Any], reply: ChatMessage
    ) -> Iterable[str]: ...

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
