"""A real process is killed between two payments, and the chat goes on in this one."""

import multiprocessing
import signal
import sys
from random import Random

import anyio
import pytest

from anabranch.checkpoint import SqliteSaver
from anabranch.history import IN_DOUBT
from conversations.agents import Agent
from conversations.clients import InProcess, Request
from conversations.ledger import Ledger
from conversations.player import Player
from conversations.world import Cut, World

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def pay_and_hang(pipe, path):
    """One payment finishes, and the other hangs once it has taken effect."""

    async def main():
        world = World(Ledger())
        world.begin(Cut("stop", "after effect", 1))
        agent = Agent("chat", world, Random(0), SqliteSaver(path))
        agent.provider.begin(reliable=True)
        agent.provider.script.append(["pay", "pay"])
        message = {"type": "human", "id": "first", "content": "ask99"}
        async with anyio.create_task_group() as group:
            group.start_soon(InProcess(agent).run, Request(message), bool)
            await anyio.to_thread.run_sync(world.reached.wait)
            await anyio.to_thread.run_sync(world.stored_a_result.wait)
            pipe.send(world.ledger)

    anyio.run(main)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_chat_goes_on_after_sigkill(tmp_path):
    path, context = tmp_path / "threads.db", multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=pay_and_hang, args=(theirs, path))
    with ours:
        with theirs:
            process.start()
        try:
            ledger = ours.recv()
        finally:
            process.kill()
            process.join()
    assert process.exitcode == -signal.SIGKILL
    paid, doubtful = sorted(ledger.calls.values(), key=lambda call: not call.finished)

    world = World(ledger)
    with SqliteSaver(path) as store:
        agent = Agent("chat", world, Random(1), store)
        client = InProcess(agent)
        assert (await client.view()).results == {paid.id: paid.finished}
        player = Player(agent, world, [client, client], Random(1))
        await player.step(player.send, plain=True)
        results = (await client.view()).results
    assert (results[paid.id], results[doubtful.id]) == (paid.finished, IN_DOUBT)
    assert (paid.effects, doubtful.effects) == (1, 1)
