"""JSON for LangGraph's clients, who look for a message's fields under LangChain's names."""

from collections.abc import Sequence
from typing import Any

from anabranch.recording import to_json
from anabranch.server._formats.encoder import named_frame


def wire_json(value: Any) -> str:
    return to_json(value, _with_langchain_names)


def wire_frame(data: Any, mode: str, namespace: Sequence[str] = ()) -> str:
    return named_frame("|".join((mode, *namespace)), wire_json(data))


def _with_langchain_names(flat: dict[str, Any]) -> dict[str, Any]:
    metadata = dict(flat.pop("metadata", ()))
    for name in ("additional_kwargs", "response_metadata"):
        flat[name] = metadata.pop(name, {})
    if "artifact" in metadata or flat["type"] == "tool":
        flat["artifact"] = metadata.pop("artifact", None)
    if flat["type"] == "ai":
        flat["usage_metadata"] = flat.get("usage")
    if metadata:
        flat["metadata"] = metadata
    return flat
