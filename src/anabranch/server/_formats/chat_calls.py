"""The tool calls of one chat stream: their ids on the wire, and which still lack a result."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch import Interrupt, Message
from anabranch.server._formats.chat_approvals import actions_in

_KINDS = ("tool_call", "server_tool_call")


class Ids:
    """Clients need unique ids, which retries and some model servers do not give."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def unique(self, wanted: str) -> str:
        given = wanted
        while given in self._taken:
            self._repeats[wanted] += 1
            given = f"{wanted}~{self._repeats[wanted]}"
        self._taken.add(given)
        return given


def original(wire_id: str) -> str:
    stem, mark, number = wire_id.rpartition("~")
    return stem if mark and number.isdecimal() else wire_id


@dataclass(eq=False, slots=True)
class Call:
    id: str
    """As the client knows it."""
    name: str
    args: Any = None
    scope: tuple[str, ...] = ()
    subagent: str | None = None
    reply: str | None = None
    earlier: bool = False
    """An earlier run asked for it, and this stream has not told of it yet."""
    running: bool = False
    task: str | None = None
    parent: Call | None = None
    """The call whose subagent makes this one."""
    by_provider: bool = False
    """The model's provider runs it, so neither the graph nor the client does."""
    flaw: str | None = None
    """Why it may not run, if it may not."""


class Calls:
    """Holds those without a result, in the order in which they were asked for."""

    def __init__(self, history: Sequence[Message]) -> None:
        blocks = (block for message in history for block in message.blocks)
        self.ids = Ids(block["id"] for block in blocks if block.get("type") in _KINDS)
        self._open: dict[str, list[Call]] = {}
        self._order: dict[Call, None] = {}
        earlier: dict[str, Call] = {}
        for message in history:
            if message.role == "human":
                earlier.clear()
            earlier.pop(message.tool_call_id or "", None)
            for call in message.tool_calls:
                earlier[call["id"]] = Call(
                    call["id"], call["name"], call["args"], reply=message.id, earlier=True
                )
        for waiting in earlier.values():
            self.add(waiting)

    def __bool__(self) -> bool:
        return bool(self._order)

    def all(self) -> list[Call]:
        return list(self._order)

    def add(self, call: Call) -> None:
        self._open.setdefault(original(call.id), []).append(call)
        self._order[call] = None

    def remove(self, call: Call) -> None:
        self._open[original(call.id)].remove(call)
        del self._order[call]

    def waiting(self, call_id: str, scope: tuple[str, ...]) -> Call | None:
        """A call with that id that no tool is running, from the same scope if there is one."""
        found = [call for call in self._open.get(original(call_id), ()) if not call.running]
        return min(found, key=lambda call: call.scope != scope, default=None)

    def asking(self, interrupts: Sequence[Any]) -> dict[str, list[Call]]:
        """The calls behind each interrupt, only where that is certain: a person approves by it."""
        parents = {call.parent for call in self._order}
        paused = [call for call in self._order if call.running and call not in parents]
        # Our tool node reports its calls' questions in the order of the reply that made them.
        together = len({(call.reply, call.task) for call in paused}) == 1 and paused[0].reply
        ours = all(isinstance(item, Interrupt) for item in interrupts)
        certain = len(paused) == 1 or (together and ours)
        asking = {}
        if certain and len(paused) == len(interrupts):
            asking = {item.id: [call] for item, call in zip(interrupts, paused, strict=True)}
        for item in interrupts:
            if isinstance(item.value, Mapping) and "tool_call_id" in item.value:
                named = self._open.get(str(item.value["tool_call_id"]), ())
                if len(named) == 1:
                    asking[item.id] = [named[0]]
            elif actions := actions_in(item.value):
                asking[item.id] = self._doing(actions)
        return asking

    def _doing(self, actions: Sequence[Mapping[str, Any]]) -> list[Call]:
        """A call for each action, or else none."""
        found: list[Call] = []
        for action in actions:
            wanted = action.get("name"), action.get("args")
            same = (c for c in self._order if (c.name, c.args) == wanted and c not in found)
            if (call := next(same, None)) is None:
                return []
            found.append(call)
        return found
