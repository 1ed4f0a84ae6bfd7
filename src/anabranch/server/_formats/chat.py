"""What the chat formats share: following a run's replies, tool calls and subagents.

Their clients reject a stream in which something is used before its start or left open,
so this class turns a tracker's changes into steps that they accept, and a format only says how
each step is written. A span is attached to its `ChatMessage`, `Call` or `Subagent`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from anabranch import Message, ProtocolEvent, Span, StreamMode, Tracker
from anabranch.history import Exchange
from anabranch.recording import to_json
from anabranch.server._errors import WORKER_LOST
from anabranch.server._formats.chat_calls import Call, Calls, Ids
from anabranch.server._formats.chat_files import FILE_KINDS, citations_in, is_file, texts
from anabranch.server._formats.chat_steps import (
    BREAKPOINT,
    Block,
    ChatMessage,
    ChatSteps,
    Question,
    Scope,
    Subagent,
)
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._formats.stored_messages import answered_call, call_ids, field_of, messages_in

_MODES = frozenset(get_args(StreamMode))
_TRACKED = frozenset({"messages", "tools", "lifecycle"})
_DELTAS = {"text-delta": "text", "reasoning-delta": "reasoning", "tool-call-delta": "args"}
_WHOLE = (*FILE_KINDS, "server_tool_call", "server_tool_result")
_UNFINISHED = "The call did not finish."
_NO_OBJECT = "The arguments are not a whole JSON object."


class ChatEncoder(Encoder, ChatSteps):
    def __init__(self, history: Sequence[Message] = ()) -> None:
        self._ids = Ids(message.id for message in history)
        self._calls = Calls(history)
        self._tracker = Tracker()
        self._unjudged: dict[Call, Block] = {}
        """Whole calls whose reply has not yet said how it ended, and so whether they may run."""
        self._by_provider: dict[str, Call] = {}
        """The provider's calls that lack a result, by its own ids. A later reply may have it."""
        self._open_replies = 0
        self._state = "{}"
        self._finish_reason: str | None = None
        """Of the latest reply that was not made inside a tool."""

    def encode(self, event: ProtocolEvent) -> Iterator[str]:
        method = event["method"]
        if method not in _TRACKED:
            yield from self._on_data(method, event["params"])
            return
        for phase, span, payload in self._tracker.feed(event):
            if span.kind == "tool":
                yield from self._on_tool(phase, span, payload)
            elif span.kind == "graph":
                yield from self._on_graph(phase, span)
            elif phase == "start":
                yield from self._open_reply(span, payload)
            elif (reply := span.attached) is None:
                continue
            elif phase == "end":
                yield from self._close_reply(span, payload or {}, span.status == "completed")
            elif payload["event"] == "content-block-delta":
                delta = payload["delta"]
                block, name = reply.blocks.get(payload["index"]), _DELTAS.get(delta["type"])
                if block and name and (piece := delta[name]):
                    yield block.delta(piece)
                elif delta["type"] == "block-delta":
                    yield from self._on_fields(reply, payload["index"], delta["fields"])
            elif payload["event"] == "content-block-start":
                yield from self._start_block(reply, payload["index"], payload["content"])
            elif payload["event"] == "content-block-finish":
                yield from self._finish_block(reply, payload["index"], payload["content"])

    def end(self, ending: Ending) -> Iterator[str]:
        left = [span for _, span, _ in self._tracker.close(ending.status) if span.attached]
        for span in left:
            if span.kind == "message":
                yield from self._close_reply(span, {}, False)
        broke_off = ending.status in ("failed", "cancelled")
        for call in self._calls.all():
            # A client runs a call that is left without a result, if it has a tool of that name.
            if not call.earlier and (broke_off or call.flaw):
                yield from self._answer(call, call.flaw or _UNFINISHED, failed=True)
        for call in self._by_provider.values() if broke_off else ():
            yield from self.call_answered(call, _UNFINISHED, failed=True)
        for span in left:
            if span.kind == "graph":
                yield from self.subagent_ended(span.attached, ending.status)
        asking = self._calls.asking(ending.interrupts)
        questions = [
            Question(item.id, item.value, asking.get(item.id, ())) for item in ending.interrupts
        ]
        if ending.status == "interrupted" and not questions:
            questions = [Question(BREAKPOINT, None)]
        yield from self.run_ended(ending, questions)

    def _on_data(self, method: str, params: Mapping[str, Any]) -> Iterable[str]:
        scope, data = tuple(params["namespace"]), params["data"]
        if method == "updates":
            return self._on_updates(scope, data) if self._calls else ()
        if method == "values":
            return () if scope else self._on_values(data)
        if method == "custom" or method not in _MODES:
            return self.custom(method.removeprefix("custom:"), data, self._subagent(scope))
        return ()

    def _subagent(self, scope: Scope) -> str | None:
        subagent: Subagent | None = self._tracker.graph_at(scope).attached
        return subagent.id if subagent else None

    def _open_reply(self, span: Span, payload: Any) -> Iterator[str]:
        if payload.get("role", "ai") in ("ai", "assistant"):
            yield from self.reply_started(alone=not self._open_replies and not self._calls)
            self._open_replies += 1
            reply_id = self._ids.unique(str(span.id))
            span.attached = ChatMessage(reply_id, span.namespace, self._subagent(span.namespace))

    def _start_block(self, reply: ChatMessage, index: Any, content: Any) -> Iterator[str]:
        # Most finishes come only at the reply's end, too late to keep a whole block in its place.
        yield from self._tell_whole(reply, reply.newest)
        reply.newest = index
        if content.get("type") in _WHOLE:
            reply.contents[index] = {}
        yield from self._open_block(reply, index, content)
        yield from self._on_fields(reply, index, content)

    def _open_block(self, reply: ChatMessage, index: Any, content: Any) -> Iterable[str]:
        kind, named = content.get("type"), content.get("id") and content.get("name")
        if kind in ("text", "reasoning"):
            block = Block(f"{reply.id}:{index}", kind, reply)
        elif kind in ("tool_call", "invalid_tool_call") or (kind == "tool_call_chunk" and named):
            call = self._new_call(content.get("id") or reply.id, content.get("name"), reply.scope)
            call.reply = reply.id
            reply.calls.append(call)
            block = Block(call.id, "call", reply, call)
        elif kind == "server_tool_call" and len(texts(content, "id", "name")) == 2:
            call = Call(self._calls.ids.unique(content["id"]), content["name"], by_provider=True)
            call.subagent, call.reply = reply.subagent, reply.id
            self._by_provider[content["id"]] = call
            block = Block(call.id, "call", reply, call)
        else:
            return ()  # a call that has no id or name yet is sent whole, at its finish
        reply.blocks[index] = block
        block.delta_head = self.empty_delta(block).removesuffix('""}')
        return self.block_started(block)

    def _on_fields(self, reply: ChatMessage, index: Any, fields: Any) -> Iterator[str]:
        if index in reply.contents:
            reply.contents[index].update(fields)
        elif (block := reply.blocks.get(index)) and block.kind == "text":
            told = reply.told.setdefault(index, set())
            for citation in citations_in(fields):
                if (key := to_json(citation)) not in told:
                    told.add(key)
                    yield from self.cited(f"{block.id}:{len(told)}", citation, block)

    def _tell_whole(self, reply: ChatMessage, index: Any) -> Iterator[str]:
        """Sends a file or a provider's result, unless the client has it as it stands."""
        content = reply.contents.get(index, {})
        if is_file(content):
            file = texts(content, "type", "url", "base64", "file_id", "mime_type", "filename")
            if file != reply.told.get(index):
                reply.told[index] = file
                yield from self.file_appeared(f"{reply.id}:{index}", file, reply)
        elif content.get("type") == "server_tool_result":
            call = self._by_provider.pop(str(content.get("tool_call_id")), None)
            if call is None:
                return
            for at in [at for at, block in reply.blocks.items() if block.call is call]:
                yield from self._end_block(reply.blocks.pop(at), reply.contents[at])
            output, failed = content.get("output"), content.get("status") == "error"
            yield from self.call_answered(call, output, failed=failed)

    def _finish_block(self, reply: ChatMessage, index: Any, content: Any) -> Iterator[str]:
        if index not in reply.blocks and index not in reply.contents:
            yield from self._start_block(reply, index, content)
        yield from self._on_fields(reply, index, content)
        if block := reply.blocks.pop(index, None):
            yield from self._end_block(block, content)
        yield from self._tell_whole(reply, index)
        reply.contents.pop(index, None)

    def _end_block(self, block: Block, content: Any) -> Iterator[str]:
        call = block.call
        whole = content.get("args" if call else block.kind)
        if call:
            call.args = whole = (whole or {}) if call.by_provider else whole
        if block.empty and whole not in (None, ""):
            yield block.delta(whole if isinstance(whole, str) else to_json(whole))
        if call and not call.by_provider:
            call.flaw = None if isinstance(whole, Mapping) else content.get("error") or _NO_OBJECT
            self._unjudged[call] = block
        else:
            yield from self.block_ended(block)

    def _close_reply(self, span: Span, finish: Any, whole: bool) -> Iterator[str]:
        reply: ChatMessage = span.attached
        self._open_replies -= 1
        yield from self._tell_whole(reply, reply.newest)
        for index, block in reply.blocks.items():
            yield from self._end_block(block, reply.contents.get(index, {}))
        ended = Message(
            "ai",
            finish_reason=finish.get("finish_reason"),
            normalized_finish_reason=finish.get("normalized_finish_reason"),
        )
        if whole and not _caller(span):
            self._finish_reason = ended.normalized_finish_reason or ended.finish_reason
        for call in reply.calls:
            if call in self._unjudged:
                flaw = call.flaw or Exchange(ended, {"args": call.args}).flaw
                call.flaw = flaw if whole else _UNFINISHED
                yield from self.block_ended(self._unjudged.pop(call))
        yield from self.reply_ended(reply)
        if not whole:
            for call in set(reply.calls).intersection(self._calls.all()):
                yield from self._answer(call, _UNFINISHED, failed=True)
            yield from self.custom("reply-abandoned", {"messageId": reply.id}, reply.subagent)

    def _new_call(self, call_id: str, name: str | None, scope: Scope) -> Call:
        call = Call(self._calls.ids.unique(call_id), name or "", None, scope, self._subagent(scope))
        self._calls.add(call)
        return call

    def _on_tool(self, phase: str, span: Span, data: Any) -> Iterator[str]:
        scope, call = span.namespace, span.attached
        if phase == "start":
            call = self._calls.waiting(data["tool_call_id"], scope)
            told = call is not None and not call.earlier
            call = span.attached = call or self._new_call(data["tool_call_id"], span.name, scope)
            if call in self._unjudged:
                yield from self.block_ended(self._unjudged.pop(call))
            call.scope, call.subagent, call.running = scope, self._subagent(scope), True
            call.parent, call.task = _caller(span), data.get("task_id")
            if not told:
                call.args = data.get("input")
                yield from self.call_appeared(call)
                call.earlier = False
        elif phase == "progress":
            delta = {"toolCallId": call.id, "delta": data["delta"]}
            yield from self.custom("tool-output-delta", delta, call.subagent)
        elif span.status == "completed":
            call.running = False
            yield from self._on_output(call, data.get("output"))
        elif data is not None and data.get("code") == WORKER_LOST[0]:
            call.running = False  # the next worker has its result, or says that it is in doubt
        elif data is not None and span.status != "interrupted":  # or the run's end speaks for it
            yield from self._answer(call, span.error, failed=True)

    def _on_output(self, call: Call, output: Any) -> Iterable[str]:
        if hasattr(output, "goto"):
            return ()  # a Command can hold private keys; its message comes with the node's update
        if field_of(output, "tool_call_id") is None:
            return self._answer(call, output, failed=False)
        failed = field_of(output, "status") == "error"
        return self._answer(call, field_of(output, "content"), failed=failed)

    def _on_updates(self, scope: Scope, updates: Any) -> Iterator[str]:
        """Finds the results of calls that a node has answered by itself."""
        for update in updates.values():
            messages = messages_in(update)
            for message in messages:
                if (call_id := answered_call(message)) is None:
                    continue
                call = self._calls.waiting(call_id, scope)
                if call and call.scope == scope and _is_last(message, call_id, messages):
                    if call.earlier:
                        yield from self.call_appeared(call)
                    yield from self._on_output(call, message)

    def _answer(self, call: Call, output: Any, *, failed: bool) -> Iterable[str]:
        self._calls.remove(call)
        return self.call_answered(call, output, failed=failed)

    def _on_graph(self, phase: str, span: Span) -> Iterable[str]:
        if span.graph is None or span.parent is None:
            return ()
        if phase == "end":
            return self.subagent_ended(span.attached, span.status)
        span.attached = Subagent(
            self._ids.unique("|".join(span.namespace)),
            span.name,
            self._subagent(span.graph.namespace),
            span.parent.attached if span.parent.kind == "tool" else None,
        )
        return self.subagent_started(span.attached)

    def _on_values(self, values: Any) -> Iterable[str]:
        if not isinstance(values, Mapping):
            return ()
        state = {k: v for k, v in values.items() if k not in ("messages", "__interrupt__")}
        before, self._state = self._state, to_json(state)
        return () if before == self._state else self.state_changed(state)


def _caller(span: Span) -> Call | None:
    """The nearest call above a span."""
    above = span.parent
    while above and above.kind != "tool":
        above = above.parent
    return above.attached if above else None


def _is_last(result: Any, call_id: str, messages: list[Any]) -> bool:
    """An update can repeat the whole chat, with an old result for an id that is in use again."""
    for later in reversed(messages):
        if later is result:
            break
        if call_id in call_ids(later):
            return False
    return True
