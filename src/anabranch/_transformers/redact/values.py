"""Redacts the text in any value, by making copies. The value itself is never edited."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anabranch._protocol.errors import ErrorText
from anabranch._protocol.messages import Message
from anabranch._protocol.values import CODE, Walker, attributes, is_container, is_record, rebuild
from anabranch._transformers.redact import citations, shapes
from anabranch._transformers.redact.json_text import redact_escaped
from anabranch._transformers.redact.text import Rules

_ALWAYS_COPIED = frozenset({dict, frozendict, list, set, tuple, deque, defaultdict, OrderedDict})
"""With records, these are copied though nothing matches, so what a node adds later cannot show."""
_PROSE_BLOCKS = ("text", "reasoning", "thinking")
"""Each has its text in a field of the same name."""


@dataclass(slots=True)
class Findings:
    """What a walk has searched. The next snapshot of a state has most of it again."""

    texts: dict[str, str] = field(default_factory=dict)
    """Each text, redacted."""
    clean: dict[int, Message] = field(default_factory=dict)
    """By the `id()` of each message in which nothing matched, the copy that readers got."""


class Redaction(Walker):
    """One pass over the data of one event."""

    def __init__(self, rules: Rules, known: Findings) -> None:
        super().__init__()
        self._rules = rules
        self._known = known
        self.found = Findings()
        self._shares = False
        """Whether an object went into the copy as itself, so that no change in it would be seen."""
        self._in_block = self._met_cycle = self._cuts_cycles = False

    def redact(self, value: Any, shape: shapes.Shape | None = None) -> Any:
        """The value redacted. With a `shape` it is a dict of the protocol, whose keys stay."""
        result = self._shaped(value, shape) if shape else self.walk(value)
        if self._met_cycle and self.edits and not self._cuts_cycles:
            # The copy leads back to the original, and so to what was redacted.
            again = Redaction(self._rules, self.found)
            again._cuts_cycles = True
            return again.redact(value, shape)
        return result

    def cut(self, value: Any, *, cycle: bool) -> Any:
        if cycle and not self._cuts_cycles:
            self._met_cycle = self._shares = True
            return value
        return self.edit(self._rules.replacement)

    def scalar(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is float or (kind is int and value.bit_length() < 2000):  # str() has a limit
            return self._by_text(value, str(value))
        return value

    def walk(self, value: Any) -> Any:
        if type(value) is not Message:
            return super().walk(value)
        result: Any = self._known.clean.get(id(value))
        if not _is_unchanged(value, result):
            edits = self.edits
            result = super().walk(value)
            if self.edits > edits or self._shares:
                return result
        self.found.clean[id(value)] = result
        return result

    def visit(self, value: Any) -> Any:
        edits = self.edits
        result = self._copy(value)
        if self.edits > edits or type(value) in _ALWAYS_COPIED or is_record(value):
            return result
        self._shares = True
        return value

    def _text(self, text: str) -> str:
        result = self._known.texts.get(text)
        if result is None:
            result = redact_escaped(self._rules, self._rules.apply(text))
        self.found.texts[text] = result
        return text if result == text else self.edit(result)

    def _by_text(self, value: Any, text: str) -> Any:
        redacted = self._text(text)
        return value if redacted is text else redacted

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return rebuild(value, self._entries(value, {}))
        if is_container(value):
            return rebuild(value, [self.walk(item) for item in value])
        if isinstance(value, ErrorText):
            return ErrorText.of(value.exception, self._text(str(value)) or " ")
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if isinstance(value, bytes | bytearray | memoryview):
            text = self._text(str(bytes(value), "utf-8", "surrogateescape"))
            return text.encode("utf-8", "surrogateescape")
        if isinstance(value, BaseException):
            self.walk([value.args, vars(value), value.__cause__])
            return ErrorText.of(value, self._text(str(value) or type(value).__name__) or " ")
        return value if isinstance(value, (int, *CODE)) else self._object(value)

    def _entries(self, mapping: Mapping[Any, Any], kept: shapes.Shape) -> dict[Any, Any]:
        """A mapping whose keys are data too."""
        result = {}
        for key, part in mapping.items():
            if key in kept or (self._in_block and shapes.is_sealed(mapping, key, at_top=False)):
                result[key] = part
                continue
            name = self.walk(key)
            if name in result or (name != key and name in mapping):
                name = f"{name} ({len(result) + 1})"  # keys that redact alike stay apart
            result[name] = self.walk(part)
        return result

    def _shaped(self, value: Any, shape: shapes.Shape) -> Any:
        if isinstance(value, list | tuple):
            items = [self._fields(item, shape) for item in value]
            return rebuild(value, self._joined(value, items) if shape is shapes.BLOCK else items)
        return self._fields(value, shape)

    def _fields(self, value: Any, shape: shapes.Shape) -> Any:
        if not isinstance(value, Mapping):
            return self.walk(value)
        if shape is shapes.METADATA:
            return self._entries(value, shape)
        result, was_in_block = dict(value), self._in_block
        for key, part in value.items():
            self._in_block = (was_in_block or shape is shapes.BLOCK) and key not in shapes.ARGUMENTS
            if key not in shape:
                if not (self._in_block and shapes.is_sealed(value, key)):
                    result[key] = self.walk(part)
            elif (inner := shape[key]) is not None:
                result[key] = self._shaped(part, inner)
        self._in_block = was_in_block
        if shape is shapes.BLOCK and value.get("annotations"):
            text = _prose(value, "text")
            if text and result["text"] != text:
                return citations.moved(result, text, self._rules)
        return result

    def _joined(self, blocks: Sequence[Any], redacted: list[Any]) -> list[Any]:
        """A citation, or even each token, can start a new block, so a match can span blocks."""
        for name in _PROSE_BLOCKS if len(blocks) > 1 else ():
            texts = {at: text for at, block in enumerate(blocks) if (text := _prose(block, name))}
            whole = "".join(texts.values())
            if len(texts) > 1 and self._text(whole) is not whole:
                pieces = self._rules.apply_across([*texts.values()])
                for at, piece in zip(texts, pieces, strict=True):
                    text = redact_escaped(self._rules, piece)
                    is_bare = isinstance(blocks[at], str)
                    redacted[at] = (
                        text if is_bare else citations.with_text(redacted[at], name, text)
                    )
        return redacted

    def _object(self, value: Any) -> Any:
        edits, result = self.edits, value
        fields = self._fields(attributes(value), _shape_of(value))
        if self.edits > edits or is_record(value):
            try:
                result = rebuild(value, fields)
            except Exception:  # it cannot be copied, so none of it is shown
                return self.edit(self._rules.replacement)
        if is_record(value):
            return result
        # Some objects keep their text out of sight, or in parts: a path, a URL, an array.
        for hook, show in (("__str__", str), ("__repr__", repr)):
            if getattr(type(value), hook) is not getattr(object, hook):
                shown = self._by_text(result, show(result))
                if shown is not result:
                    return shown
        return result


def _is_unchanged(message: Message, copy: Any) -> bool:
    try:
        return copy is not None and message.id == copy.id and bool(message == copy)
    except Exception:  # a node has put in something that cannot be compared, such as an array
        return False


def _shape_of(value: Any) -> shapes.Shape:
    if isinstance(value, Message):
        return shapes.MESSAGE
    if any(kind.__module__ == "langchain_core.messages.base" for kind in type(value).__mro__):
        return shapes.LANGCHAIN_MESSAGE
    # An interrupt, ours or LangGraph's, is resumed by its id, and a removal names a message's.
    return shapes.WITH_ID if type(value).__name__ in ("Interrupt", "RemoveMessage") else {}


def _prose(block: Any, name: str) -> str:
    if isinstance(block, Mapping):
        text = block.get(name) if block.get("type", name) == name else None
    else:  # in LangChain's content, a bare string is a text block
        text = block if name == "text" else None
    return text if isinstance(text, str) else ""
