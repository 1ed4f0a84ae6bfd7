"""Does the cost per item stay level at ten times the size? And does memory?"""

import statistics
import subprocess
import sys

import anabranch
from benchmarks.graphs import NO_LIMIT, count, loop, single
from benchmarks.harness import measure
from benchmarks.workloads import events, steps, tee


async def write_arguments(state):
    async with anabranch.stream_message() as reply:
        await reply.tool_call('{"text": "', id="call", name="save")
        for _ in range(state["size"] - 2):
            await reply.tool_call("word ")
        await reply.tool_call('"}')


ARGUMENTS = single(anabranch, write_arguments)


async def tool_arguments(size):
    async with ARGUMENTS.stream_events({"size": size}) as run:
        return sum([await count(message.tool_calls) async for message in run.messages])


async def branches(size):
    return size * (await tee.ours(5000, size, paced=False) == 5000)


class Chat(anabranch.MessagesState):
    n: int
    size: int


async def say(state):
    return {"n": state["n"] + 1, "messages": [anabranch.Message("ai", "hello")]}


CHAT = loop(anabranch, say, Chat)


async def messages(size):
    return len((await CHAT.ainvoke({"n": 0, "size": size}, NO_LIMIT))["messages"])


async def list_copies(size):
    """What `messages` may spend on the state's own list: a copy for the reducer to return."""
    held = []
    for _ in range(size):
        held = [*held, anabranch.Message("ai", "hello")]
    return len(held)


GROWTH = {
    "Tokens in a message": (20_000, events.our_tokens),
    "Tool-argument chunks": (20_000, tool_arguments),
    "Branches of a tee": (25, branches),
    "Parallel subgraphs": (1000, steps.our_subgraphs(read_each=True)),
    "Steps": (5000, steps.our_values),
    "Messages under `add_messages`": (300, messages),
    "The same list, only copied": (300, list_copies),
}

SLOW_READER = """
import anyio, typing, anabranch

async def flood(state):
    send = anabranch.get_stream_writer().send
    for n in range(10_000_000):
        await send({"n": n})

async def main():
    builder = anabranch.StateGraph(typing.TypedDict("State", {})).add_node(flood)
    async with builder.add_edge(anabranch.START, "flood").compile().stream_events({}) as run:
        async for item in run.custom:
            if item["n"] % 5000 == 0:
                await anyio.sleep(0.001)
            if item["n"] in (999_999, 9_999_999):
                print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

anyio.run(main)
"""


def measure_growth(rounds):
    rows = {}
    for name, (size, contestant) in GROWTH.items():
        pairs = [(measure(contestant, size), measure(contestant, size * 10)) for _ in range(rounds)]
        small, large = map(statistics.median, zip(*pairs, strict=True))
        rows[name] = {"size": size, "unit": "µs per item", "small": small, "large": large}
    if sys.platform == "linux":
        peaks = subprocess.check_output([sys.executable, "-c", SLOW_READER]).split()
        small, large = (int(kilobytes) / 1024 for kilobytes in peaks)
        row = {"size": 10**6, "unit": "MiB at the peak", "small": small, "large": large}
        rows["Events through a slow reader"] = row
    return rows
