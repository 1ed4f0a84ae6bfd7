"""A failed tool's message tells the model of its exception. A client gets a copy without that."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from anabranch import Message
from anabranch.history import FIXED_RESULTS
from anabranch.values import Walker, is_container, is_record, rebuild, take_apart

FAILURE = "It failed on the server. The details are in the server's log."
_SCALARS = frozenset({str, int, float, bool, type(None)})


def without_tool_errors(value: Any) -> Any:
    """The value itself, unless it holds such a message somewhere."""
    return value if _is_plainly_fine(value) else _WithoutToolErrors().walk(value)


def _is_plainly_fine(value: Any) -> bool:
    """Nearly all of a long chat is such messages, and they need no guard against cycles."""
    if type(value) is not Message:
        return type(value) in _SCALARS
    return value.status != "error" and (
        not value.metadata
        or all(
            type(item) in _SCALARS and not str(key).startswith("_")
            for key, item in value.metadata.items()
        )
    )


class _WithoutToolErrors(Walker):
    def walk(self, value: Any) -> Any:
        return value if _is_plainly_fine(value) else super().walk(value)

    def visit(self, value: Any) -> Any:
        if isinstance(value, Message):
            metadata = public_metadata(value.metadata)
            if value.status == "error" and not _is_decision(metadata):
                if not is_fixed(value.content) and not _is_deliberate(metadata):
                    value = self.edit(replace(value, content=FAILURE))
                if "artifact" in metadata:
                    metadata = {**metadata, "artifact": None}
            metadata = self.walk(metadata)
            if metadata is not value.metadata:
                value = self.edit(replace(value, metadata=metadata))
            return value
        if not (is_container(value) or is_record(value)):  # JSON shows nothing inside it
            return value
        fields = take_apart(value)
        if isinstance(fields, dict) and _is_tool_error(fields):
            hidden: dict[str, Any] = {} if _is_deliberate(fields) else {"content": FAILURE}
            hidden |= {"artifact": None} if "artifact" in fields else {}
            return self.edit(rebuild(value, fields | hidden))
        return super().visit(value)


def _is_tool_error(fields: Mapping[Any, Any]) -> bool:
    """LangChain's `ToolMessage`, or a message as a dict."""
    status = fields.get("status")
    return (
        type(status) is str
        and status == "error"
        and "tool_call_id" in fields
        and "content" in fields
        and not _is_decision(fields)
        and not (is_fixed(fields["content"]) and fields.get("artifact") is None)
    )


def _is_decision(fields: Mapping[Any, Any]) -> bool:
    """LangChain marks the result of a call that a person has rejected. No exception is in it."""
    more = fields.get("additional_kwargs")
    return isinstance(more, Mapping) and more.get("lc_source") == "hitl_interrupt_decision"


def _is_deliberate(fields: Mapping[Any, Any]) -> bool:
    """Whether it is marked as from no exception. LangChain's has that in `response_metadata`."""
    places = fields, fields.get("response_metadata")
    return any(isinstance(p, Mapping) and p.get("from_exception") is False for p in places)


def public_metadata(metadata: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A message's metadata without the keys that start with `_`. Itself, if it has none."""
    shown = {key: value for key, value in metadata.items() if not str(key).startswith("_")}
    return metadata if len(shown) == len(metadata) else shown


def is_fixed(content: Any) -> bool:
    """Whether this only says why a call has no result, which a client may know."""
    return isinstance(content, str) and content in FIXED_RESULTS
