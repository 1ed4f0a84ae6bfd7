"""A mock of the three model APIs, in a process of its own, so that its CPU is not counted.

It answers a question with a call of the tool `weather`, and that call's result with text. The
question says how many tokens to send, and how far apart. Connections are kept open.
"""

import asyncio
import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from tests import model_server as wire
from tests.model_server import event

WORD, RESULT = "word ", "Sunny in Oslo"
ARGUMENTS = ['{"', "city", '": "', "Oslo", '"}']
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def question(tokens, gap=0):
    return f"What is the weather in Oslo? Answer in {tokens} tokens, {gap} s apart."


def chat(words, serial):
    events = wire.chat_reply(*words)
    if not words:
        call = wire.chat_call(id=f"call_{serial}", name="weather")
        call["choices"][0]["delta"]["tool_calls"][0]["type"] = "function"
        ending = wire.chat_chunk(finish_reason="tool_calls")
        events[1:-1] = call, *map(wire.chat_call, ARGUMENTS), ending
    return [*(each | {"id": f"chatcmpl-{serial}"} for each in events), b"data: [DONE]\n\n"]


def responses(words, serial):
    place = {"item_id": f"{'msg' if words else 'fc'}_{serial}", "output_index": 0}
    if words:
        text, within = "".join(words), place | {"content_index": 0}
        part = event("output_text", text=text, annotations=[])
        item, blank = event("message", role="assistant", content=[part]), {"content": []}
        middle = [
            event("response.content_part.added", part=part | {"text": ""}, **within),
            *(event("response.output_text.delta", delta=w, logprobs=[], **within) for w in words),
            event("response.output_text.done", text=text, logprobs=[], **within),
            event("response.content_part.done", part=part, **within),
        ]
    else:
        call = {"name": "weather", "arguments": "".join(ARGUMENTS)}
        item, blank = event("function_call", call_id=f"call_{serial}", **call), {"arguments": ""}
        middle = [
            *(event("response.function_call_arguments.delta", delta=a, **place) for a in ARGUMENTS),
            event("response.function_call_arguments.done", **call, **place),
        ]
    item |= {"id": place["item_id"], "status": "completed"}
    head = {"id": f"resp_{serial}", "object": "response", "created_at": 1, "model": "m"}
    head |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    usage = {"input_tokens": 5, "output_tokens": len(words), "total_tokens": 5 + len(words)}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    events = [
        event("response.created", response=head | {"status": "in_progress", "output": []}),
        wire.response_item("added", 0, **item | blank | {"status": "in_progress"}),
        *middle,
        wire.response_item("done", 0, **item),
        wire.response_end(output=[item], usage=usage, **head),
    ]
    return [each | {"sequence_number": n} for n, each in enumerate(events)]


def messages(words, serial):
    if words:
        events = wire.anthropic_reply(*words)
    else:
        call = event("tool_use", id=f"toolu_{serial}", name="weather", input={})
        pieces = [event("input_json_delta", partial_json=piece) for piece in ARGUMENTS]
        block = wire.anthropic_block(0, call, *pieces)
        events = wire.anthropic_message(block, "tool_use", output_tokens=len(pieces))
    events[0]["message"]["id"] = f"msg_{serial}"
    return events


REPLIES = {b"completions": chat, b"responses": responses, b"messages": messages}
SERIALS = count()


async def answer(reader, writer):
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: (\d+)", head)[1]
            text = (await reader.readexactly(int(length))).decode()
            tokens, gap = map(float, re.findall(r"(\d+) tokens, ([\d.]+) s apart", text)[-1])
            body = json.loads(text)
            is_answered = RESULT in str((body.get("input") or body["messages"])[-1])
            reply = REPLIES[re.search(rb"/(\w+)[ ?]", head)[1]]
            events = reply([WORD] * int(tokens) * is_answered, next(SERIALS))
            chunks = [b"%x\r\n%b\r\n" % (len(data), data) for data in map(wire.frame, events)]
            chunks[-1] += b"0\r\n\r\n"
            writer.write(HEAD)
            for chunk in chunks if gap else [b"".join(chunks)]:
                writer.write(chunk)
                await asyncio.sleep(gap)
    writer.close()


async def serve(descriptor):
    await asyncio.start_server(answer, sock=socket.socket(fileno=descriptor))
    await asyncio.to_thread(sys.stdin.read)  # until the parent closes it, or dies


@contextmanager
def provider():
    """Gives the mock's address."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        root, shared = Path(__file__).parent.parent, [listener.fileno()]
        with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, pass_fds=shared):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
