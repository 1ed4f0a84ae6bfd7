"""Seeded and quick. ANABRANCH_CHAT_SECONDS searches afresh, for that long in each test.

A failure names its seed, which ANABRANCH_CHAT_SEED plays alone. A cut over HTTP or on trio races
with the run, so a seed may need a few tries there.
"""

import os
import random
import time
from functools import partial

import httpx
import pytest
from serving import SERVERS, serving

from conversations.agents import Agent, NestedAgent
from conversations.bridged import BridgedAgent
from conversations.clients import AgUi, AiSdk, LangGraphRoutes, Site
from conversations.player import play

SECONDS = float(os.environ.get("ANABRANCH_CHAT_SECONDS", 0))
SEED = os.environ.get("ANABRANCH_CHAT_SEED")
AGENTS = {"agent": Agent, "subgraph": NestedAgent, "langgraph": BridgedAgent}
CLIENTS = {"routes": LangGraphRoutes, "ag-ui": AgUi, "ai-sdk": AiSdk}

pytestmark = [
    pytest.mark.timeout(SECONDS + 120),
    pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected"),
]


def seeds(name, chats):
    """Each test has its own. They are in a row, and so take the APIs and the servers in turn."""
    if SEED:
        yield int(SEED)
        return
    first, deadline = random.Random(name).randrange(10**6), time.monotonic() + SECONDS
    yield from range(first, first + chats)
    while time.monotonic() < deadline:
        yield random.randrange(10**9)


@pytest.fixture(scope="module")
def sites():
    first, second = Site(), Site()
    with serving(first, SERVERS[0]) as on_asyncio, serving(second, SERVERS[1]) as on_trio:
        yield [(first, on_asyncio), (second, on_trio)]


@pytest.mark.parametrize("agent", AGENTS)
async def test_chats_in_process(agent, request):
    for seed in seeds(request.node.name, 3 if agent == "langgraph" else 6):
        await play(seed, AGENTS[agent])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # the client's; the seed picks the server's
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("agent", AGENTS)
async def test_chats_over_http(agent, client, sites, request):
    for seed in seeds(request.node.name, 2):
        site, url = sites[seed % len(sites)]
        async with httpx.AsyncClient(base_url=url, verify=False, trust_env=False) as http:
            await play(seed, AGENTS[agent], partial(CLIENTS[client], site=site, http=http))
