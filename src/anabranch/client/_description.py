"""What a served graph takes and gives."""

from typing import Any, NamedTuple


class GraphDescription(NamedTuple):
    """A served graph's keys and schemas, as `RemoteGraph.describe` gives them.

    A local graph's schemas are classes, and these are their JSON Schemas. They are None for a class
    that JSON Schema cannot describe, and for any caller but the operator.
    """

    input_keys: tuple[str, ...] | None
    """The keys that an input may have, or None if the graph does not say."""
    output_keys: tuple[str, ...] | None
    """The keys of the output, or None if the graph does not say."""
    input_schema: dict[str, Any] | None
    """The JSON Schema of the input."""
    output_schema: dict[str, Any] | None
    """The JSON Schema of the output."""
    context_schema: dict[str, Any] | None
    """The JSON Schema of the context."""


def read_description(written: Any) -> GraphDescription:
    fields = {name: written[name] for name in GraphDescription._fields}
    for name in ("input_keys", "output_keys"):
        fields[name] = None if fields[name] is None else tuple(fields[name])
    return GraphDescription(**fields)
