"""What both of OpenAI's formats write in the same way: usage, citations and calls."""

import json

from anabranch import Reply
from anabranch.integrations._requests import Json, without_empty

ROLES = {"human": "user", "ai": "assistant", "system": "system"}

_DETAILS = {"cached_tokens": "cache_read", "cache_write_tokens": "cache_creation"}
_PORTABLE = ("url", "title", "start_index", "end_index")

_encode = json.JSONEncoder(ensure_ascii=False).encode


def write_usage(reply: Reply, usage: Json, given: str, made: str) -> None:
    """Set the reply's totals. `given` and `made` are the format's names for the two counts."""
    inputs, outputs = usage.get(given) or 0, usage.get(made) or 0
    # Some servers count reasoning in the total alone.
    total = max(usage.get("total_tokens") or 0, inputs + outputs)
    reply.usage(
        inputs,
        total - inputs,
        input_token_details=_details(usage.get(f"{given}_details")),
        output_token_details=_details(usage.get(f"{made}_details")),
    )


def _details(reported: Json | None) -> dict[str, int]:
    return {
        _DETAILS.get(name) or name.removesuffix("_tokens"): count
        for name, count in (reported or {}).items()
        if isinstance(count, int)
    }


def citation_of(annotation: Json, lead: int = 0) -> Json:
    """An annotation as a `Citation`, whose `extras` hold the rest of it.

    `lead` is the length of what was put ahead of the text that it cites.
    """
    portable = {key: annotation[key] for key in _PORTABLE if key in annotation}
    extras = {key: value for key, value in annotation.items() if key not in _PORTABLE}
    for key in ("start_index", "end_index") if lead else ():
        if isinstance(portable.get(key), int):
            extras[key] = portable[key]
            portable[key] += lead
    named = without_empty(title=extras.get("filename"))
    return {"type": "citation", **named, **portable, **without_empty(extras=extras)}


def annotation_of(citation: Json) -> Json:
    """What `citation_of` was given."""
    annotation: Json = {key: citation[key] for key in _PORTABLE if key in citation}
    annotation |= extras_of(citation)
    if "filename" in annotation:
        annotation.pop("title", None)
    return annotation


def extras_of(block: Json) -> Json:
    extras = block.get("extras")
    return extras if isinstance(extras, dict) else {}


def function_of(call: Json) -> Json:
    return {"name": call["name"], "arguments": _encode(call["args"])}
