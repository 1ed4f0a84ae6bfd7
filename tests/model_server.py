"""A loopback server that replays a model API's event stream."""

import json
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from threading import Event, Thread


def chat_chunk(delta=None, finish_reason=None, usage=None):
    """One chunk of Chat Completions. The one with the usage has no choices."""
    choices = [] if usage else [{"index": 0, "delta": delta or {}, "finish_reason": finish_reason}]
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return {**head, "choices": choices, "usage": usage}


def chat_reply(*words):
    usage = {"prompt_tokens": 5, "completion_tokens": len(words), "total_tokens": 5 + len(words)}
    return [
        chat_chunk({"role": "assistant", "content": None}),
        *(chat_chunk({"content": word}) for word in words),
        chat_chunk(finish_reason="stop"),
        chat_chunk(usage=usage),
    ]


def chat_call(args="", id=None, name=None, index=0):
    """One piece of a tool call."""
    piece = {"index": index, "id": id, "function": {"name": name, "arguments": args}}
    return chat_chunk({"tool_calls": [piece]})


def event(type, **fields):
    """One event of Responses or of Anthropic's Messages."""
    return {"type": type, **fields}


def response_end(status="completed", **fields):
    response = {"id": "resp_1", "status": status, "output": [], **fields}
    return event(f"response.{status}", response=response)


def response_item(stage, index, type, **item):
    return event(f"response.output_item.{stage}", output_index=index, item=event(type, **item))


def responses_reply(*words):
    usage = {"input_tokens": 5, "output_tokens": len(words), "total_tokens": 5 + len(words)}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    part = event("output_text", text="", annotations=[])
    content = [{**part, "text": "".join(words)}]
    message = event("message", id="msg_1", role="assistant", status="completed", content=content)
    return [
        event("response.created", response={"id": "resp_1", "output": []}),
        response_item("added", 0, "message", id="msg_1", role="assistant", content=[]),
        event("response.content_part.added", part=part, **place),
        *(event("response.output_text.delta", delta=w, logprobs=[], **place) for w in words),
        response_item("done", 0, **message),
        response_end(usage=usage, output=[message]),
    ]


def anthropic_block(index, block, *deltas):
    return [
        event("content_block_start", index=index, content_block=block),
        *(event("content_block_delta", index=index, delta=delta) for delta in deltas),
        event("content_block_stop", index=index),
    ]


def anthropic_message(blocks, stop_reason="end_turn", first_usage=None, **last_usage):
    usage = {"input_tokens": 5, "output_tokens": 1, **(first_usage or {})}
    message = event("message", id="msg_1", role="assistant", model="m", content=[], usage=usage)
    return [
        event("message_start", message=message),
        *blocks,
        event("message_delta", delta={"stop_reason": stop_reason}, usage=last_usage),
        event("message_stop"),
    ]


def anthropic_reply(*words):
    deltas = [event("text_delta", text=word) for word in words]
    blocks = anthropic_block(0, event("text", text=""), *deltas)
    return anthropic_message(blocks, output_tokens=len(words))


def anthropic_thinking(*words):
    """Signed reasoning in two pieces, then the words."""
    thinking = anthropic_block(
        0,
        event("thinking", thinking="", signature=""),
        event("thinking_delta", thinking="Let me "),
        event("thinking_delta", thinking="think."),
        event("signature_delta", signature="sig"),
    )
    text = anthropic_block(1, event("text", text=""), *(event("text_delta", text=w) for w in words))
    return anthropic_message([*thinking, *text], input_tokens=5, output_tokens=9)


def langchain_model(api, url, **options):
    """A real LangChain chat model that talks to the server at `url`."""
    options = {"model": "m", "api_key": "none", "max_retries": 0, **options}
    if api == "anthropic":
        from langchain_anthropic import ChatAnthropic

        return ChatAnthropic(base_url=url.removesuffix("/v1"), max_tokens=16, **options)
    from langchain_openai import ChatOpenAI

    responses = api == "responses"
    return ChatOpenAI(base_url=url, stream_usage=True, use_responses_api=responses, **options)


DROP = object()
"""In place of an event: break the connection in the middle of the body."""


class Hold:
    """In place of an event: send no more, and set `closed` when the client hangs up."""

    def __init__(self):
        self.closed = Event()


def frame(event):
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 30

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.reply_to(body)
        if isinstance(reply, int):
            return self.send_error(reply)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        with suppress(ConnectionError):
            self.replay(reply)

    def replay(self, events):
        for event in events:
            if event is DROP:
                return
            if isinstance(event, Hold):
                with suppress(ConnectionError):
                    self.rfile.read(1)
                return event.closed.set()
            data = frame(event)
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *args):
        pass


@contextmanager
def model_server(*replies, requests=None):
    """Gives a base URL that answers with each reply in turn, then repeats the last.

    A reply is a list of events, an HTTP error status, or a function from the request's body to
    either. Bodies are appended to `requests`.
    """
    turns = count()

    def reply_to(body):
        if requests is not None:
            requests.append(body)
        reply = replies[min(next(turns), len(replies) - 1)]
        return reply(body) if callable(reply) else reply

    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.reply_to = reply_to
        thread = Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
            thread.join()
