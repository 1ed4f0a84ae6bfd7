"""AG-UI 1.0: typed events from which the client builds its messages and state."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch import Message, ProtocolEvent, StateSnapshot
from anabranch.recording import to_json
from anabranch.server._formats.ag_ui_messages import (
    ClientChat,
    ClientMessage,
    Comparison,
    media_part,
    result_content,
    wire_message,
)
from anabranch.server._formats.chat import ChatEncoder
from anabranch.server._formats.chat_calls import Call
from anabranch.server._formats.chat_steps import (
    BREAKPOINT,
    Block,
    ChatMessage,
    Question,
    Subagent,
    as_text,
    given,
    token_counts,
)
from anabranch.server._formats.encoder import EVENTS_LOST, Ending, frame
from anabranch.server._privacy.tool_errors import FAILURE


class AgUiEncoder(ChatEncoder):
    """Writes a run as AG-UI events, for a `RunResponse`.

    Args:
        thread_id: The request's `threadId`.
        run_id: The request's `runId`.
        history: The messages that the client has, so that none of their ids is used again.
    """

    def __init__(self, thread_id: str, run_id: str, history: Sequence[Message] = ()) -> None:
        super().__init__(history)
        self._run = {"threadId": thread_id, "runId": run_id}
        self._sent: dict[str, str] | None = None
        """The JSON of each key of the state, as the client has it."""

    def start(self) -> Iterable[str]:
        return [_event("RUN_STARTED", None, **self._run, protocolVersion="1.0")]

    def block_started(self, block: Block) -> Iterator[str]:
        reply = block.reply
        if block.call:
            yield _call_start(block.call)
        elif block.kind == "reasoning":
            yield _event("REASONING_START", reply.subagent, messageId=block.id)
            yield _event(
                "REASONING_MESSAGE_START", reply.subagent, messageId=block.id, role="reasoning"
            )
        elif not reply.has_text:  # all of a reply's text blocks are one message
            reply.has_text = True
            yield _event("TEXT_MESSAGE_START", reply.subagent, messageId=reply.id, role="assistant")

    def empty_delta(self, block: Block) -> str:
        subagent = block.reply.subagent
        if block.kind == "text":
            return _event("TEXT_MESSAGE_CONTENT", subagent, messageId=block.reply.id, delta="")
        if block.call:
            return _event("TOOL_CALL_ARGS", subagent, toolCallId=block.id, delta="")
        return _event("REASONING_MESSAGE_CONTENT", subagent, messageId=block.id, delta="")

    def block_ended(self, block: Block) -> Iterator[str]:
        if block.call:
            yield _event("TOOL_CALL_END", block.reply.subagent, toolCallId=block.id)
        elif block.kind == "reasoning":
            yield _event("REASONING_MESSAGE_END", block.reply.subagent, messageId=block.id)
            yield _event("REASONING_END", block.reply.subagent, messageId=block.id)

    def reply_ended(self, reply: ChatMessage) -> Iterator[str]:
        if reply.has_text:
            yield _event("TEXT_MESSAGE_END", reply.subagent, messageId=reply.id)

    def cited(self, source_id: str, citation: dict[str, Any], block: Block) -> Iterable[str]:
        # A reply's blocks are one text here, and the citation's indexes count in its block alone.
        shown = {key: value for key, value in citation.items() if not key.endswith("Index")}
        return [_activity(source_id, "citation", shown, block.reply)]

    def file_appeared(
        self, part_id: str, file: dict[str, Any], reply: ChatMessage
    ) -> Iterable[str]:
        return [_activity(part_id, "file", media_part(file), reply)]

    def call_appeared(self, call: Call) -> Iterator[str]:
        if not call.earlier:
            yield _call_start(call)
            yield _event(
                "TOOL_CALL_ARGS", call.subagent, toolCallId=call.id, delta=as_text(call.args or {})
            )
            yield _event("TOOL_CALL_END", call.subagent, toolCallId=call.id)

    def call_answered(self, call: Call, output: Any, *, failed: bool) -> Iterable[str]:
        return self._result(self._ids.unique(f"{call.id}:result"), call, output, failed)

    def _result(self, message_id: str, call: Call, output: Any, failed: bool) -> Iterable[str]:
        result = {"messageId": message_id, "toolCallId": call.id, "content": result_content(output)}
        if failed:  # the event has no field for it
            return [_event("TOOL_CALL_RESULT", call.subagent, **result, metadata={"failed": True})]
        return [_event("TOOL_CALL_RESULT", call.subagent, **result)]

    def subagent_started(self, subagent: Subagent) -> Iterable[str]:
        call = subagent.call.id if subagent.call else None
        parents = given(parentSubagentRunId=subagent.parent, parentToolCallId=call)
        return [_event("SUBAGENT_STARTED", subagent.id, name=subagent.name, **parents)]

    def subagent_ended(self, subagent: Subagent, status: str) -> Iterable[str]:
        if status in ("completed", "interrupted"):
            outcome = {"type": "success" if status == "completed" else "suspended"}
            return [_event("SUBAGENT_FINISHED", subagent.id, outcome=outcome)]
        message = FAILURE if status == "failed" else "It was cancelled."
        return [_event("SUBAGENT_ERROR", subagent.id, message=message, code=status)]

    def state_changed(self, state: dict[str, Any]) -> Iterable[str]:
        before, self._sent = self._sent, {str(key): to_json(item) for key, item in state.items()}
        if before is None:
            return [_event("STATE_SNAPSHOT", None, snapshot=state)]
        return [_event("STATE_DELTA", None, delta=[*_patch(before, self._sent)])]

    def custom(self, name: str, value: Any, subagent: str | None) -> Iterable[str]:
        return [_event("CUSTOM", subagent, name=name, value=value)]

    def run_ended(self, ending: Ending, questions: Sequence[Question]) -> Iterable[str]:
        if ending.status == "failed":
            return self.broken(ending.error, ending.message)
        outcome: Any = {"type": "success" if ending.status == "completed" else "cancelled"}
        if questions:
            outcome = {"type": "interrupt", "interrupts": [*map(_interrupt, questions)]}
        usage = [counts] if (counts := token_counts(ending)) else None
        return [_event("RUN_FINISHED", None, **self._run, outcome=outcome, **given(usage=usage))]

    def broken(self, error: str, message: str) -> Iterable[str]:
        return [_event("RUN_ERROR", None, message=message, code=error)]


class ThreadEncoder(AgUiEncoder):
    """For a graph that keeps the chat. It ends a run by putting the client's messages right.

    `held` and `partial` are those of a `ClientChat`. Subagents' messages and the provider's own
    calls are no messages of the thread, so they make no difference.
    """

    def __init__(
        self,
        thread_id: str,
        run_id: str,
        history: Sequence[Message] = (),
        held: Iterable[Sequence[Any]] = (),
        partial: bool = False,
    ) -> None:
        super().__init__(thread_id, run_id, history)
        self._chat = ClientChat((ClientMessage(*item) for item in held), partial=partial)
        self._is_unknown = self._has_suspended = False

    def encode(self, event: ProtocolEvent) -> Iterator[str]:
        self._is_unknown |= event["method"] == EVENTS_LOST
        return super().encode(event)

    def reply_ended(self, reply: ChatMessage) -> Iterator[str]:
        if reply.subagent is None:
            self._chat.add_reply(reply.id, "".join(reply.pieces), reply.calls)
        return super().reply_ended(reply)

    def call_appeared(self, call: Call) -> Iterator[str]:
        if call.subagent is None and not call.earlier:
            self._chat.add_reply(call.id, "", [call])  # the client makes a message for it
        return super().call_appeared(call)

    def _result(self, message_id: str, call: Call, output: Any, failed: bool) -> Iterable[str]:
        if call.subagent is None and not call.by_provider:
            self._chat.add_result(message_id, call.id, output)
        return super()._result(message_id, call, output, failed)

    def subagent_ended(self, subagent: Subagent, status: str) -> Iterable[str]:
        self._has_suspended |= status == "interrupted"
        return super().subagent_ended(subagent, status)

    def run_ended(self, ending: Ending, questions: Sequence[Question]) -> Iterator[str]:
        # The state lacks what an unfinished step has made, and a question may be about that.
        paused = ending.status == "interrupted"
        if (ending.status == "completed" or paused) and not (paused and self._has_suspended):
            found = self._chat.compare(ending.output)
            if found and (found.differs or self._is_unknown) and not (paused and found.is_ahead):
                yield from _snapshots(found)
        yield from super().run_ended(ending, questions)


def thread_frames(
    thread_id: str, run_id: str, state: StateSnapshot, held: Iterable[ClientMessage]
) -> Iterator[str]:
    """A whole run that only shows a stored thread: its state, its chat and its open questions."""
    found = ClientChat(held).compare({"messages": [], **state.values})
    encoder = AgUiEncoder(thread_id, run_id, found.chat if found else ())
    yield from encoder.start()
    yield from encoder.state_changed({k: v for k, v in state.values.items() if k != "messages"})
    yield from _snapshots(found) if found else ()
    status: Any = "interrupted" if state.interrupts else "completed"
    yield from encoder.end(Ending(status, interrupts=state.interrupts))


def _snapshots(found: Comparison) -> Iterator[str]:
    """A client puts the messages that are new to it last. So it first drops any that follow one."""
    messages = [*map(wire_message, found.chat)]
    if found.in_place < len(messages):
        yield _event("MESSAGES_SNAPSHOT", None, messages=messages[: found.in_place])
    yield _event("MESSAGES_SNAPSHOT", None, messages=messages)


def _patch(before: dict[str, str], after: dict[str, str]) -> Iterator[dict[str, Any]]:
    """JSON Patch, key by key. Of a list that has only grown, it has the new items."""
    for key in before | after:
        old, new = before.get(key, ""), after.get(key)
        path = "/" + key.replace("~", "~0").replace("/", "~1")
        if new is None:
            yield {"op": "remove", "path": path}
        elif old.startswith("[") and new.startswith(f"{old[:-1]},"):
            for item in json.loads(f"[{new[len(old) :]}"):
                yield {"op": "add", "path": f"{path}/-", "value": item}
        elif new != old:
            yield {"op": "add", "path": path, "value": json.loads(new)}


def _event(kind: str, subagent: str | None, /, **fields: Any) -> str:
    return frame({"type": kind, **given(subagentRunId=subagent), **fields})


def _call_start(call: Call) -> str:
    fields = given(toolCallId=call.id, toolCallName=call.name, parentMessageId=call.reply)
    if call.by_provider:
        fields["metadata"] = {"providerExecuted": True}
    return _event("TOOL_CALL_START", call.subagent, **fields)


def _activity(part_id: str, kind: str, content: dict[str, Any], reply: ChatMessage) -> str:
    """A reply is only text and calls. An activity is the message that holds anything else."""
    fields = {"activityType": kind, "content": {**content, "parentMessageId": reply.id}}
    return _event("ACTIVITY_SNAPSHOT", reply.subagent, messageId=part_id, **fields)


def _interrupt(question: Question) -> dict[str, Any]:
    reason = "tool_call" if question.calls else "input_required"
    return given(
        id=question.id,
        reason=BREAKPOINT if question.id == BREAKPOINT else reason,
        message=question.value if isinstance(question.value, str) else None,
        toolCallId=question.calls[0].id if len(question.calls) == 1 else None,
        metadata=given(value=question.value),
    )
