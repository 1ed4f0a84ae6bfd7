"""AG-UI 1.0: typed events from which the client builds its messages and state."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch import Message
from anabranch.server._formats.chat import ChatEncoder
from anabranch.server._formats.chat_calls import Call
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
from anabranch.server._privacy.tool_errors import FAILURE

_SOURCES = {"base64": "data", "url": "url", "file_id": "file"}


class AgUiEncoder(ChatEncoder):
    """Takes the request's ids. With the client's `history`, no id that it has is used again."""

    def __init__(self, thread_id: str, run_id: str, history: Sequence[Message] = ()) -> None:
        super().__init__(history)
        self._run = {"threadId": thread_id, "runId": run_id}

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
        return [_event("STATE_SNAPSHOT", None, snapshot=state)]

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
    reason = "tool_call" if question.call else "input_required"
    return given(
        id=question.id,
        reason=BREAKPOINT if question.id == BREAKPOINT else reason,
        message=question.value if isinstance(question.value, str) else None,
        toolCallId=question.call.id if question.call else None,
        metadata=given(value=question.value),
    )
