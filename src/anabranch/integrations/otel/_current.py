"""The span that a run's code finds current: whichever is that of its node or its tool call."""

from collections.abc import Callable
from typing import Any

from opentelemetry.trace import Span


def _forward(method: str) -> Any:
    def forwarded(self: CurrentSpan, *args: Any, **options: Any) -> Any:
        return getattr(self.find(), method)(*args, **options)

    return forwarded


class CurrentSpan(Span):
    """Made current once, for the whole run. Each call goes to the span that `find` gives then.

    No engine has to know of tracing, and one that runs ahead of its events is traced rightly too.
    """

    def __init__(self, find: Callable[[], Span]) -> None:
        self.find = find

    def end(self, end_time: int | None = None) -> None:
        """The run ends its own spans."""

    add_event = _forward("add_event")
    add_link = _forward("add_link")
    get_span_context = _forward("get_span_context")
    is_recording = _forward("is_recording")
    record_exception = _forward("record_exception")
    set_attribute = _forward("set_attribute")
    set_attributes = _forward("set_attributes")
    set_status = _forward("set_status")
    update_name = _forward("update_name")
