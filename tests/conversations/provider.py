"""The three model APIs behind a mock transport. It checks each request, and replies at random."""

import json
import re
from itertools import count
from typing import NamedTuple

import httpx2
from model_server import (
    anthropic_block,
    anthropic_message,
    chat_call,
    chat_chunk,
    event,
    frame,
    response_end,
    response_item,
)
from provider_rules import RULES, Refused, anthropic_blocks

URL = "http://127.0.0.1/v1"
WORD = re.compile(r"word\d+x")
"""No word is said twice, so each shows what became of the reply that had it."""

_FLAWS = {
    "chat": ["length", "content_filter"],
    "responses": ["max_output_tokens", "content_filter"],
    "anthropic": ["max_tokens", "refusal", "schema_enforcement_failed"],
}


class Draft(NamedTuple):
    """A reply, before it has a format."""

    number: int
    thinks: bool
    words: list
    calls: list
    """Each is an id, a name and the pieces of its arguments."""
    flaw: str | None


class Provider:
    def __init__(self, api, world, chance, *, flawed=True, most_questions=3):
        self.api, self._world, self._chance = api, world, chance
        self._flawed, self._most_questions = flawed, most_questions
        self._numbers = count(len(world.ledger.calls) * 100)  # past those of an earlier process
        self.script = []
        """The tools that the next replies call, in place of a random choice."""
        self.begin()

    def begin(self, *, reliable=False):
        self.requests, self.broke, self._reliable = 0, False, reliable

    def http_client(self):
        return httpx2.AsyncClient(transport=httpx2.MockTransport(self._respond), trust_env=False)

    def _respond(self, request):
        body, ledger = json.loads(request.content), self._world.ledger
        if self._world.dead:
            return httpx2.Response(503)
        try:
            RULES[self.api](body)
        except Refused as refusal:
            ledger.expect(False, "refused", str(refusal))
            return httpx2.Response(400, json={"error": {"message": str(refusal)}})
        ledger.check_request(dict(_results(self.api, body)))
        self.requests += 1
        events = _FORMATS[self.api](self._draft(re.findall(r"ask\d+", json.dumps(body))[-1]))
        if not self._reliable and self._chance.random() < 0.05:
            self.broke = True
            events[self._chance.randrange(len(events) - 2) :] = [None]
        headers = {"content-type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, stream=_Body(events, self._world))

    def _draft(self, turn):
        chance, names, flaw = self._chance, [], None
        if self.script:
            names = self.script.pop(0)
        elif chance.random() < {1: 0.85, 2: 0.35, 3: 0.2}.get(self.requests, 0):
            for _ in range(chance.randint(1, 3)):
                asks = names.count("refund") < self._most_questions and chance.random() < 0.35
                names.append("refund" if asks else "pay")
            if self._flawed and chance.random() < 0.12:
                flaw = chance.choice(_FLAWS[self.api])
        calls = []
        for name in names:
            call = self._world.ledger.new_call(name, turn, flaw and f"its reply ended with {flaw}")
            calls.append((call.id, name, [f'{{"ref": "{call.id}", ', '"amount": 5}']))
        if flaw:
            del calls[-1][2][chance.randint(0, 2) :]
        words = [f"word{next(self._numbers)}x " for _ in range(chance.randint(not names, 3))]
        return Draft(next(self._numbers), chance.random() < 0.4, words, calls, flaw)


class _Body(httpx2.AsyncByteStream):
    """None among the events breaks the connection."""

    def __init__(self, events, world):
        self._events, self._world = events, world

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._events:
            raise StopAsyncIteration
        await self._world.go_past("chunk")
        if (item := self._events.pop(0)) is None:
            raise httpx2.ReadError("The connection broke.")
        return frame(item)


def _results(api, body):
    for item in body["input" if api == "responses" else "messages"]:
        if item.get("role") == "tool":
            yield item["tool_call_id"], str(item["content"])
        elif item.get("type") == "function_call_output":
            yield item["call_id"], str(item["output"])
        elif api == "anthropic":
            for block in anthropic_blocks(item["content"]):
                if block["type"] == "tool_result":
                    yield block["tool_use_id"], str(block.get("content"))


def _chat(draft):
    events = [chat_chunk({"role": "assistant", "content": None})]
    events += [chat_chunk({"reasoning_content": "Hm."})] * draft.thinks
    events += [chat_chunk({"content": word}) for word in draft.words]
    for index, (id, name, pieces) in enumerate(draft.calls):
        events += chat_call("", id, name, index), *(chat_call(p, index=index) for p in pieces)
    reason = draft.flaw or ("tool_calls" if draft.calls else "stop")
    usage = {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 6}
    events += chat_chunk(finish_reason=reason), chat_chunk(usage=usage)
    return [item | {"id": f"chatcmpl-{draft.number}"} for item in events]


def _responses(draft):
    head = {"id": f"resp_{draft.number}", "model": "m", "created_at": 1}
    events, output = [event("response.created", response={**head, "output": []})], []

    def add(item, whole, kind=None, pieces=(), **place):
        index = len(output)
        place |= {"item_id": item["id"], "output_index": index}
        events.append(response_item("added", index, **item))
        events.extend(event(f"response.{kind}.delta", delta=piece, **place) for piece in pieces)
        if kind:
            field = "text" if kind == "output_text" else "arguments"
            events.append(event(f"response.{kind}.done", **{field: "".join(pieces)}, **place))
        output.append(item | whole)
        events.append(response_item("done", index, **output[-1]))

    if draft.thinks:
        add(event("reasoning", id=f"rs_{draft.number}", summary=[]), {"encrypted_content": "Hm."})
    if draft.words:
        text = event("output_text", text="".join(draft.words), annotations=[])
        message = event("message", id=f"msg_{draft.number}", role="assistant", content=[])
        add(message, {"content": [text]}, "output_text", draft.words, content_index=0, logprobs=[])
    for id, name, pieces in draft.calls:
        call = event("function_call", id=f"fc_{id}", call_id=id, name=name, arguments="")
        add(call, {"arguments": "".join(pieces)}, "function_call_arguments", pieces)
    status, details = ("incomplete", {"reason": draft.flaw}) if draft.flaw else ("completed", None)
    return [*events, response_end(status, **head, output=output, incomplete_details=details)]


def _anthropic(draft):
    blocks = []
    if draft.thinks:
        deltas = event("thinking_delta", thinking="Hm."), event("signature_delta", signature="sig")
        blocks.append((event("thinking", thinking="", signature=""), *deltas))
    if draft.words:
        blocks.append((event("text", text=""), *(event("text_delta", text=w) for w in draft.words)))
    for id, name, pieces in draft.calls:
        deltas = [event("input_json_delta", partial_json=piece) for piece in pieces]
        blocks.append((event("tool_use", id=id, name=name, input={}), *deltas))
    events = [item for index, block in enumerate(blocks) for item in anthropic_block(index, *block)]
    reason = draft.flaw or ("tool_use" if draft.calls else "end_turn")
    events = anthropic_message(events, reason, output_tokens=1)
    events[0]["message"]["id"] = f"msg_{draft.number}"
    return events


_FORMATS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}
