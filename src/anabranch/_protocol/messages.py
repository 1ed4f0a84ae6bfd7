"""Chat messages, as they stand in state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Self, TypedDict

lazy from pydantic_core import core_schema

from anabranch._protocol.blocks import (
    VIEWS,
    Block,
    BlockView,
    InvalidToolCall,
    View,
    checked_blocks,
    in_view,
    kind_of,
    new_call_id,
    parse_call,
    with_view,
)
from anabranch._protocol.blocks import ToolCall as ToolCall
from anabranch._protocol.ids import new_id
from anabranch._protocol.langchain import is_langchain, langchain_dict
from anabranch._protocol.sealed import Sealable
lazy from anabranch._protocol.structured import partial_of, validated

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
    """The tokens that a reply, or a whole run, has used."""

    input_tokens: int
    """The tokens of the request, cached ones included."""
    output_tokens: int
    """The tokens that the model wrote."""
    total_tokens: int
    """The provider's total, or else the sum of the two."""
    input_token_details: NotRequired[dict[str, int]]
    """Parts of the input, such as `cache_read` and `cache_creation`."""
    output_token_details: NotRequired[dict[str, int]]
    """Parts of the output, such as `reasoning`."""


type _Blocks = Sequence[Mapping[str, Any]]

OPTIONS = (
    "id",
    "name",
    "reasoning_blocks",
    "tool_calls",
    "invalid_tool_calls",
    "tool_call_id",
    "status",
    "usage",
    "finish_reason",
    "normalized_finish_reason",
    "metadata",
)
"""What a message's dict may have beside `type`, `content` and `layout`."""

_LANGCHAIN_FIELDS = ("additional_kwargs", "response_metadata", "artifact")
"""The fields of LangChain's messages that ours keep in `metadata`."""

_ALWAYS_IN_DICT = {"ai": ("tool_calls",), "tool": ("tool_call_id", "name", "status")}
"""By role, the options that LangGraph's clients expect even when they are empty."""

_PLAIN_TEXT = frozenset({"type", "text", "id", "index", "extras"})
_INVALID = "invalid_tool_calls"
_UNCHANGED: Any = sentinel("_UNCHANGED")
_NEW_ID: Any = sentinel("_NEW_ID")


@dataclass(frozen=True, slots=True, init=False, match_args=False)
class Message(Sealable):
    """One turn of a chat: a role, an ordered list of typed `blocks`, and what is known about it.

    ```python
    Message("human", "What is the weather?")
    Message("tool", "Sunny.", tool_call_id="call_1")
    ```

    A message is frozen, so make a changed copy with `dataclasses.replace`. Messages that differ
    only in `id` are equal.

    `content`, `reasoning_blocks`, `tool_calls` and `invalid_tool_calls` are views: each shows some
    of the blocks. The constructor takes them in place of `blocks`, and orders them as reasoning,
    content, calls. Given beside `blocks`, a view takes the places of the blocks that it shows. So
    `replace(message, tool_calls=[...])` keeps the order of the rest, and so does an edit of one of
    these lists in place.

    Raises:
        ValueError: The role is unknown.
        TypeError: The content is neither text nor a list of dicts.
    """

    __match_args__ = ("role", "content")

    role: Role
    """Who speaks. The constructor also takes `user`, `assistant` and `developer`."""
    blocks: list[Block]
    """All that the message holds, in order."""
    id: str = field(compare=False)
    """By default, a new one. `add_messages` replaces a message that has the same id."""
    name: str | None
    """Who wrote it, such as one agent of several. In a tool's result, the tool's name."""
    tool_call_id: str | None
    """In a tool's result, the id of the call that it answers."""
    status: Literal["success", "error"] | None
    """In a tool's result, whether the call succeeded."""
    usage: Usage | None
    """The tokens that a reply used, if its provider reported them."""
    finish_reason: str | None
    """Why a reply ended, in its provider's word. It is `cut_short` if its run was stopped."""
    normalized_finish_reason: str | None
    """The same in a word that all providers share, such as `stop`, `length` or `tool_call`."""
    metadata: dict[str, Any]
    """The `api` that a reply came from, its `model` and `response_id`, and keys of your own.

    Clients of a served graph can read it, a tool's `artifact` included, except for keys that start
    with `_`.
    """

    if TYPE_CHECKING:  # as fields, so that a type checker lets `replace` take them
        content: str | list[Block]
        """All but the reasoning and the calls, as a list of blocks or as a str.

        It is a str if there are no such blocks, or only one text block with no other fields than
        `id`, `index` and `extras`. For a fixed form, use `text` or `blocks`.
        """
        reasoning_blocks: list[Block]
        """The blocks that hold the model's reasoning."""
        tool_calls: list[ToolCall]
        """The calls for the program to run. Those that the provider ran are `content`."""
        invalid_tool_calls: list[InvalidToolCall]
        """The calls that must not run, such as those whose arguments are not JSON."""
    else:
        content = property(lambda self: _content_of(self.blocks))
        reasoning_blocks = property(lambda self: BlockView.of(self.blocks, "reasoning_blocks"))
        tool_calls = property(lambda self: BlockView.of(self.blocks, "tool_calls"))
        invalid_tool_calls = property(lambda self: BlockView.of(self.blocks, "invalid_tool_calls"))

    def __init__(
        self,
        role: Role,
        content: str | _Blocks = _UNCHANGED,
        *,
        blocks: _Blocks | None = None,
        id: str = _NEW_ID,
        name: str | None = None,
        reasoning_blocks: _Blocks | None = None,
        tool_calls: Sequence[ToolCall] | None = None,
        invalid_tool_calls: Sequence[InvalidToolCall] | None = None,
        tool_call_id: str | None = None,
        status: Literal["success", "error"] | None = None,
        usage: Usage | None = None,
        finish_reason: str | None = None,
        normalized_finish_reason: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(role, str) or role not in _ROLES:
            raise ValueError(f"Unknown message role {role!r}. Use: {', '.join(_ROLES)}.")
        if metadata is not None and not isinstance(metadata, Mapping):
            raise TypeError(f"A message's metadata is a dict, not {type(metadata).__name__}.")
        made = [] if blocks is None else checked_blocks(blocks)
        if content is not _UNCHANGED:
            made = _with_content(made, content)
        views: tuple[tuple[View, Any], ...] = (
            ("reasoning_blocks", reasoning_blocks),
            ("tool_calls", tool_calls),
            ("invalid_tool_calls", invalid_tool_calls),
        )
        for view, given in views:
            if given or (given is not None and blocks is not None):
                made = with_view(made, view, checked_blocks(given, VIEWS[view]))
        put = object.__setattr__
        put(self, "_source", None)
        put(self, "role", _ROLES[role])
        put(self, "blocks", made)
        put(self, "id", new_id() if id is _NEW_ID else id)
        put(self, "name", name)
        put(self, "tool_call_id", tool_call_id)
        put(self, "status", status)
        put(self, "usage", usage)
        put(self, "finish_reason", finish_reason)
        put(self, "normalized_finish_reason", normalized_finish_reason)
        put(self, "metadata", dict(metadata) if metadata else {})

    @property
    def text(self) -> str:
        """The text of all the text blocks, joined."""
        return "".join([block["text"] for block in self.blocks if block.get("type") == "text"])

    @property
    def reasoning(self) -> str:
        """The readable part of all the reasoning blocks, joined."""
        return "".join([block.get("reasoning", "") for block in self.reasoning_blocks])

    def parse[T](self, schema: type[T], *, tool: str | None = None) -> T:
        """Validate the reply's JSON, and return it as an instance of `schema`.

        It needs the extra `anabranch[tools]`.

        Args:
            schema: Any type that pydantic validates, such as a model, a dataclass or `list[Trip]`.
            tool: Read the arguments of the first call that has this name or id, and not the text.

        Raises:
            StructuredOutputError: The reply was cut off, refused, filtered or stopped, even if its
                JSON is valid. Or the call is missing or invalid. Or the JSON does not fit, and then
                `__cause__` is pydantic's `ValidationError`.
        """
        result: T = validated(self, schema, tool)
        return result

    def partial(self, *, tool: str | None = None) -> Any:
        """Return as much of the reply's JSON as there is, as plain data that is not validated.

        It is None if no JSON has begun. `tool` is as for `parse`.
        """
        return partial_of(self, tool)

    def to_dict(self) -> dict[str, Any]:
        """Return the message as a dict, in the form that clients and recordings have.

        It has the role as `type`, the `id`, the `content`, and the other attributes that are set.
        If those leave something out, `layout` lists the `type` of each block in order, with the
        other fields of any text that `content` shows as a str.

        A pydantic model dumps a message in this form, with `role` too.
        """
        views: dict[str, Any] = {}
        for block in self.blocks:
            views.setdefault(kind_of(block).view, []).append(block)
        shown = views.get("content", [])
        text = _plain_text(shown)
        flat = {"type": self.role, "id": self.id, "content": shown if text is None else text}
        always = _ALWAYS_IN_DICT.get(self.role, ())
        for name in OPTIONS:
            value = views.get(name) if name in VIEWS else getattr(self, name)
            if value is not None:
                flat[name] = value
            elif name in always:
                flat[name] = [] if name in VIEWS else None
        if not self.metadata:
            del flat["metadata"]
        if (text and len(shown[0]) > 2) or (len(views) > 1 and not _in_usual_order(self.blocks)):
            flat["layout"] = [_outline(block, text is not None) for block in self.blocks]
        return flat

    @classmethod
    def from_dict(cls, flat: Mapping[str, Any]) -> Self:
        """Make a message from what `to_dict` returned. `role` may stand in for `type`."""
        role: Any = flat.get("role", flat.get("type"))
        options = {name: flat[name] for name in OPTIONS if name in flat}
        if (layout := flat.get("layout")) is None:
            return cls(role, flat.get("content", _UNCHANGED), blocks=flat.get("blocks"), **options)
        views: dict[str, Any] = {view: [] for view in VIEWS if view != "content"}
        return cls(role, flat.get("content", ""), blocks=layout, **views | options)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """In a pydantic model, a message is read from and dumped as its dict, with `role`."""
        return core_schema.no_info_plain_validator_function(
            _for_pydantic,
            json_schema_input_schema=core_schema.dict_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda message: {"role": message.role, **message.to_dict()},
                return_schema=core_schema.dict_schema(),
            ),
        )

    def _weight(self) -> tuple[int, list[Any]]:
        parts = [part for block in self.blocks for part in block.values()]
        return 800 + 200 * len(self.blocks), [*parts, *self.metadata.values()]

    def __repr__(self) -> str:
        flat = self.to_dict()
        body = f"blocks={self.blocks!r}" if "layout" in flat else repr(flat["content"])
        names = [name for name in OPTIONS if not ("layout" in flat and name in VIEWS)]
        extras = (f", {name}={value!r}" for name in names if (value := flat.get(name)))
        return f"Message({self.role!r}, {body}{''.join(extras)})"


def _content_of(blocks: list[Block]) -> str | list[Block]:
    text = _plain_text(in_view(blocks, "content"))
    return BlockView.of(blocks, "content") if text is None else text


def _plain_text(content: list[Block]) -> str | None:
    """The str that stands for these blocks, if one can."""
    if not content:
        return ""
    text = content[0].get("text")
    return text if text and isinstance(text, str) and _is_plain_text(content) else None


def _in_usual_order(blocks: list[Block]) -> bool:
    ranks = [[*VIEWS].index(kind_of(block).view) for block in blocks]
    return ranks == sorted(ranks)


def _is_plain_text(content: list[Block]) -> bool:
    """Whether this is one text block, with nothing else in it for a reader."""
    first = content[0] if len(content) == 1 else {}
    return first.get("type") == "text" and first.keys() <= _PLAIN_TEXT


def _with_content(blocks: list[Block], content: Any) -> list[Block]:
    if isinstance(content, str):
        old = in_view(blocks, "content") if blocks else blocks
        kept = old[0] if old and _is_plain_text(old) else {"type": "text"}
        new = [{**kept, "text": content}] if content else []
    elif isinstance(content, list):
        new = checked_blocks(content)
        brought = {kind_of(block).view for block in new} - {"content"}
        blocks = [block for block in blocks if kind_of(block).view not in brought]
    else:
        raise TypeError(
            "A message's content is text or a list of content blocks, "
            f"not {type(content).__name__}."
        )
    return with_view(blocks, "content", new) if blocks else new


def _outline(block: Block, content_is_text: bool) -> Block:
    if content_is_text and block.get("type") == "text":
        return {key: value for key, value in block.items() if key != "text"}
    return {"type": block["type"]} if "type" in block else {}


def _for_pydantic(value: Any) -> Message:
    try:
        if isinstance(value, Mapping):
            return to_message({"content": None, **value})
        if isinstance(value, Message) or is_langchain(value):
            return to_message(value)
    except TypeError as error:  # pydantic reports only a ValueError as bad input
        raise ValueError(str(error)) from None
    raise ValueError(f"Give a Message or a dict, not {type(value).__name__}.")


@dataclass(frozen=True, slots=True)
class RemoveMessage:
    """Takes a message out of a chat: return `{"messages": [RemoveMessage(old.id)]}`."""

    id: str
    """The message's id, or `"__remove_all__"` for every message so far."""


def to_message(value: Any) -> Message:
    """Read a `Message`, a user's text, a `(role, content)` pair, a dict or LangChain's message."""
    match value:
        case Message():
            return value
        case str():
            return Message("human", value)
        case (role, content):
            return _checked(Message(role, content))
        case {"role": role} | {"type": role} if value.keys() & {"content", "tool_calls", "blocks"}:
            names = (*OPTIONS, "layout", "blocks")
            options = {name: value[name] for name in names if value.get(name) is not None}
            _read_langchain_fields(value, options)
            for key in ("id", "tool_call_id"):
                if type(options.get(key)) is int:
                    options[key] = str(options[key])
            if options.keys() & {"tool_calls", _INVALID}:
                _read_tool_calls(options)
            if value.get("content") or "blocks" not in options:
                options["content"] = value.get("content") or ""
            return _checked(Message.from_dict({"role": role, **options}))
        case _ if is_langchain(value):
            return to_message(langchain_dict(value))
    raise TypeError(
        f"Cannot read {value!r:.80} as a message. Give a Message, a string, "
        "a (role, content) pair, or a dict with 'role' and 'content'."
    )


def _read_langchain_fields(given: Mapping[str, Any], options: dict[str, Any]) -> None:
    for name in _LANGCHAIN_FIELDS:
        if (value := given.get(name)) is None or (value == {} and name != "artifact"):
            continue
        if name != "artifact" and not isinstance(value, Mapping):
            raise TypeError(f"A message's {name} is a dict, not {type(value).__name__}.")
        options["metadata"] = {**options.get("metadata", {}), name: value}
    if usage := given.get("usage_metadata"):
        options["usage"] = usage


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


def no_usage() -> Usage:
    return {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


def add_usage(total: Any, more: Mapping[str, Any]) -> None:
    """Add the counts of the `Usage` `more`, with its details, into `total`, which is changed."""
    for key, count in more.items():
        if isinstance(count, Mapping):
            add_usage(total.setdefault(key, {}), count)
        elif count is not None:
            total[key] = total.get(key, 0) + count
