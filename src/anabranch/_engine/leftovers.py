"""What a step that did not finish has done to a chat, and how the chat goes on without it.

The step's work is spread over its tasks' ledgers: the states of subgraphs that share the chat,
the writes of their finished tasks, the results of tool calls, and streamed text. All of it is read
from the records, so this works after a kill, and for a graph that a node calls as it pleases.

A call is said never to have run only if something shows that. Otherwise it is in doubt.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from anabranch._engine.add_messages import add_messages, are_messages, messages_in, read_messages
from anabranch._engine.blueprint import Blueprint
from anabranch._engine.drafts import keep_only, stored_drafts
from anabranch._engine.schema import fields_of
from anabranch._protocol.errors import InvalidUpdateError
from anabranch._protocol.history import IN_DOUBT, NEVER_RAN, Exchange, last_reply_at, open_calls
from anabranch._protocol.messages import Message, RemoveMessage, to_message
from anabranch.checkpoint._journal import Journal, Ledger
from anabranch.checkpoint._steps import Step

type Change = Message | RemoveMessage
type Write = Callable[[], Awaitable[None]]


@dataclass
class _Holder:
    """Messages that are stored within the step, and how to store others in their place."""

    messages: list[Message]
    replace: Callable[[list[Message]], Awaitable[None]]
    takes_results: bool = False


@dataclass
class _Unfinished:
    ledger: Ledger
    blueprint: Blueprint | None
    node: str
    unseen: Set[str] = frozenset()
    """The ids of replies that its subgraph has not handed back to it."""


class Leftovers:
    """Of one chat key. `chat` is that key's value, with the writes of finished tasks."""

    def __init__(
        self,
        blueprint: Blueprint,
        key: str,
        chat: list[Any],
        tasks: Sequence[tuple[str, Ledger]],
    ) -> None:
        self._key = key
        self._chat = chat
        self._first_call_at = last_reply_at(chat)
        self._places = {item.id: at for at, item in enumerate(chat) if isinstance(item, Message)}
        self._progress: dict[str, Message] = {}
        self._drafts: list[Message] = []
        self._takes_drafts = key == blueprint.draft_key
        self._holders: list[_Holder] = []
        self._unfinished: list[_Unfinished] = []
        for node, ledger in tasks:
            if "writes" not in ledger.recall():
                self._read_unfinished(_Unfinished(ledger, blueprint, node))

    # The chat

    def with_progress(self, *, drafts: bool) -> list[Any]:
        """The chat with what subgraphs have added, and with the text that was streamed."""
        chat, added = self._chat.copy(), []
        for message in self._progress.values():
            if message.id in self._places:
                chat[self._places[message.id]] = message
            else:
                added.append(message)
        known = self._places.keys() | self._progress.keys()
        return chat + added + [draft for draft in self._drafts if drafts and draft.id not in known]

    def so_far(self) -> list[Any]:
        """The chat as its user saw it."""
        return self.with_results(self.with_progress(drafts=True))

    def with_results(self, chat: list[Any]) -> list[Any]:
        """`chat` with the result of each of its open calls that has finished."""
        start = min(self._first_call_at, last_reply_at(chat))
        return _answer(chat, start, self._finished_results)

    def settled(self, update: Any, *, in_doubt: bool) -> list[Any]:
        """The chat with a result for each call but those that `update` answers or takes away."""
        chat = self.so_far()
        chat += self._said_by_commands(chat)
        recent = chat[self._first_call_at :]
        if not open_calls(recent):
            return chat
        try:
            after = add_messages(chat, update)
        except TypeError, ValueError, InvalidUpdateError:  # the input's own check will say so
            after = chat
        left_open = {each.call["id"] for each in open_calls(after)}

        def errors(calls: list[Exchange]) -> Iterator[Message | None]:
            for each, notes in self._notes_of(calls):
                text = each.flaw or (IN_DOUBT if in_doubt else self._fate(each, notes, calls))
                yield each.error(text) if each.call["id"] in left_open else None

        return _answer(chat, self._first_call_at, errors)

    def _said_by_commands(self, chat: list[Any]) -> list[Message]:
        """The new messages that the `Command`s of finished calls hold beside their results."""
        said: dict[str, Message] = {}
        for task in self._unfinished:
            for call in task.ledger.calls():
                for command in call.recall().get("commands", ()):
                    write = (fields_of(command.update) or {}).get(self._key, [])
                    with suppress(TypeError, ValueError):  # it would have failed its step
                        said |= {m.id: m for m in messages_in(read_messages(write))}
        known = {message.id for message in messages_in(chat)} if said else ()
        return [message for message in said.values() if message.id not in known]

    def _finished_results(self, calls: list[Exchange]) -> Iterator[Message | None]:
        for _, notes in self._notes_of(calls):
            yield next((note["result"] for note in notes if "result" in note), None)

    def _notes_of(self, calls: list[Exchange]) -> Iterator[tuple[Exchange, list[dict[str, Any]]]]:
        for each, ledgers in self._ledgers_of(calls):
            yield each, [note for ledger in ledgers if (note := ledger.recall())]

    def _ledgers_of(self, calls: list[Exchange]) -> Iterator[tuple[Exchange, list[Ledger]]]:
        seen: Counter[str] = Counter()
        for each in calls:
            same = repr((each.reply.id, each.call["id"], each.call["name"], each.call["args"]))
            yield (
                each,
                [task.ledger.stored_call(each.call, seen[same]) for task in self._unfinished],
            )
            seen[same] += 1

    def _fate(self, each: Exchange, notes: list[dict[str, Any]], calls: list[Exchange]) -> str:
        if notes:
            return IN_DOUBT if any("started" in note for note in notes) else NEVER_RAN
        suspects = (task for task in self._unfinished if each.reply.id not in task.unseen)
        return NEVER_RAN if all(_ran_none(task, calls) for task in suspects) else IN_DOUBT

    # Edits

    def route(self, changes: list[Change]) -> tuple[list[Change], list[Write]]:
        """Split an update of the chat as shown into the state's part and writes within the step."""
        shown = {message.id: message for message in messages_in(self.so_far())}
        placed, writes = set[str](), list[Write]()
        for call in self.finished_calls().values():
            result = (noted := call.recall())["result"]
            for change in changes:
                if type(change) is Message and change.id == result.id and change != result:
                    writes.append(partial(call.note, **noted | {"result": change}))
                    changes = [other for other in changes if other is not change]
        for holder in self._holders:
            ids = {message.id for message in holder.messages}
            calls = open_calls(holder.messages) if holder.takes_results else ()
            waiting = {each.call["id"] for each in calls}
            taken = [
                change
                for change in changes
                if (change.id in ids or getattr(change, "tool_call_id", None) in waiting)
                and shown.get(change.id) != change
            ]
            if taken:
                writes.append(partial(holder.replace, add_messages(holder.messages, taken)))
                placed.update(change.id for change in taken)
        own = [change for change in changes if change.id in self._places or change.id not in placed]
        return self.fit(own, self._chat), writes

    def finished_calls(self) -> dict[str, Ledger]:
        """By path, the calls whose stored results will join the chat when their step ends."""
        calls = open_calls(self.with_progress(drafts=False)[self._first_call_at :])
        ledgers = (ledger for _, found in self._ledgers_of(calls) for ledger in found)
        return {ledger.path: ledger for ledger in ledgers if "result" in ledger.recall()}

    def fit(self, changes: list[Change], chat: list[Message]) -> list[Change]:
        """Leave out the repeats and removals of messages that are shown, but not in `chat`."""
        held = {message.id for message in chat}
        only_shown = {m.id: m for m in messages_in(self.so_far()) if m.id not in held}
        return [
            change
            for change in changes
            if change.id not in only_shown
            or (type(change) is Message and change != only_shown[change.id])
        ]

    def answers_after(self, changes: list[Change], answers: dict[str, str]) -> dict[str, str]:
        """Those of `answers` whose calls `changes` edit, as the edited calls will ask for them."""
        edited = {
            call["id"]: call
            for change in changes
            if isinstance(change, Message)
            for call in change.tool_calls
        }
        carried: dict[str, str] = {}
        for each in open_calls(self.so_far()[self._first_call_at :]):
            for task in self._unfinished if each.call["id"] in edited else ():
                heir = task.ledger.stored_call(edited[each.call["id"]])
                carried |= task.ledger.stored_call(each.call).answers_for(heir, answers)
        return carried

    # Reading the records

    def _read_unfinished(self, task: _Unfinished) -> None:
        node = task.blueprint and task.blueprint.nodes.get(task.node)
        subgraph, shared = node.subgraph if node else None, False
        for journal in task.ledger.journals():
            known, waiting = set(self._progress), len(self._unfinished)
            shared = self._read_subgraph(journal, subgraph)
            if len(self._unfinished) > waiting:
                task.unseen |= self._progress.keys() - known
        if not (subgraph and shared):  # a graph that is a node does nothing but run its own
            self._unfinished.append(task)
        if self._takes_drafts and (drafts := stored_drafts(task.ledger)):
            self._drafts += drafts
            self._holders.append(_Holder(drafts, partial(keep_only, task.ledger)))

    def _read_subgraph(self, journal: Journal, blueprint: Blueprint | None) -> bool:
        """False if it has a chat of its own."""
        key = self._key
        given = messages_in(journal.given().get(key))
        if blueprint is None:
            is_shared = any(m.id in self._places or m.id in self._progress for m in given)
        else:
            is_shared = key in blueprint.input_keys and key in blueprint.output_keys
        if not is_shared:
            return False
        step, values = journal.load()
        chat, before = messages_in(values.get(key)), {message.id: message for message in given}
        self._progress |= {m.id: m for m in chat if (was := before.get(m.id)) is not m and was != m}
        self._holders.append(_Holder(chat, partial(self._store, journal, step), True))
        for node, ledger in journal.due_after(step):
            if "writes" not in (noted := ledger.recall()):
                self._read_unfinished(_Unfinished(ledger, blueprint, node))
            elif written := messages_in(noted["writes"].get(key)):
                self._progress |= {m.id: m for m in written if before.get(m.id) != m}
                self._holders.append(_Holder(written, partial(self._rewrite, ledger)))
        return True

    async def _store(self, journal: Journal, step: Step, chat: list[Message]) -> None:
        await journal.amend(step, {self._key: chat})

    async def _rewrite(self, ledger: Ledger, messages: list[Message]) -> None:
        noted = ledger.recall()
        await ledger.note(**noted | {"writes": {**noted["writes"], self._key: messages}})


def is_chat(value: Any) -> bool:
    """A key with a reducer of its own may hold anything, whatever its name."""
    try:
        return isinstance(value, list) and (are_messages(value) or all(map(to_message, value)))
    except TypeError, ValueError:
        return False


def _ran_none(task: _Unfinished, calls: list[Exchange]) -> bool:
    """Whether a task is known to have run no call but those that have ledgers."""
    blueprint, noted = task.blueprint, task.ledger.recall()
    node = blueprint and blueprint.nodes.get(task.node)
    if blueprint and node:
        if node.name in blueprint.tool_nodes or (node.subgraph and not task.ledger.journals()):
            return True
        if blueprint.may_wait_before(node.name) and not noted:
            return True
    if any(task.ledger.stored_call(each.call).recall() for each in calls):
        return True  # it is a ToolNode, or calls one
    # A node that runs calls itself may have run one, and then asked about the next.
    leaves_calls_to_others = len(calls) == 1 or bool(blueprint and blueprint.tool_nodes)
    return "interrupts" in noted and "started" not in noted and leaves_calls_to_others


def _answer(
    chat: list[Any], start: int, results: Callable[[list[Exchange]], Iterator[Message | None]]
) -> list[Any]:
    """Put what `results` gives for the open calls from `start` on after their replies' others."""
    tail = [to_message(item) for item in chat[start:]]
    calls = open_calls(tail)
    found: dict[str, list[Message]] = {}
    for each, result in zip(calls, results(calls), strict=True):
        if result is not None:
            found.setdefault(each.reply.id, []).append(result)
    answered, due = chat[:start], list[Message]()
    for item, message in zip(chat[start:], tail, strict=True):
        if message.role != "tool":
            answered += due
            due = found.get(message.id, [])
        answered.append(item)
    return answered + due
