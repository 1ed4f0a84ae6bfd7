"""AG-UI 1.0: typed events from which the client builds its messages and state."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from anabranch import Message, StateSnapshot, add_messages
from anabranch.recording import to_json
from anabranch.server._formats.chat import ChatEncoder
from anabranch.server._formats.chat_calls import Call, Ids
from anabranch.server._formats.chat_files import is_file, mime_type_of, texts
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
from anabranch.server._formats.encoder import Ending, frame
from anabranch.server._formats.stored_messages import messages_in
from anabranch.server._privacy.tool_errors import FAILURE

_SOURCES = {"base64": "data", "url": "url", "file_id": "file"}


class AgUiEncoder(ChatEncoder):
    """Takes the request's ids. With the client's `history`, no id that it has is used again."""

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
        return [_activity(part_id, "file", _media_part(file), reply)]

    def call_appeared(self, call: Call) -> Iterator[str]:
        if not call.earlier:
            yield _call_start(call)
            yield _event(
                "TOOL_CALL_ARGS", call.subagent, toolCallId=call.id, delta=as_text(call.args or {})
            )
            yield _event("TOOL_CALL_END", call.subagent, toolCallId=call.id)

    def call_answered(self, call: Call, output: Any, *, failed: bool) -> Iterable[str]:
        content = _result_content(output)
        result = {
            "messageId": self._ids.unique(f"{call.id}:result"),
            "toolCallId": call.id,
            "content": content,
        }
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


def thread_frames(thread_id: str, run_id: str, state: StateSnapshot) -> Iterator[str]:
    """A whole run that only shows a stored thread: its state, its chat and its open questions."""
    chat = [*_with_wire_ids(add_messages([], messages_in(state.values)))]
    encoder = AgUiEncoder(thread_id, run_id, chat)
    yield from encoder.start()
    yield from encoder.state_changed({k: v for k, v in state.values.items() if k != "messages"})
    yield _event("MESSAGES_SNAPSHOT", None, messages=[*map(_message, chat)])
    status: Any = "interrupted" if state.interrupts else "completed"
    yield from encoder.end(Ending(status, interrupts=state.interrupts))


def _with_wire_ids(chat: Sequence[Message]) -> Iterator[Message]:
    """As a stream would have shown them: with no system messages, and no call's id used twice."""
    ids, latest = Ids(), dict[str | None, str]()
    for message in chat:
        calls: Any = [{**call, "id": ids.unique(call["id"])} for call in message.tool_calls]
        latest |= {old["id"]: new["id"] for old, new in zip(message.tool_calls, calls, strict=True)}
        answered = latest.get(message.tool_call_id, message.tool_call_id)
        if message.role != "system":
            yield replace(message, tool_calls=calls, tool_call_id=answered)


def _message(message: Message) -> dict[str, Any]:
    if message.role == "ai":
        calls = [
            {
                "id": call["id"],
                "type": "function",
                "function": {"name": call["name"], "arguments": to_json(call["args"])},
            }
            for call in message.tool_calls
        ]
        return given(id=message.id, role="assistant", content=message.text, toolCalls=calls or None)
    has_files = any(map(is_file, message.blocks))
    return given(
        id=message.id,
        role="user" if message.role == "human" else "tool",
        content=_result_content(message.blocks) if has_files else message.text,
        toolCallId=message.tool_call_id,
        metadata={"failed": True} if message.status == "error" else None,
    )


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


def _media_part(file: dict[str, Any]) -> dict[str, Any]:
    known = texts(file, *_SOURCES)
    field = next(iter(known))
    source = {"type": _SOURCES[field], "value": known[field], "mimeType": mime_type_of(file)}
    kind = "document" if file["type"] == "file" else file["type"]
    return given(type=kind, source=source, metadata=texts(file, "filename") or None)


def _result_content(output: Any) -> Any:
    if not (isinstance(output, list) and any(map(is_file, output))):
        return as_text(output)
    return [_media_part(item) if is_file(item) else _text_part(item) for item in output]


def _text_part(item: Any) -> dict[str, Any]:
    is_text = isinstance(item, dict) and item.get("type") == "text"
    return {"type": "text", "text": as_text(item.get("text", "") if is_text else item)}


def _interrupt(question: Question) -> dict[str, Any]:
    reason = "tool_call" if question.calls else "input_required"
    return given(
        id=question.id,
        reason=BREAKPOINT if question.id == BREAKPOINT else reason,
        message=question.value if isinstance(question.value, str) else None,
        toolCallId=question.calls[0].id if len(question.calls) == 1 else None,
        metadata=given(value=question.value),
    )
