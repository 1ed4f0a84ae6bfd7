"""Chat messages, as they stand in state."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, NotRequired, TypedDict

from anabranch._protocol.ids import new_id

Role = Literal["human", "ai", "system", "tool"]

_ROLES: dict[str, Role] = {
    "human": "human",
    "user": "human",
    "ai": "ai",
    "assistant": "ai",
    "system": "system",
    "developer": "system",
    "tool": "tool",
}


class Usage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_token_details: NotRequired[dict[str, int]]
    output_token_details: NotRequired[dict[str, int]]


class ToolCall(TypedDict):
    type: NotRequired[Literal["tool_call"]]
    id: str
    name: str
    args: dict[str, Any]


class InvalidToolCall(TypedDict):
    """A call whose arguments are not a JSON object."""

    type: NotRequired[Literal["invalid_tool_call"]]
    id: str
    name: str
    args: str
    error: str


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a chat. Messages that differ only in `id` are equal."""

    role: Role
    content: str | list[dict[str, Any]] = ""
    _: KW_ONLY
    id: str = field(default_factory=new_id, compare=False)
    name: str | None = None
    reasoning_blocks: list[dict[str, Any]] = field(default_factory=list)
    """Each has `reasoning`, and whatever its provider needs back, such as `signature`."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    tool_call_id: str | None = None
    status: Literal["success", "error"] | None = None
    usage: Usage | None = None
    finish_reason: str | None = None
    normalized_finish_reason: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.role, str) or self.role not in _ROLES:
            raise ValueError(f"Unknown message role {self.role!r}. Use: {', '.join(_ROLES)}.")
        if not isinstance(self.content, str | list):
            raise TypeError(
                "A message's content is text or a list of content blocks, "
                f"not {type(self.content).__name__}."
            )
        if type(self.content) is list and not all(isinstance(b, Mapping) for b in self.content):
            raise TypeError("A content block is a dict, such as {'type': 'text', 'text': ...}.")
        object.__setattr__(self, "role", _ROLES[self.role])

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(block["text"] for block in self.content if block.get("type") == "text")

    @property
    def reasoning(self) -> str:
        return "".join(block["reasoning"] for block in self.reasoning_blocks)

    def __repr__(self) -> str:
        extras = (f", {name}={value!r}" for name in _OPTIONS if (value := getattr(self, name)))
        return f"Message({self.role!r}, {self.content!r}{''.join(extras)})"


_OPTIONS = tuple(option.name for option in fields(Message) if option.kw_only)
_INVALID = "invalid_tool_calls"


@dataclass(frozen=True, slots=True)
class RemoveMessage:
    """Given to `add_messages`, takes the message with this id out of the list."""

    id: str


def to_message(value: Any) -> Message:
    """Read a `Message`, a user's text, a `(role, content)` pair or a dict."""
    match value:
        case Message():
            return value
        case str():
            return Message("human", value)
        case (role, content):
            return _checked(Message(role, content))
        case {"role": role} | {"type": role} if value.keys() & {"content", "tool_calls"}:
            options = {name: value[name] for name in _OPTIONS if value.get(name) is not None}
            for key in ("id", "tool_call_id"):
                if type(options.get(key)) is int:
                    options[key] = str(options[key])
            _read_tool_calls(options)
            return _checked(Message(role, value.get("content") or "", **options))
    raise TypeError(
        f"Cannot read {value!r:.80} as a message. Give a Message, a string, "
        "a (role, content) pair, or a dict with 'role' and 'content'."
    )


def _checked(message: Message) -> Message:
    """Plain data may be a client's. Once stored, a malformed message would fail every later run."""
    calls = [*message.tool_calls, *message.invalid_tool_calls]
    try:
        texts = [message.id, message.text, message.reasoning, *(call["name"] for call in calls)]
        texts += [message.name or "", message.tool_call_id or "", *(call["id"] for call in calls)]
        mappings = [message.usage or {}, *(call["args"] for call in message.tool_calls)]
        if all(isinstance(text, str) for text in texts) and all(
            isinstance(mapping, Mapping) for mapping in mappings
        ):
            return message
    except KeyError, TypeError:
        pass
    raise TypeError(f"{message!r:.120} has a part that is missing or of the wrong type.")


def _read_tool_calls(options: dict[str, Any]) -> None:
    """Bring calls in the Chat Completions form, or in LangChain's, into ours."""
    invalid = ({**call, "type": "invalid_tool_call"} for call in options.get(_INVALID, ()))
    calls = [*options.get("tool_calls", ()), *invalid]
    options["tool_calls"], options[_INVALID] = [], []
    for call in calls:
        if function := call.get("function"):
            chunk = {"id": call["id"], "name": function["name"], "args": function.get("arguments")}
            call = parse_call(chunk)
        call = {**call, "id": call.get("id") or new_call_id()}
        if call.get("type") == "invalid_tool_call":
            options[_INVALID].append({**call, "name": call.get("name") or ""})
        else:
            options["tool_calls"].append(call)


def new_call_id() -> str:
    """For a call that came with none, as its result must name it."""
    return f"call_{new_id()}"


def parse_call(chunk: dict[str, Any]) -> dict[str, Any]:
    """A tool call, valid or not, from one whose `args` are still JSON text."""
    text = chunk.get("args") or ""
    try:
        args = json.loads(text, parse_constant=_refuse_constant) if text.strip() else {}
    except (ValueError, RecursionError) as error:
        problem = f"The arguments are not valid JSON: {error}"
    else:
        if isinstance(args, dict):
            return {**chunk, "type": "tool_call", "args": args}
        problem = "The arguments are not a JSON object."
    return {**chunk, "type": "invalid_tool_call", "args": text, "error": problem}


def _refuse_constant(name: str) -> None:
    # Python reads NaN and Infinity, but no request could carry them back to the model.
    raise ValueError(f"{name} is not a JSON value.")


def no_usage() -> Usage:
    return {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


def add_usage(total: Any, more: Mapping[str, Any]) -> None:
    """Add the counts of `more`, details included, into `total`."""
    for key, count in more.items():
        if isinstance(count, Mapping):
            add_usage(total.setdefault(key, {}), count)
        elif count is not None:
            total[key] = total.get(key, 0) + count
