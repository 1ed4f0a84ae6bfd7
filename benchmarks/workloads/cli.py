"""The whole command, in wall time: drawing tokens, against printing them with `--json`."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from typing import TypedDict

from anabranch import START, StateGraph, stream_message
from benchmarks.harness import Workload

TITLE = "The command line"
JSON = "--json"


class Size(TypedDict):
    size: int


async def speak(state):
    async with stream_message() as reply:
        for _ in range(state["size"]):
            await reply.text("tok ")


GRAPH = StateGraph(Size).add_node(speak).add_edge(START, "speak").compile()


def printed(open_ends, options, size):
    reading, writing = open_ends()
    command = [sys.executable, "-m", "anabranch", "run", f"{__name__}:GRAPH", *options]
    command += ["--input", json.dumps({"size": size})]
    screen = {**os.environ, "TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
    output = bytearray()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=writing, env=screen) as child:
        os.close(writing)
        with suppress(OSError):  # how a pty ends on Linux
            while chunk := os.read(reading, 1 << 16):
                output += chunk
    os.close(reading)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return bytes(output)


def drawn(open_ends, size):
    # On a terminal the frames repeat tokens, so count those of the answer below the last one.
    below_frames = printed(open_ends, [], size).rpartition(b"\r\n\r\ntok ")
    return (below_frames[1] + below_frames[2]).count(b"tok ")


def as_json(open_ends, size):
    return printed(open_ends, [JSON], size).count(b'"text-delta"')


WORKLOADS = [
    Workload(
        f"Tokens shown {where}",
        100_000,
        partial(drawn, open_ends),
        {JSON: partial(as_json, open_ends)},
        "wall",
        {JSON: 0.5},
    )
    for where, open_ends in [("on a terminal", os.openpty), ("through a pipe", os.pipe)]
]
