"""The blocks that a message is made of, and the views that pick out some of them.

A block is a plain dict with a `type`. Names follow LangChain's standard content blocks. What only
a block's provider needs back, such as a signature, goes in its `id` and `extras`. A block may have
more fields than its class lists, and one of a kind that is not in `KINDS` is content, kept whole.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict
lazy import json

from anabranch._protocol.ids import new_id

type Block = dict[str, Any]
"""A part of a message: a dict with a `type`. One of an unknown type is kept whole."""


class _FromProvider(TypedDict, total=False):
    extras: dict[str, Any]
    """What only the block's provider needs back, such as a signature."""


class Citation(_FromProvider):
    """A source for a text block, or for the part of it between two indexes."""

    type: Literal["citation"]
    """Marks the annotation as a citation."""
    url: NotRequired[str]
    """The source's address."""
    title: NotRequired[str]
    """The source's title."""
    cited_text: NotRequired[str]
    """The words that are quoted from the source."""
    start_index: NotRequired[int]
    """Where the part that it supports begins in the block's text."""
    end_index: NotRequired[int]
    """Where that part ends."""


class TextBlock(_FromProvider):
    """A block of text for the reader."""

    type: Literal["text"]
    """The kind of block."""
    text: str
    """The text."""
    id: NotRequired[str]
    """The provider's id for the block."""
    annotations: NotRequired[list[Citation | dict[str, Any]]]
    """Notes on the text, such as the sources that it cites."""


class ReasoningBlock(_FromProvider):
    """A block of a model's thinking."""

    type: Literal["reasoning"]
    """The kind of block."""
    reasoning: str
    """The text. It is empty if the provider gave it only in encrypted form."""
    id: NotRequired[str]
    """The provider's id for the block."""


class ToolCall(_FromProvider):
    """A model's request that the program run a tool."""

    type: NotRequired[Literal["tool_call"]]
    """The kind of block. A message fills it in if it is missing."""
    id: str
    """The id that the result gives as its `tool_call_id`."""
    name: str
    """The tool's name."""
    args: dict[str, Any]
    """The arguments, not yet checked against the tool's schema."""


class InvalidToolCall(_FromProvider):
    """A call that must not run. A `ToolNode` answers it with its `error`."""

    type: NotRequired[Literal["invalid_tool_call"]]
    """The kind of block. A message fills it in if it is missing."""
    id: str
    """The id that the result gives as its `tool_call_id`."""
    name: str
    """The tool's name."""
    args: str
    """The arguments, as the text that the model wrote."""
    error: str
    """Why the call must not run."""


class ServerToolCall(_FromProvider):
    """A call of a tool that the provider runs itself, such as its web search."""

    type: Literal["server_tool_call"]
    """The kind of block."""
    id: str
    """The id that the `ServerToolResult` gives as its `tool_call_id`."""
    name: str
    """The tool's name."""
    args: dict[str, Any]
    """The arguments."""


class ServerToolResult(_FromProvider):
    """The result of a tool that the provider ran itself."""

    type: Literal["server_tool_result"]
    """The kind of block."""
    tool_call_id: str
    """The id of the `ServerToolCall`."""
    status: Literal["success", "error"]
    """Whether the call succeeded."""
    id: NotRequired[str]
    """The provider's id for the block."""
    output: NotRequired[Any]
    """What the tool gave, in the provider's form."""


class FileBlock(_FromProvider):
    """An image or other file. It has one of `url`, `base64` and `file_id`."""

    type: Literal["image", "audio", "video", "file"]
    """The kind of file."""
    url: NotRequired[str]
    """The file's address."""
    base64: NotRequired[str]
    """The file's bytes, in Base64. Give `mime_type` with it."""
    file_id: NotRequired[str]
    """The id of a file that the provider holds."""
    mime_type: NotRequired[str]
    """Its media type, such as `image/png`."""
    filename: NotRequired[str]
    """Its name."""
    id: NotRequired[str]
    """The provider's id for the block."""


type View = Literal["reasoning_blocks", "content", "tool_calls", "invalid_tool_calls"]

VIEWS: dict[View, str | None] = {
    "reasoning_blocks": "reasoning",
    "content": None,
    "tool_calls": "tool_call",
    "invalid_tool_calls": "invalid_tool_call",
}
"""The views in their usual order, each with the one kind that it holds, if it holds only one."""


class Kind(NamedTuple):
    view: View = "content"
    """The attribute of a message that shows blocks of this kind."""
    streams: str | None = None
    """The field that arrives piece by piece."""


KINDS: dict[str, Kind] = {
    "text": Kind("content", "text"),
    "reasoning": Kind("reasoning_blocks", "reasoning"),
    "tool_call": Kind("tool_calls", "args"),
    "invalid_tool_call": Kind("invalid_tool_calls", "args"),
    **dict.fromkeys(("server_tool_call", "server_tool_result"), Kind()),
    **dict.fromkeys(("image", "audio", "video", "file"), Kind()),
}
_UNKNOWN = Kind()


def kind_of(block: Mapping[str, Any]) -> Kind:
    kind = block.get("type")  # a tool's result may hold dicts with any value here
    return KINDS.get(kind, _UNKNOWN) if isinstance(kind, str) else _UNKNOWN


def in_view(blocks: Iterable[Block], view: View) -> list[Block]:
    return [block for block in blocks if kind_of(block).view == view]


def checked_blocks(given: Any, kind: str | None = None) -> list[Block]:
    """A new list of these blocks, without empty text. With a `kind`, each is made that kind."""
    if not isinstance(given, list | tuple):
        raise TypeError(f"A message's blocks come in a list, not in a {type(given).__name__}.")
    blocks = []
    for block in given:
        if not isinstance(block, Mapping):
            raise TypeError("A content block is a dict, such as {'type': 'text', 'text': ...}.")
        if kind and block.get("type") != kind:
            blocks.append({**block, "type": kind})
        elif block != {"type": "text", "text": ""}:
            blocks.append(block if isinstance(block, dict) else dict(block))
    return blocks


def with_view(blocks: list[Block], view: View, new: list[Block]) -> list[Block]:
    """`blocks` with `new` in the places of those that `view` shows. The others keep their order."""
    places = [at for at, block in enumerate(blocks) if kind_of(block).view == view]
    if not places:
        later = [*VIEWS][[*VIEWS].index(view) + 1 :]
        at = next((at for at, b in enumerate(blocks) if kind_of(b).view in later), len(blocks))
        return [*blocks[:at], *new, *blocks[at:]]
    filled = places
    if len(new) < len(places):  # the places to give up are those of the blocks that are gone
        staying = set(map(_identity, new))
        by_claim = sorted(places, key=lambda at: _identity(blocks[at]) not in staying)
        filled = sorted(by_claim[: len(new)])
    result = [[block] for block in blocks]
    for at in places:
        result[at] = []
    for at, block in zip(filled, new, strict=False):
        result[at] = [block]
    result[places[-1]] += new[len(places) :]
    return [block for group in result for block in group]


def _identity(block: Block) -> str | int:
    return block["id"] if isinstance(block.get("id"), str) else id(block)


class BlockView(list[Any]):
    """The blocks of one view. An edit of this list is made to the message's blocks too."""

    __slots__ = ("_blocks", "_view")
    _blocks: list[Block]
    _view: View

    @classmethod
    def of(cls, blocks: list[Block], view: View) -> list[Any]:
        shown = cls(in_view(blocks, view))
        shown._blocks, shown._view = blocks, view
        return shown

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    @staticmethod
    def _writing_back(edit: Callable[..., Any]) -> Any:
        def method(self: BlockView, /, *args: Any, **options: Any) -> Any:
            result = edit(self, *args, **options)
            if hasattr(self, "_view"):  # `dataclasses.asdict` makes copies that have no message
                new = checked_blocks(self, VIEWS[self._view])
                self._blocks[:] = with_view(self._blocks, self._view, new)
            return result

        return method

    append = _writing_back(list.append)
    extend = _writing_back(list.extend)
    insert = _writing_back(list.insert)
    remove = _writing_back(list.remove)
    pop = _writing_back(list.pop)
    clear = _writing_back(list.clear)
    sort = _writing_back(list.sort)
    reverse = _writing_back(list.reverse)
    __setitem__ = _writing_back(list.__setitem__)
    __delitem__ = _writing_back(list.__delitem__)
    __iadd__ = _writing_back(list.__iadd__)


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
