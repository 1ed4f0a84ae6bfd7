"""The three model APIs behind one face, so that a test can run on each."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import pytest
from anthropic import Anthropic, AsyncAnthropic
from model_server import anthropic_reply, chat_reply, responses_reply
from openai import AsyncOpenAI, OpenAI

from anabranch.integrations import anthropic, openai


@dataclass
class Api:
    name: str
    module: Any
    resource: str
    request: Any
    reply: Any
    limit: str

    def client(self, url, sync=False):
        kinds = (AsyncOpenAI, OpenAI)
        if self.module is anthropic:
            kinds, url = (AsyncAnthropic, Anthropic), url.removesuffix("/v1")
        return kinds[sync](base_url=url, api_key="none", max_retries=0)

    def call(self, client, way, messages, tools=()):
        resource = attrgetter(self.resource)(client)
        request = {"model": "m", self.limit: 16, **self.request(messages, tools)}
        if way.endswith("raw"):
            return resource.create(stream=True, **request)
        return resource.stream(**request)

    def node(self, url, way="raw", tools=(), **options):
        async def model(state):
            async with self.client(url) as client:
                stream = self.call(client, way, state["messages"], tools)
                if way != "opened helper":
                    return {"messages": [await self.module.relay(stream, **options)]}
                async with stream as opened:
                    return {"messages": [await self.module.relay(opened, **options)]}

        def plain_model(state):
            with self.client(url, sync=True) as client:
                stream = self.call(client, way, state["messages"], tools)
                return {"messages": [self.module.relay_sync(stream, **options)]}

        return plain_model if way.startswith("sync") else model


APIS = [
    Api("chat", openai, "chat.completions", openai.chat_request, chat_reply, "max_tokens"),
    Api(
        "responses",
        openai,
        "responses",
        openai.responses_request,
        responses_reply,
        "max_output_tokens",
    ),
    Api(
        "anthropic",
        anthropic,
        "messages",
        anthropic.messages_request,
        anthropic_reply,
        "max_tokens",
    ),
]


@pytest.fixture
def apis():
    return {api.name: api for api in APIS}


@pytest.fixture(params=APIS, ids=attrgetter("name"))
def api(request):
    return request.param
