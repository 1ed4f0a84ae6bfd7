"""For code that searches, copies or weighs values of any type, as a filter or an encoder does."""

from anabranch._protocol.values import (
    Scale,
    Walker,
    attributes,
    is_container,
    is_record,
    rebuild,
    take_apart,
    weigh,
)

__all__ = [
    "Scale",
    "Walker",
    "attributes",
    "is_container",
    "is_record",
    "rebuild",
    "take_apart",
    "weigh",
]
