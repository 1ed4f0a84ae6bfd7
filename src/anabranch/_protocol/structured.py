"""The JSON of a reply, or of one of its calls: as far as it has come, or whole and validated."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import dropwhile
from typing import Any, Protocol

lazy import jiter
lazy import pydantic
lazy import pydantic_core

from anabranch._protocol.endings import CUT_SHORT, flaw_of_ending
from anabranch._protocol.errors import StructuredOutputError

_NEEDS = "Reading a reply's JSON needs an extra. Install it with: pip install 'anabranch[tools]'"
_CALLS = ("tool_call", "invalid_tool_call", "tool_call_chunk")


def read_partial(text: str) -> Any:
    """The value that this JSON has begun, with its last string as it stands. None if it has not."""
    try:
        return jiter.from_json(text.encode(errors="replace"), partial_mode="trailing-strings")
    except ImportError as error:
        raise ImportError(_NEEDS) from error
    except ValueError:
        return None


def opens_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def is_call_of(block: Mapping[str, Any], tool: str) -> bool:
    return block.get("type") in _CALLS and tool in (block.get("name"), block.get("id"))


class _Finished(Protocol):
    """What is read of a `Message`, whose methods these functions are."""

    @property
    def blocks(self) -> Iterable[dict[str, Any]]: ...
    @property
    def text(self) -> str: ...
    @property
    def finish_reason(self) -> str | None: ...
    @property
    def normalized_finish_reason(self) -> str | None: ...


def partial_of(message: _Finished, tool: str | None) -> Any:
    if tool is None:
        return read_partial(_json_text(message))
    args = next(_calls(message.blocks, tool), {}).get("args")
    return read_partial(args) if isinstance(args, str) else args


def validated(message: _Finished, schema: Any, tool: str | None) -> Any:
    try:
        adapter = _adapter(schema)
    except ImportError as error:
        raise ImportError(_NEEDS) from error
    flaw = flaw_of_ending(message.finish_reason, message.normalized_finish_reason)
    if flaw or message.finish_reason == CUT_SHORT:
        said = f" Its text: {message.text!r:.200}" if message.text else ""
        problem = f"The reply {flaw or 'was stopped'} (finish_reason={message.finish_reason!r})."
        raise StructuredOutputError(problem + said)
    if tool is None:
        what, data = "The reply's text", _json_text(message)
        if not data:
            raise StructuredOutputError("The reply has no text. To read a call, give tool=.")
    elif (call := next(_calls(message.blocks, tool), None)) is None:
        raise StructuredOutputError(f"The reply has no call of {tool!r}.")
    elif call["type"] == "invalid_tool_call":
        raise StructuredOutputError(f"The call of {tool!r} is invalid. {call.get('error', '')}")
    else:  # as JSON again, since a strict model takes a date from text only there
        what, data = f"The call of {tool!r}", pydantic_core.to_json(call["args"]).decode()
    try:
        return adapter.validate_json(data)
    except pydantic.ValidationError as error:
        raise StructuredOutputError(f"{what} does not fit the schema: {error}") from error


@lru_cache(maxsize=256)
def _adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(schema)


def _calls(blocks: Iterable[dict[str, Any]], tool: str) -> Iterator[dict[str, Any]]:
    return (block for block in blocks if is_call_of(block, tool))


def _json_text(message: _Finished) -> str:
    """A model may say what it is about to do, as before a search, in text blocks of their own."""
    texts = (block["text"] for block in message.blocks if block.get("type") == "text")
    return "".join(dropwhile(lambda text: not opens_json(text), texts)) or message.text
