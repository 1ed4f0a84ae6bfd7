"""Redacts the text in any value, by making copies. The value itself is never edited."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import is_dataclass, replace
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

from anabranch._protocol.errors import ErrorText
from anabranch._protocol.messages import Message
from anabranch._transformers.redact.json_text import redact_escaped
from anabranch._transformers.redact.shapes import BLOCK, Shape
from anabranch._transformers.redact.text import Rules

MAX_DEPTH = 100
_CONTAINERS = frozenset({dict, frozendict, list, set, tuple, deque, defaultdict, OrderedDict})
_PROSE_BLOCKS = ("text", "reasoning", "thinking")
"""Each has its text in a field of the same name."""
_BLOCK_LISTS = ("reasoning_blocks", "tool_calls", "invalid_tool_calls")
_LANGCHAIN_STRUCTURE = frozenset({"type", "id", "role", "tool_call_id", "status", "usage_metadata"})
_LANGCHAIN_BLOCKS = frozenset({"content", "tool_calls", "invalid_tool_calls", "tool_call_chunks"})


class Walk:
    """One pass over the data of one event."""

    def __init__(self, rules: Rules, known: dict[str, str]) -> None:
        self._rules = rules
        self._known = known
        self.texts: dict[str, str] = {}
        """Each text met, redacted. A later walk that knows them need not search them again."""
        self._hits = 0
        self._done: dict[int, tuple[Any, Any, bool]] = {}
        self._path: set[int] = set()
        self._cyclic = self._cut_cycles = False

    def redact(self, value: Any) -> Any:
        result = self._value(value)
        if self._cyclic and self._hits and not self._cut_cycles:
            # The copy leads back to the original, and so to what was redacted.
            self._cut_cycles, self._done = True, {}
            return self._value(value)
        return result

    def record(self, value: Any, shape: Shape) -> Any:
        """A dict of the protocol, or several. Its keys stay, and so does what `shape` keeps."""
        if type(value) is list or type(value) is tuple:
            return type(value)(self._record(item, shape) for item in value)
        return self._record(value, shape)

    def _record(self, value: Any, shape: Shape) -> Any:
        if not isinstance(value, Mapping):
            return self.redact(value)
        result = dict(value)
        for key, part in value.items():
            if key not in shape:
                result[key] = self.redact(part)
            elif (inner := shape[key]) is not None:
                result[key] = self.record(part, inner)
        return result

    def _blocks(self, blocks: list[Any]) -> list[Any]:
        """Some models leave each token in a block of its own, so a match can span blocks."""
        result = [self._record(block, BLOCK) for block in blocks]
        for field in _PROSE_BLOCKS if len(blocks) > 1 else ():
            texts = {at: text for at, block in enumerate(blocks) if (text := _prose(block, field))}
            whole = "".join(texts.values())
            if len(texts) > 1 and self._text(whole) is not whole:
                for at, text in zip(
                    texts, self._rules.apply_across([*texts.values()]), strict=True
                ):
                    text = redact_escaped(self._rules, text)
                    result[at] = (
                        text if isinstance(blocks[at], str) else {**result[at], field: text}
                    )
        return result

    def _text(self, text: str) -> str:
        result = self._known.get(text)
        if result is None:
            result = redact_escaped(self._rules, self._rules.apply(text))
        self.texts[text] = result
        if result == text:
            return text
        self._hits += 1
        return result

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if value is None or kind is bool:
            return value
        if kind is Message and type(value.content) is str and _is_plain(value):
            content = self._text(value.content)
            return value if content is value.content else replace(value, content=content)
        if kind is float or (kind is int and value.bit_length() < 2000):  # str() has a limit
            return self._by_text(value, str(value))
        key = id(value)
        if key in self._done:
            _, result, changed = self._done[key]
            self._hits += changed
            return result
        if key in self._path and not self._cut_cycles:
            self._cyclic = True
            return value
        if key in self._path or len(self._path) >= MAX_DEPTH:
            return self._withheld()
        hits = self._hits
        self._path.add(key)
        result = self._compound(value)
        self._path.remove(key)
        changed = self._hits > hits
        # Containers and records are always copied, so that what a node adds later cannot show.
        if not changed and not (kind in _CONTAINERS or kind is Message or _is_record(value)):
            result = value
        self._done[key] = value, result, changed  # holding the value keeps its id its own
        return result

    def _withheld(self) -> str:
        self._hits += 1
        return self._rules.replacement

    def _by_text(self, value: Any, text: str) -> Any:
        redacted = self._text(text)
        return value if redacted is text else redacted

    def _compound(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return self._mapping(value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make([self._value(item) for item in value])
        for kind in (list, tuple, set, frozenset, deque):
            if isinstance(value, kind):
                return kind([self._value(item) for item in value])
        if isinstance(value, Message):
            return self._message(value)
        if isinstance(value, ErrorText):
            return ErrorText.of(value.exception, self._text(str(value)) or " ")
        if isinstance(value, str):
            return self._text(str.__str__(value))
        if isinstance(value, bytes | bytearray | memoryview):
            text = self._text(str(bytes(value), "utf-8", "surrogateescape"))
            return text.encode("utf-8", "surrogateescape")
        if isinstance(value, BaseException):
            self._value([value.args, vars(value), value.__cause__])
            return ErrorText.of(value, self._text(str(value) or type(value).__name__) or " ")
        if isinstance(value, int | type | ModuleType | FunctionType):
            return value
        return self._object(value)

    def _mapping(self, mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
        result: dict[Any, Any] = OrderedDict() if isinstance(mapping, OrderedDict) else {}
        if isinstance(mapping, defaultdict):
            result = defaultdict(mapping.default_factory)
        for key, value in mapping.items():
            name = self._value(key)
            if name in result or (name != key and name in mapping):
                name = f"{name} ({len(result) + 1})"  # keys that redact alike stay apart
            result[name] = self._value(value)
        return frozendict(result) if isinstance(mapping, frozendict) else result

    def _message(self, message: Message) -> Message:
        content = message.content
        changes: dict[str, Any] = {
            name: self._blocks(getattr(message, name)) for name in _BLOCK_LISTS
        }
        changes["name"] = self._value(message.name)
        changes["content"] = (
            self._value(content) if isinstance(content, str) else self._blocks(content)
        )
        return replace(message, **changes)

    def _fields(self, value: Any) -> dict[str, Any]:
        """An object's attributes, redacted, without those that are its structure."""
        if not _is_langchain_message(value):
            # An interrupt, ours or LangGraph's, is resumed by its id.
            keep = "id" if type(value).__name__ == "Interrupt" else None
            return {name: self._value(part) for name, part in _attributes(value) if name != keep}
        fields: dict[str, Any] = {}
        for name, part in _attributes(value):
            if name in _LANGCHAIN_BLOCKS and isinstance(part, list):
                fields[name] = self._blocks(part)
            elif name not in _LANGCHAIN_STRUCTURE:
                fields[name] = self._value(part)
        return fields

    def _object(self, value: Any) -> Any:
        hits, result = self._hits, value
        attributes = self._fields(value)
        if self._hits > hits or _is_record(value):
            try:
                result = copy(value)
                if result is value or getattr(result, "__dict__", 0) is getattr(
                    value, "__dict__", 1
                ):
                    return self._withheld()
                for name, part in attributes.items():
                    object.__setattr__(result, name, part)
            except Exception:  # it cannot be copied, so none of it is shown
                return self._withheld()
        if _is_record(value):
            return result
        # Some objects keep their text out of sight, or in parts: a path, a URL, an array.
        for hook, show in (("__str__", str), ("__repr__", repr)):
            if getattr(type(value), hook) is not getattr(object, hook):
                shown = self._by_text(result, show(result))
                if shown is not result:
                    return shown
        return result


def _prose(block: Any, field: str) -> str:
    if isinstance(block, Mapping):
        text = block.get(field) if block.get("type", field) == field else None
    else:  # in LangChain's content, a bare string is a text block
        text = block if field == "text" else None
    return text if isinstance(text, str) else ""


def _is_record(value: Any) -> bool:
    kind = type(value)
    return kind is SimpleNamespace or is_dataclass(kind) or hasattr(kind, "model_fields")


def _is_langchain_message(value: Any) -> bool:
    return any(kind.__module__ == "langchain_core.messages.base" for kind in type(value).__mro__)


def _is_plain(message: Message) -> bool:
    return not (
        message.tool_calls or message.reasoning_blocks or message.invalid_tool_calls or message.name
    )


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    yield from list(getattr(value, "__dict__", {}).items())
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType) and name != "__pydantic_fields_set__":
                    with suppress(AttributeError):  # a slot that is not set
                        yield name, slot.__get__(value)
