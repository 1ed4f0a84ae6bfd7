"""Every wire format serves a reply with blocks of any kind."""

import pytest
from emitting.test_blocks import returning
from server.test_safety import client

from anabranch import Message
from anabranch.server import create_app

BLOCKS = [
    {"type": "text", "text": "First."},
    {"type": "image", "url": "https://example.com/a.png"},
    {"type": "hologram", "text": "Not an answer."},
    {"untyped": True},
    {"type": "text", "text": "Last."},
]
REQUESTS = {
    "/ai-sdk/g": {
        "id": "t",
        "messages": [{"id": "u", "role": "user", "parts": [{"type": "text", "text": "hi"}]}],
    },
    "/ag-ui/g": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "u", "role": "user", "content": "hi"}],
    },
    "/runs/stream": {
        "assistant_id": "g",
        "input": {"messages": ["hi"]},
        "stream_mode": ["messages-tuple"],
    },
}


@pytest.mark.anyio
@pytest.mark.parametrize("path", REQUESTS)
async def test_only_text_blocks_stream_as_text(path):
    app = create_app({"g": returning(Message("ai", BLOCKS))})
    async with app.router.lifespan_context(app), client(app) as http:
        body = (await http.post(path, json=REQUESTS[path])).text
    assert body.index("First.") < body.index("Last.")
    assert "error" not in body.lower()
    assert "Not an answer." not in body
