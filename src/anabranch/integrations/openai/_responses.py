"""The Responses format, in and out."""

from collections.abc import Iterator
from typing import Any

from openai import OpenAIError

from anabranch import Message, Reply
from anabranch.integrations._relay import Decoder
from anabranch.integrations._requests import (
    Json,
    Tools,
    calls_of,
    describe,
    history,
    marked_result,
    without_empty,
)
from anabranch.integrations.openai._chat import ROLES, function_of, usage_details


class ResponseFailed(OpenAIError):
    """The server reported a failure in the stream, which the SDK passes on as a mere event."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class ResponsesDecoder(Decoder):
    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        self._outcome = "stop"
        self._calls_with_args: set[int] = set()
        self._raw_reasoning: set[str] = set()
        self._last_reasoning: str | None = None

    def feed(self, event: Any) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self.reply.text(event.get("delta"))
            case "response.function_call_arguments.delta" if event.get("delta"):
                self._calls_with_args.add(event.get("output_index"))
                self.reply.tool_call(event.get("delta"), index=event.get("output_index"))
            case "response.reasoning_summary_text.delta":
                self.reply.reasoning(event.get("delta"), index=event.get("item_id"))
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                self.reply.reasoning("\n\n", index=event.get("item_id"))
            case "response.reasoning_text.delta":
                if event.get("item_id") not in self._raw_reasoning:
                    self._raw_reasoning.add(event.get("item_id"))
                    self.reply.reasoning(index=event.get("item_id"), raw=True)
                self.reply.reasoning(event.get("delta"), index=event.get("item_id"))
            case "response.refusal.delta":
                self.refused = True
                self.reply.text(event.get("delta"))
            case "response.output_item.added":
                self._item_added(event.get("item"), event.get("output_index"))
            case "response.output_item.done":
                self._item_done(event.get("item"), event.get("output_index"))
            case "response.completed" | "response.incomplete":
                self._finish(event.get("response"))
            case "response.failed":
                self._usage(event["response"].get("usage"))
                error = event["response"].get("error")
                message = error.get("message") if error else "The response failed."
                raise ResponseFailed(message, error and error.get("code"))
            case "error":
                raise ResponseFailed(event.get("message"), event.get("code"))

    def _item_added(self, item: Any, index: int) -> None:
        if self._last_reasoning and item.get("type") in ("message", "function_call"):
            # The API takes reasoning back only together with the item that it led to.
            led_to = without_empty(id=item.get("id"), call_id=item.get("call_id"))
            self.reply.reasoning(index=self._last_reasoning, led_to=led_to)
        self._last_reasoning = item.get("id") if item.get("type") == "reasoning" else None
        if item.get("type") == "reasoning":
            self.reply.reasoning(index=item.get("id"), item_id=item.get("id"))
        elif item.get("type") == "function_call":
            self._outcome = "tool_call"
            self.reply.tool_call(id=item.get("call_id"), name=item.get("name"), index=index)

    def _item_done(self, item: Any, index: int) -> None:
        if item.get("type") == "reasoning" and item.get("encrypted_content"):
            self.reply.reasoning(
                index=item.get("id"), encrypted_content=item.get("encrypted_content")
            )
        elif item.get("type") == "function_call" and index not in self._calls_with_args:
            self.reply.tool_call(
                item.get("arguments") or "",
                id=item.get("call_id"),
                name=item.get("name"),
                index=index,
            )

    def _finish(self, response: Any) -> None:
        self._usage(response.get("usage"))
        if response.get("status") == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason") or "incomplete"
            self.ended_by(reason, "incomplete")
        else:
            self.ended_by("completed", self._outcome)
        self.finished = True

    def _usage(self, usage: Any) -> None:
        if usage:
            details = usage_details(
                usage.get("input_tokens_details"), usage.get("output_tokens_details")
            )
            self.reply.usage(
                usage.get("input_tokens"),
                usage.get("output_tokens"),
                usage.get("total_tokens"),
                **details,
            )


def responses_request(messages: Any, tools: Tools = ()) -> Json:
    """Keyword arguments for a streamed call of `client.responses`."""
    # Strict mode refuses a schema that has optional parameters.
    functions = [
        {"type": "function", "strict": False, **tool} for tool in describe(tools, "parameters")
    ]
    items = [item for message in history(messages) for item in _items(message)]
    return {"input": items, **without_empty(tools=functions)}


def _items(message: Message) -> Iterator[Json]:
    if message.role == "ai":
        yield from _reply_items(message)
    elif message.role == "tool":
        output = _input(marked_result(message))
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": output}
    else:
        yield {"role": ROLES[message.role], "content": _input(message.content)}


def _input(content: str | list[Json]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [{**b, "type": "input_text"} if b.get("type") == "text" else b for b in content]


def _reply_items(message: Message) -> Iterator[Json]:
    """The text, then the calls, each after the reasoning that led to it."""
    before: dict[str | None, list[Json]] = {}
    ids: dict[str | None, str | None] = {}
    pending: list[Json] = []
    for block in message.reasoning_blocks:
        if "item_id" in block:
            pending.append(_reasoning_item(block))
        if "led_to" in block:
            call_id = block["led_to"].get("call_id")
            before.setdefault(call_id, []).extend(pending)
            ids[call_id], pending = block["led_to"].get("id"), []
    if message.text:
        yield from before.get(None, ())
        yield _text_item(message.text, ids.get(None))
    for call in calls_of(message):
        yield from before.get(call["id"], ())
        item = {"type": "function_call", "call_id": call["id"], **function_of(call)}
        yield item | without_empty(id=ids.get(call["id"]))


def _text_item(text: str, item_id: str | None) -> Json:
    if item_id is None:
        return {"type": "message", "role": "assistant", "content": text}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    head = {"type": "message", "id": item_id, "role": "assistant", "status": "completed"}
    return {**head, "content": content}


def _reasoning_item(block: Json) -> Json:
    item = {"type": "reasoning", "id": block["item_id"], "summary": []}
    if text := block["reasoning"]:
        key, kind = ("content", "reasoning_text") if "raw" in block else ("summary", "summary_text")
        item[key] = [{"type": kind, "text": text}]
    return item | without_empty(encrypted_content=block.get("encrypted_content"))
