"""The AI SDK's UI message stream: chunks from which the client builds one assistant message."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from uuid import uuid4

from anabranch import Message
from anabranch.server._formats.chat import ChatEncoder
from anabranch.server._formats.chat_approvals import approval_ids
from anabranch.server._formats.chat_calls import Call
from anabranch.server._formats.chat_files import link_to, mime_type_of
from anabranch.server._formats.chat_steps import (
    Block,
    ChatMessage,
    Question,
    Subagent,
    as_text,
    given,
    token_counts,
)
from anabranch.server._formats.encoder import Ending, frame

_DONE = "data: [DONE]"
_EARLY_ENDS = {
    **dict.fromkeys(("length", "max_tokens", "context_exceeded"), "length"),
    **dict.fromkeys(("content_filter", "refusal"), "content-filter"),
    **dict.fromkeys(("other", "paused"), "other"),
    "error": "error",
}


class AiSdkEncoder(ChatEncoder):
    """Writes a run as the AI SDK's UI message stream, for a `RunResponse`.

    Args:
        message_id: The id of a message to carry on, as after an approval. By default, a new one.
        history: The messages that the client has. Give them with a `message_id`.
    """

    headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(self, message_id: str | None = None, history: Sequence[Message] = ()) -> None:
        super().__init__(history)
        self._message_id = message_id or str(uuid4())
        self._in_step = False

    def start(self) -> Iterable[str]:
        return [_chunk("start", messageId=self._message_id)]

    def reply_started(self, *, alone: bool) -> Iterator[str]:
        # The client forgets open parts when a step ends, so whatever overlaps shares a step.
        if alone:
            yield from self._end_step()
            self._in_step = True
            yield _chunk("start-step")

    def _end_step(self) -> Iterable[str]:
        return [_chunk("finish-step")] if self._in_step else []

    def block_started(self, block: Block) -> Iterable[str]:
        if block.call:
            return [_chunk("tool-input-start", **_naming(block.call))]
        origin = _origin(messageId=block.reply.id, subagent=block.reply.subagent)
        return [_chunk(f"{block.kind}-start", id=block.id, **origin)]

    def empty_delta(self, block: Block) -> str:
        if block.call:
            return _chunk("tool-input-delta", toolCallId=block.id, inputTextDelta="")
        return _chunk(f"{block.kind}-delta", id=block.id, delta="")

    def block_ended(self, block: Block) -> Iterable[str]:
        if block.call:
            return self.call_appeared(block.call)
        return [_chunk(f"{block.kind}-end", id=block.id)]

    def cited(self, source_id: str, citation: dict[str, Any], block: Block) -> Iterable[str]:
        source = {"sourceId": source_id, **given(title=citation.get("title"))}
        more = {key: value for key, value in citation.items() if key not in ("url", "title")}
        origin = _origin(messageId=block.reply.id, subagent=block.reply.subagent, **more)
        if "url" in citation:
            return [_chunk("source-url", **source, url=citation["url"], **origin)]
        needed = {"title": "Untitled", "mediaType": "text/plain"}  # that of the cited text
        return [_chunk("source-document", **needed | source, **origin)]

    def file_appeared(
        self, part_id: str, file: dict[str, Any], reply: ChatMessage
    ) -> Iterable[str]:
        fields = given(mediaType=mime_type_of(file), filename=file.get("filename"))
        if (url := link_to(file)) is None:  # which a `file` part must have
            return [_chunk("data-file", id=part_id, data={**fields, "fileId": file["file_id"]})]
        origin = _origin(messageId=reply.id, subagent=reply.subagent)
        return [_chunk("file", url=url, **fields, **origin)]

    def call_appeared(self, call: Call) -> Iterable[str]:
        # An earlier call is told again, as a client that joins this run starts from nothing.
        if isinstance(call.args, Mapping) and not call.flaw:
            return [_chunk("tool-input-available", **_naming(call), input=call.args)]
        problem = call.flaw or "The arguments are not a whole JSON object."
        return [_chunk("tool-input-error", **_naming(call), input=call.args, errorText=problem)]

    def call_answered(self, call: Call, output: Any, *, failed: bool) -> Iterable[str]:
        fields = given(toolCallId=call.id, providerExecuted=call.by_provider or None)
        if failed:
            return [_chunk("tool-output-error", **fields, errorText=as_text(output))]
        return [_chunk("tool-output-available", **fields, output=output)]

    def subagent_started(self, subagent: Subagent) -> Iterable[str]:
        return self.subagent_ended(subagent, "started")

    def subagent_ended(self, subagent: Subagent, status: str) -> Iterable[str]:
        call = subagent.call.id if subagent.call else None
        data = given(name=subagent.name, status=status, parent=subagent.parent, toolCallId=call)
        return [_chunk("data-subagent", id=subagent.id, data=data)]

    def state_changed(self, state: dict[str, Any]) -> Iterable[str]:
        return [_chunk("data-state", id="state", data=state)]

    def custom(self, name: str, value: Any, subagent: str | None) -> Iterable[str]:
        if name == "tool-output-delta":
            return [_chunk(f"data-{name}", data=value, transient=True)]
        return [_chunk(f"data-{name}", data=value)]

    def run_ended(self, ending: Ending, questions: Sequence[Question]) -> Iterator[str]:
        for question in questions:
            yield _chunk("data-interrupt", id=question.id, data={"value": question.value})
            ids = approval_ids(question.id, len(question.calls))
            for approval_id, call in zip(ids, question.calls, strict=True):
                if call.earlier:
                    yield from self.call_appeared(call)
                yield _chunk("tool-approval-request", approvalId=approval_id, toolCallId=call.id)
        yield from self._end_step()
        if ending.status == "failed":
            yield from self.broken(ending.error, ending.message)
            return
        if ending.status == "cancelled":
            yield _chunk("abort")
        else:
            reason = "tool-calls" if self._calls else "other" if questions else "stop"
            reason = _EARLY_ENDS.get(self._finish_reason or "", reason)
            metadata = given(usage=token_counts(ending)) or None
            yield _chunk("finish", finishReason=reason, **given(messageMetadata=metadata))
        yield _DONE

    def broken(self, error: str, message: str) -> Iterable[str]:
        return [_chunk("error", errorText=f"{error}: {message}"), _DONE]


def _chunk(kind: str, /, **fields: Any) -> str:
    return frame({"type": kind, **fields})


def _origin(**fields: Any) -> dict[str, Any]:
    known = given(**fields)
    return {"providerMetadata": {"anabranch": known}} if known else {}


def _naming(call: Call) -> dict[str, Any]:
    fields = given(
        toolCallId=call.id, toolName=call.name, providerExecuted=call.by_provider or None
    )
    return fields | _origin(subagent=call.subagent)
