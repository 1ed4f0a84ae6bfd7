"""What the chat formats share: following a run's replies, tool calls and subagents.

Their clients reject a stream in which something is used before its start or left open,
so this class keeps the books, and a format only says how each step is written.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

from anabranch import Message, ProtocolEvent, StreamMode
from anabranch.recording import to_json
from anabranch.server._formats.chat_calls import Call, Calls, Ids
from anabranch.server._formats.chat_steps import (
    BREAKPOINT,
    Block,
    ChatSteps,
    Question,
    Reply,
    Scope,
    Subagent,
)
from anabranch.server._formats.encoder import Encoder, Ending
from anabranch.server._formats.stored_messages import answered_call, call_ids, field_of, messages_in
from anabranch.server._privacy.tool_errors import FAILURE, is_fixed

_MODES = frozenset(get_args(StreamMode))
_DELTAS = {"text-delta": "text", "reasoning-delta": "reasoning", "tool-call-delta": "args"}
_UNFINISHED = "The call did not finish."


class ChatEncoder(Encoder, ChatSteps):
    def __init__(self, history: Sequence[Message] = ()) -> None:
        self._ids = Ids(message.id for message in history)
        self._calls = Calls(history)
        self._running: dict[tuple[Any, ...], Call] = {}
        self._replies: dict[tuple[Any, ...], Reply] = {}
        self._subagents: dict[Scope, Subagent] = {}
        self._state = "{}"

    def encode(self, event: ProtocolEvent) -> Iterable[str]:
        method, params = event["method"], event["params"]
        scope, data = tuple(params["namespace"]), params["data"]
        if method == "messages":
            return self._on_message(scope, *data)
        if method == "tools":
            return self._on_tool(scope, data)
        if method == "updates":
            return self._on_updates(scope, data) if self._calls else ()
        if method == "values":
            return () if scope else self._on_values(data)
        if method == "lifecycle":
            return self._on_lifecycle(tuple(data["namespace"]), data)
        if method == "custom" or method not in _MODES:
            return self.custom(method.removeprefix("custom:"), data, self._subagent(scope))
        return ()

    def end(self, ending: Ending) -> Iterator[str]:
        while self._replies:
            yield from self._close_reply(self._replies.popitem()[1], whole=False)
        if ending.status in ("failed", "cancelled"):
            for call in self._calls.all():
                if not call.earlier:
                    yield from self._answer(call, _UNFINISHED, failed=True)
        while self._subagents:
            yield from self.subagent_ended(self._subagents.popitem()[1], ending.status)
        asking = self._calls.asking(ending.interrupts)
        questions = [
            Question(item.id, item.value, asking.get(item.id)) for item in ending.interrupts
        ]
        if ending.status == "interrupted" and not questions:
            questions = [Question(BREAKPOINT, None, None)]
        yield from self.run_ended(ending, questions)

    def _subagent(self, scope: Scope) -> str | None:
        subagent = self._subagents.get(scope)
        return subagent.id if subagent else None

    def _on_message(self, scope: Scope, payload: Any, metadata: Any) -> Iterator[str]:
        event, key = payload["event"], (scope, metadata.get("run_id"))
        reply = self._replies.get(key)
        if reply is None:
            if event == "message-start" and payload.get("role", "ai") in ("ai", "assistant"):
                reply_id = self._ids.unique(payload.get("id") or str(key[1]))
                yield from self.reply_started(alone=not self._replies and not self._calls)
                self._replies[key] = Reply(reply_id, scope, self._subagent(scope))
        elif event == "content-block-delta":
            block, name = reply.blocks.get(payload["index"]), _DELTAS.get(payload["delta"]["type"])
            if block and name and (piece := payload["delta"][name]):
                block.empty = False
                yield self.delta(block, piece)
        elif event == "content-block-start":
            yield from self._open_block(reply, payload["index"], payload["content"])
        elif event == "content-block-finish":
            yield from self._finish_block(reply, payload["index"], payload["content"])
        elif event in ("message-finish", "error"):
            yield from self._close_reply(self._replies.pop(key), whole=event != "error")

    def _open_block(self, reply: Reply, index: Any, content: Any) -> Iterable[str]:
        kind, named = content["type"], content.get("id") and content.get("name")
        if kind in ("text", "reasoning"):
            block = Block(f"{reply.id}:{index}", kind, reply)
        elif kind in ("tool_call", "invalid_tool_call") or (kind == "tool_call_chunk" and named):
            call = self._new_call(content.get("id") or reply.id, content.get("name"), reply.scope)
            call.reply = reply.id
            reply.calls.append(call)
            block = Block(call.id, "call", reply, call)
        else:
            return ()  # a call that has no id or name yet is sent whole, at its finish
        reply.blocks[index] = block
        return self.block_started(block)

    def _finish_block(self, reply: Reply, index: Any, content: Any) -> Iterator[str]:
        if index not in reply.blocks:
            yield from self._open_block(reply, index, content)
        if (block := reply.blocks.pop(index, None)) is None:
            return
        whole = content.get("args" if block.call else block.kind)
        if block.call:
            block.call.args = whole
        if block.empty and whole not in (None, ""):
            yield self.delta(block, whole if isinstance(whole, str) else to_json(whole))
        yield from self.block_ended(block)

    def _close_reply(self, reply: Reply, *, whole: bool) -> Iterator[str]:
        for block in reply.blocks.values():
            yield from self.block_ended(block)
        yield from self.reply_ended(reply)
        if not whole:
            for call in set(reply.calls).intersection(self._calls.all()):
                yield from self._answer(call, _UNFINISHED, failed=True)
            yield from self.custom("reply-abandoned", {"messageId": reply.id}, reply.subagent)

    def _new_call(self, call_id: str, name: str | None, scope: Scope) -> Call:
        call = Call(self._calls.ids.unique(call_id), name or "", None, scope, self._subagent(scope))
        self._calls.add(call)
        return call

    def _on_tool(self, scope: Scope, data: Any) -> Iterator[str]:
        event, key = data["event"], (scope, data["tool_call_id"], data.get("run_id"))
        if event == "tool-started":
            call = self._calls.find(data["tool_call_id"], scope, running=False)
            told = call is not None and not call.earlier
            call = call or self._new_call(data["tool_call_id"], data.get("tool_name"), scope)
            call.scope, call.subagent, call.running = scope, self._subagent(scope), True
            call.parent, call.task = self._caller(scope), data.get("task_id")
            self._running[key] = call
            if not told:
                call.args = data.get("input")
                yield from self.call_appeared(call)
                call.earlier = False
        elif (call := self._running.get(key)) is None:
            return
        elif event == "tool-output-delta":
            delta = {"toolCallId": call.id, "delta": data["delta"]}
            yield from self.custom("tool-output-delta", delta, call.subagent)
        elif event == "tool-error":
            if data.get("code") != "interrupted":
                yield from self._answer(self._running.pop(key), data["message"], failed=True)
        else:
            self._running.pop(key).running = False
            yield from self._on_output(call, data.get("output"))

    def _on_output(self, call: Call, output: Any) -> Iterable[str]:
        if hasattr(output, "goto"):
            return ()  # a Command can hold private keys; its message comes with the node's update
        if field_of(output, "tool_call_id") is None:
            return self._answer(call, output, failed=False)
        failed = field_of(output, "status") == "error"
        content = field_of(output, "content")
        hidden = failed and not is_fixed(content)
        return self._answer(call, FAILURE if hidden else content, failed=failed)

    def _on_updates(self, scope: Scope, updates: Any) -> Iterator[str]:
        """Finds the results of calls that a node has answered by itself."""
        for update in updates.values():
            messages = messages_in(update)
            for message in messages:
                if (call_id := answered_call(message)) is None:
                    continue
                call = self._calls.find(call_id, scope, running=False)
                if call and call.scope == scope and _is_last(message, call_id, messages):
                    if call.earlier:
                        yield from self.call_appeared(call)
                    yield from self._on_output(call, message)

    def _answer(self, call: Call, output: Any, *, failed: bool) -> Iterable[str]:
        self._calls.remove(call)
        return self.call_answered(call, output, failed=failed)

    def _caller(self, scope: Scope) -> Call | None:
        enclosing = (self._subagents.get(scope[:depth]) for depth in range(len(scope), 0, -1))
        return next((agent.call for agent in enclosing if agent and agent.call), None)

    def _on_lifecycle(self, scope: Scope, data: Any) -> Iterable[str]:
        if data["event"] != "started":
            ended = self._subagents.pop(scope, None)
            return self.subagent_ended(ended, data["event"]) if ended else ()
        if not scope or scope in self._subagents:
            return ()
        cause = data.get("cause")
        self._subagents[scope] = subagent = Subagent(
            self._ids.unique("|".join(scope)),
            data.get("graph_name") or scope[-1].partition(":")[0],
            self._subagent(scope[:-1]),
            self._calls.find(cause["tool_call_id"], scope[:-1], running=True) if cause else None,
        )
        return self.subagent_started(subagent)

    def _on_values(self, values: Any) -> Iterable[str]:
        if not isinstance(values, Mapping):
            return ()
        state = {k: v for k, v in values.items() if k not in ("messages", "__interrupt__")}
        before, self._state = self._state, to_json(state)
        return () if before == self._state else self.state_changed(state)


def _is_last(result: Any, call_id: str, messages: list[Any]) -> bool:
    """An update can repeat the whole chat, with an old result for an id that is in use again."""
    for later in reversed(messages):
        if later is result:
            break
        if call_id in call_ids(later):
            return False
    return True
