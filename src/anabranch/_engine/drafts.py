"""The text that a task has streamed, kept in case the task never returns it.

It is stored when the task ends without a result, and at intervals while someone watches, in case
the process is killed. Each note lists the replies by id, with what is new in each.
"""

from contextlib import suppress
from typing import Any

from anyio import CancelScope, Lock, from_thread, sleep

from anabranch._emitting.context import TaskContext
from anabranch._emitting.reply import Reply
from anabranch._emitting.tool_call import cause_in
from anabranch._protocol.endings import CUT_SHORT
from anabranch._protocol.messages import Message
from anabranch.checkpoint._journal import Ledger

_SAVE_EVERY = 0.5


class Drafts:
    def __init__(self, task: TaskContext, ledger: Ledger) -> None:
        self._task = task
        self._ledger = ledger
        self._attempts: list[tuple[int, Reply]] = []
        self._saved: dict[str, int | None] = {}
        """How much of each reply's text is stored. None for a whole message."""
        self._saved_attempt = 0
        self._saving: Lock | None = None
        self._timer: CancelScope | None = None

    def add(self, reply: Reply) -> None:
        task = self._task
        if cause_in(task) is not None:  # what a tool streams is no turn of the chat
            return
        self._attempts.append((self._ledger.attempt, reply))
        if task.graph.sink.modes:
            if task.on_loop():
                self._start_timer()
            else:
                from_thread.run_sync(self._start_timer, token=task.graph.token)

    async def close(self, *, keep: bool) -> None:
        """Nothing is stored after this, as the step's own record may come next."""
        if self._timer is not None:
            self._timer.cancel()
        if self._attempts and (keep or self._saving is not None):
            await self._save(write=keep)
        self._attempts = []

    def _start_timer(self) -> None:
        if self._timer is None and not self._task.ended:
            self._timer = CancelScope()
            self._task.graph.sink.spawn(self._save_while_open(self._timer))

    async def _save_while_open(self, timer: CancelScope) -> None:
        with timer:
            is_open = True
            while is_open:
                await sleep(_SAVE_EVERY)
                is_open = any(reply.status == "started" for _, reply in self._attempts)
                if not is_open:
                    self._timer = None
                await self._save(write=True)

    async def _save(self, *, write: bool) -> None:
        self._saving = self._saving or Lock(fast_acquire=True)
        # A store that fails here fails the step too, which is the error to report.
        with CancelScope(shield=True), suppress(Exception):
            async with self._saving:
                if write:
                    await self._write()

    async def _write(self) -> None:
        if self._saved_attempt != self._ledger.attempt:  # a retry may have pruned the notes
            self._saved, self._saved_attempt = {}, self._ledger.attempt
        changes: list[list[Any]] = []
        saved: dict[str, int | None] = {}
        for message, is_whole in self._standing():
            known = self._saved.get(message.id, 0)
            saved[message.id] = None if is_whole else len(message.text)
            change = message if is_whole else [known or 0, message.text[known or 0 :]]
            changes.append([message.id, None if known == saved[message.id] else change])
        if saved and saved != self._saved:
            await self._ledger.drafts.note(replies=changes)
            self._saved = saved

    def _standing(self) -> list[tuple[Message, bool]]:
        """The replies with text. One that failed, or whose attempt did, gives way to the next."""
        standing: list[tuple[int, Reply, Message]] = []
        for attempt, reply in self._attempts.copy():
            if (message := reply.message).text.strip():
                while standing and (
                    standing[-1][0] < attempt or standing[-1][1].status == "failed"
                ):
                    standing.pop()
                standing.append((attempt, reply, message))
        return [
            (said, reply.status == "completed" and not (said.tool_calls or said.invalid_tool_calls))
            for _, reply, said in standing
        ]


def stored_drafts(ledger: Ledger) -> list[Message]:
    """What the task had streamed when it last ran."""
    drafts: dict[str, Message] = {}
    for note in ledger.drafts.recall_all():
        earlier, drafts = drafts, {}
        for reply_id, change in note.get("replies", ()):
            before = earlier.get(reply_id) or _cut_short(reply_id, "")
            if isinstance(change, list):
                change = _cut_short(reply_id, before.text[: change[0]] + change[1])
            drafts[reply_id] = change or before
    return [draft for draft in drafts.values() if draft.text]


async def keep_only(ledger: Ledger, drafts: list[Message]) -> None:
    await ledger.drafts.note(replies=[[draft.id, draft] for draft in drafts])


def _cut_short(reply_id: str, text: str) -> Message:
    return Message(
        "ai", text, id=reply_id, finish_reason=CUT_SHORT, normalized_finish_reason="error"
    )
