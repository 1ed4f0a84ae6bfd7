"""A run's events as JSON: the event log's format, from which any wire format can be made.

Each entry is one array. The events in it have passed the filters and `Privacy` already.

    [null, "open", options, first]     first of all: see `Opening`
    [method, namespace, time, data]    an event. Its states are packed, as `states` says.
    [reply, delay, text]               one more piece like the last delta of that reply
    [null, "reset"]                    what follows refers to no earlier state or reply
    [null, "end", ending]
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Literal, NamedTuple

from anabranch import Command, Interrupt, ProtocolEvent, Usage
from anabranch._wire.shown import SHOWN_METADATA, shown_data
from anabranch._wire.states import Held, StatePacker, StateUnpacker
from anabranch.recording import from_json, to_json

RESET = '[null,"reset"]'

_PIECES = {"text-delta": "text", "reasoning-delta": "reasoning", "tool-call-delta": "args"}
_WITH_STATES = frozenset({"values", "updates", "tasks", "checkpoints", "debug"})
_KEPT_METADATA = (*SHOWN_METADATA, "run_id", "hidden", "requested_at", "returned")


class Ending(NamedTuple):
    """How a run ended, as a client may know it. `Encoder.end` gets one."""

    status: Literal["completed", "interrupted", "failed", "cancelled"]
    """`interrupted` is a pause, and `cancelled` a stop."""
    output: Any = None
    """The run's output, if it completed or paused."""
    interrupts: Sequence[Any] = ()
    """The questions that it has paused with."""
    usage: Usage | None = None
    """The tokens of all its replies."""
    error: str = ""
    """The name of the exception's class."""
    message: str = ""
    """What to tell the client. Only under `show_errors` is it the exception's own text."""


class Opening(NamedTuple):
    options: Mapping[str, Any]
    """What the run's first client asked of its format. Those who join in it get the same frames."""
    first: int = 0
    """The frames are numbered on from this. It is 0 unless an earlier log of the run was lost."""

    def entry(self) -> str:
        return to_json([None, "open", *self])

    @classmethod
    def read(cls, entry: str) -> Opening:
        return cls(*from_json(entry)[2:])


@dataclass(slots=True)
class _Reply:
    number: int
    namespace: list[str]
    metadata: Any = None
    time: int = 0
    index: Any = None
    kind: str | None = None
    """With `time` and `index`, of its last delta that was written in full."""

    def note(self, payload: Mapping[str, Any], time: int) -> None:
        if payload["event"] == "content-block-delta":
            self.time, self.index, self.kind = time, payload["index"], payload["delta"].get("type")


class EntryWriter:
    """`offered` is the `Held.offer` of the one who will read the entries."""

    def __init__(self, offered: Collection[str] = (), thread_id: str | None = None) -> None:
        self._thread_id = thread_id
        self._offered = offered
        self._states = StatePacker(offered)
        self._replies: dict[Any, _Reply] = {}
        self._count = 0
        self._has_output = False

    def encode(self, event: ProtocolEvent) -> Sequence[str]:
        method, params = event["method"], event["params"]
        if method == "messages":
            return (self._message(params),)
        data = params["data"]
        if method not in _WITH_STATES:
            if method == "tools" and hasattr(output := data.get("output"), "goto"):
                data = {**data, "output": output.update, "is_command": True}
            return (to_json((method, params["namespace"], params["timestamp"], data)),)
        self._has_output |= method == "values" and not params["namespace"]
        reset: tuple[str, ...] = ()
        if self._states.is_stale:
            self._states, reset = StatePacker(self._offered), (RESET,)
            self._replies.clear()
        data = shown_data(method, data, self._thread_id)
        states: list[str] = []
        rest = _with_states(method, data, lambda state: states.append(self._states.pack(state)))
        more = {"interrupts": params["interrupts"]} if "interrupts" in params else {}
        head = to_json((method, params["namespace"], params["timestamp"], rest, more))
        return (*reset, f"{head[:-1]},[{','.join(states)}]]")

    def end(self, ending: Ending) -> Sequence[str]:
        """The entry stands alone. Its output is the last state that was logged, if one was."""
        asked = [(isinstance(i, Interrupt), i.id, i.value) for i in ending.interrupts]
        output = None if self._has_output else ending.output
        return (to_json([None, "end", ending._replace(output=output, interrupts=asked)]),)

    def broken(self, error: str, message: str) -> Sequence[str]:
        return EntryWriter.end(self, Ending("failed", error=error, message=message))

    def _message(self, params: Any) -> str:
        (payload, metadata), namespace = params["data"], params["namespace"]
        key, time = (metadata.get("run_id"), *namespace), params["timestamp"]
        shown = None
        if (reply := self._replies.get(key)) is None:
            self._count += 1
            reply = self._replies[key] = _Reply(self._count, namespace)
            shown = {k: v for k, v in metadata.items() if k.startswith(_KEPT_METADATA)}
        elif (delta := payload.get("delta")) and len(delta) == 2 and len(payload) == 3:
            kind = delta.get("type")
            if kind == reply.kind and payload["index"] == reply.index and kind in _PIECES:
                return f"[{reply.number},{time - reply.time},{to_json(delta[_PIECES[kind]])}]"
        reply.note(payload, time)
        if payload["event"] in ("message-finish", "error"):
            del self._replies[key]
        return to_json(("messages", namespace, time, payload, reply.number, shown))


class EntryReader:
    """Gives back what an `EntryWriter` was given. It must read a log from its start."""

    def __init__(self, held: Held | None = None, max_size: float = inf) -> None:
        self._new_states = partial(StateUnpacker, held, max_size)
        self._states = self._new_states()
        self._replies: dict[int, _Reply] = {}
        self.output: Any = None
        """The latest state of the run's own graph."""

    def read(self, entries: Iterable[str]) -> Iterator[ProtocolEvent | Opening | Ending]:
        for entry in from_json(f"[{','.join(entries)}]"):
            method = entry[0]
            if type(method) is int:
                reply, kind = self._replies[method], self._replies[method].kind or ""
                delta = {"type": kind, _PIECES[kind]: entry[2]}
                payload = {"event": "content-block-delta", "index": reply.index, "delta": delta}
                data = payload, reply.metadata
                yield new_event("messages", reply.namespace, reply.time + entry[1], data)
            elif method == "messages":
                yield self._message(*entry[1:])
            elif method in _WITH_STATES:
                yield self._state(*entry)
            elif method is None:
                yield from self._mark(*entry[1:])
            else:
                if method == "tools" and entry[3].pop("is_command", False):
                    entry[3]["output"] = Command(update=entry[3]["output"])
                yield new_event(*entry)

    def _mark(self, kind: str, *fields: Any) -> Iterator[Opening | Ending]:
        if kind == "open":
            yield Opening(*fields)
        elif kind == "reset":
            self._states, self._replies = self._new_states(), {}
        else:
            ending = Ending(*fields[0])
            asked = [_interrupt(*item) for item in ending.interrupts]
            output = self.output if ending.output is None else ending.output
            yield ending._replace(output=output, interrupts=asked)

    def _message(
        self, namespace: list[str], time: int, payload: Any, number: int, metadata: Any
    ) -> ProtocolEvent:
        if metadata is not None:
            self._replies[number] = _Reply(number, namespace, metadata)
        reply = self._replies[number]
        reply.note(payload, time)
        if payload["event"] in ("message-finish", "error"):
            del self._replies[number]
        return new_event("messages", namespace, time, (payload, reply.metadata))

    def _state(
        self, method: str, namespace: list[str], time: int, rest: Any, more: Any, packed: Any
    ) -> ProtocolEvent:
        states = [*self._states.unpack(packed)]
        event = new_event(
            method, namespace, time, _with_states(method, rest, lambda _: states.pop(0))
        )
        event["params"].update(more)
        if method == "values" and not namespace:
            self.output = event["params"]["data"]
        return event


def new_event(method: str, namespace: list[str], time: int, data: Any) -> ProtocolEvent:
    return {
        "type": "event",
        "method": method,
        "params": {"namespace": namespace, "timestamp": time, "data": data},
    }


def _with_states(method: str, data: Any, swap: Callable[[Any], Any]) -> Any:
    """The data with each state in it swapped."""
    if method == "values":
        return swap(data)
    if method == "updates":
        return {node: swap(update) for node, update in data.items()}
    if method == "tasks":
        return {**data, **{key: swap(data[key]) for key in ("input", "result") if key in data}}
    if method == "debug":
        kind = "checkpoints" if data["type"] == "checkpoint" else "tasks"
        return {**data, "payload": _with_states(kind, data["payload"], swap)}
    values = swap(data["values"])  # before the tasks', on both sides
    return {
        **data,
        "values": values,
        "tasks": [_with_states("tasks", t, swap) for t in data["tasks"]],
    }


@dataclass(frozen=True, slots=True)
class _ForeignInterrupt:
    """Another engine's, whose order says nothing about which call asked it."""

    id: str
    value: Any


def _interrupt(ours: bool, id: str, value: Any) -> Any:
    return Interrupt(value, id) if ours else _ForeignInterrupt(id, value)
