"""Iteration raises what ends the run. A result raises whatever ended it.

When a reply, a tool call or a subgraph fails, nobody knows yet whether the run will: its node may
be retried, or catch the error. So its results raise at once, while its iterators wait here, filed
under the task that it ran in, until one of these comes:

    that task starts another reply, call or subgraph     they end
    that task finishes without an error                  they end
    its graph finishes a step, or ends without an error  they end
    its graph, a subgraph, fails or is cancelled too     they wait on, under the task above
    the run fails or is stopped                          they raise the run's error

A waiting iterator is demand like any other, so one of these does come.
"""

from collections.abc import Iterable
from typing import Any

from anabranch._protocol.events import Namespace, ProtocolEvent, caller_of
from anabranch._stream.channel import StreamChannel

type TaskKey = tuple[Namespace, str | None]
"""A graph, and the id of a task in it if that is known."""


def place_of(subgraph: Namespace) -> TaskKey:
    parent, _, task_id = caller_of(subgraph)
    return parent, task_id


class Setbacks:
    def __init__(self) -> None:
        self.waiting: dict[Namespace, dict[str | None, list[StreamChannel[Any]]]] = {}
        self._settled = False
        self._error: BaseException | None = None

    def add(self, place: TaskKey, channels: Iterable[StreamChannel[Any]]) -> None:
        self.waiting.setdefault(place[0], {}).setdefault(place[1], []).extend(channels)
        if self._settled:
            self.settle(self._error)

    def watch(self, namespace: Namespace, event: ProtocolEvent) -> None:
        """Look in an event for a sign that its graph goes on."""
        match event["method"], event["params"]["data"]:
            case "values", _:
                self.clear(namespace)
            case "lifecycle", {"event": "started"} if namespace:
                self._go_on(place_of(namespace))
            case "tasks", {"id": task, "result": _} as data if data.get("error") is None:
                self._go_on((namespace, task))
            case ("messages", [{"event": "message-start"}, origin]) | (
                "tools",
                {"event": "tool-started"} as origin,
            ):
                self._go_on((namespace, origin.get("task_id")))

    def _go_on(self, place: TaskKey) -> None:
        if tasks := self.waiting.get(place[0]):
            _finish([*tasks.pop(place[1], ()), *tasks.pop(None, ())], None)
            if not tasks:
                del self.waiting[place[0]]

    def clear(self, namespace: Namespace) -> None:
        """A graph has gone on past all that was open in it."""
        _finish(self.take(namespace), None)

    def take(self, namespace: Namespace) -> list[StreamChannel[Any]]:
        return [channel for task in self.waiting.pop(namespace, {}).values() for channel in task]

    def settle(self, error: BaseException | None) -> None:
        """The run's fate is known. The first word on it stands, for later setbacks too."""
        if not self._settled:
            self._settled, self._error = True, error
        for namespace in list(self.waiting):
            _finish(self.take(namespace), self._error)


def _finish(channels: Iterable[StreamChannel[Any]], error: BaseException | None) -> None:
    for channel in channels:
        channel._finish(error)
