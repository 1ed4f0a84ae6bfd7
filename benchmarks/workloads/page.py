"""The page in headless Chromium: the longest that its main thread keeps an input waiting."""

import operator
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Annotated, TypedDict

from anyio import sleep
from playwright.sync_api import sync_playwright

from anabranch import START, MessagesState, Send, StateGraph, stream_message
from benchmarks.harness import Workload

TITLE = "The page"
SUBGRAPHS = 200
PROBE = """() => {
  window.longest = 0;
  let last = performance.now();
  setInterval(() => {
    const now = performance.now();
    [longest, last] = [Math.max(longest, now - last), now];
  }, 4);
}"""


class Share(TypedDict):
    tokens: int
    said: Annotated[list, operator.add]


class Team(MessagesState):
    said: Annotated[list, operator.add]


async def speak(tokens):
    async with stream_message() as reply:
        for number in range(tokens):
            await reply.text("tok ")
            if number % 20 == 0:
                await sleep(0)
        await reply.usage(input_tokens=0, output_tokens=tokens)
    return reply.message


async def work(state):
    return {"said": [(await speak(state["tokens"])).text]}


async def answer(state):
    return {"messages": [await speak(int(state["messages"][-1].text))]}


def fan_out(state):
    return [Send("worker", {"tokens": int(state["messages"][-1].text) // SUBGRAPHS})] * SUBGRAPHS


WORKER = StateGraph(Share).add_node(work).add_edge(START, "work").compile()
TEAM = StateGraph(Team).add_node("worker", WORKER).add_conditional_edges(START, fan_out, ["worker"])
ALONE = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")


@contextmanager
def served(graph):
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "anabranch", "serve", f"{__name__}:{graph}", "--port=0"]
        command.append(f"--db={folder}/threads.db")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child:
            try:
                yield child.stderr.readline().split()[-1]
            finally:
                child.terminate()


def longest_wait(graph, size):
    """The longest gap in a 4 ms timer, while the run streams and while a reload replays it."""
    with served(graph) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.wait_for_selector("#message:focus")
        page.keyboard.type(str(size))
        gaps = []
        for act in (partial(page.keyboard.press, "Enter"), partial(page.reload, wait_until="load")):
            act()
            page.evaluate(PROBE)
            page.wait_for_selector("#status[data-status=completed]", timeout=120_000)
            page.wait_for_timeout(300)
            gaps.append(page.evaluate("longest"))
        return int(page.inner_text("#tokens-out").replace(",", "")), max(gaps) * 1000


WORKLOADS = [
    Workload(f"Longest wait for input: {name}", 100_000, partial(longest_wait, graph), {}, "own")
    for name, graph in [("tokens from 200 subgraphs", "TEAM"), ("tokens in one reply", "ALONE")]
]
