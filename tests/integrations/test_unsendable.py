"""A file that an API has no form for does not end its chat."""

import json

import pytest

from anabranch import Message
from anabranch.integrations.anthropic import messages_request
from anabranch.integrations.openai import chat_request, responses_request

CLIP = {"type": "video", "base64": "AAAA", "mime_type": "video/mp4", "filename": "clip.mp4"}
ASKED = Message("ai", tool_calls=[{"id": "c", "name": "film", "args": {}}])
each_api = pytest.mark.parametrize("build", [chat_request, responses_request, messages_request])


@each_api
def test_the_user_who_has_just_sent_it_is_told(build):
    with pytest.raises(ValueError, match=r"Cannot send the video 'clip\.mp4'"):
        build([Message("human", [CLIP])])


@each_api
@pytest.mark.parametrize(
    "chat",
    [
        [Message("human", [CLIP]), "Then never mind."],
        ["Film it.", ASKED, Message("tool", [CLIP], tool_call_id="c")],
    ],
    ids=["earlier", "result"],
)
def test_otherwise_the_model_is_told(build, chat):
    sent = json.dumps(build(chat))
    assert "A file was left out. Cannot send the video 'clip.mp4'" in sent
    assert "AAAA" not in sent
