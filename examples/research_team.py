"""A supervisor sends parallel agents to search a folder of text files, and all of it streams.

    python examples/research_team.py "What happens to a slow reader?" [FOLDER]

With no options an offline stand-in for a model quotes the passages found. With `--base-url`
and `--model`, an OpenAI-compatible server answers from them (key: OPENAI_API_KEY).
"""

import argparse
import math
import operator
import os
import re
import sys
import textwrap
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict

import anyio

from anabranch import (
    START,
    Send,
    StateGraph,
    StreamChannel,
    StreamTransformer,
    get_stream_writer,
    stream_message,
)

DOCS = Path(__file__).resolve().parent.parent / "docs"
AGENTS = 3
COMMON_WORDS = set(
    re.findall(
        r"\w+", "a an and are can do does for happens how i in is it of on the to what when why"
    )
)


# Search


class Passage(NamedTuple):
    score: float
    file: str
    text: str


def terms(text):
    """The words of a text, and its pairs of neighbouring words."""
    words = re.findall(r"\w+", text.casefold())
    stems = [word.removesuffix("s") for word in words if word not in COMMON_WORDS]
    return {*stems, *pairwise(stems)}


def as_prose(markdown):
    """A link as its text, a list item without its dash, and a table row as `first cell: second`."""
    text = re.sub(r"\[([^]]*)]\([^)]*\)", r"\1", markdown).replace("**", "").removeprefix("- ")
    if not text.startswith("|"):
        return text
    return ": ".join(text.partition("\n")[0].strip("| ").split(" | ")[:2])


def best_passages(question, paragraphs, count):
    """Rank (file, text) pairs by the question's words in them. Rare words count for more."""
    wanted = terms(question)
    hits = [(file, text, wanted & terms(text)) for file, text in paragraphs]
    spread = Counter(word for *_, found in hits for word in found)
    passages = [
        Passage(sum(math.log(1 + len(hits) / spread[word]) for word in found), file, text)
        for file, text, found in hits
        if found
    ]
    return sorted(passages, reverse=True)[:count]


# Models


async def offline_model(question, passages):
    async with stream_message() as reply:
        for passage in passages:
            for word in re.findall(r"\S+\s*", f"[{passage.file}] {passage.text}\n"):
                await reply.text(word)
                await anyio.sleep(0.02)  # about the pace of a quick model
    return reply.message


async def served_model(question, passages, base_url, model):
    from openai import AsyncOpenAI

    from anabranch.integrations.openai import relay

    sources = "\n\n".join(f"[{passage.file}] {passage.text}" for passage in passages)
    prompt = f"{sources}\n\nFrom these passages alone, answer briefly: {question}"
    key = os.environ.get("OPENAI_API_KEY", "none")
    async with AsyncOpenAI(base_url=base_url, api_key=key) as client:
        return await relay(
            client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": prompt}],
                max_completion_tokens=120,
                stream=True,
                stream_options={"include_usage": True},
            )
        )


async def answer(question, passages, config):
    if not passages:
        async with stream_message() as reply:
            await reply.text("Nothing here matches the question.")
        return reply.message.text
    server = config["configurable"].get("server")
    model = (
        served_model(question, passages, *server) if server else offline_model(question, passages)
    )
    return (await model).text


# One agent


class Assignment(TypedDict):
    question: str
    folder: str
    files: list[str]
    passages: list[Passage]
    findings: list[str]


class Findings(TypedDict):
    passages: list[Passage]
    findings: list[str]


def search(state):
    """A plain function, so its file reads run in a thread."""
    progress = get_stream_writer()
    paragraphs = []
    for file in state["files"]:
        try:
            text = Path(state["folder"], file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            progress(f"skipped {file}, which cannot be read as UTF-8: {error}")
            continue
        prose = re.sub(r"(?s)```.*?```", "", text)
        for paragraph in re.split(r"\n\s*\n|\n(?=[-|] )", prose):
            if not paragraph.startswith("#") and paragraph.count(" | ") < 3:  # no wide tables
                paragraphs.append((file, textwrap.shorten(as_prose(paragraph), 400)))
    passages = best_passages(state["question"], paragraphs, count=1)
    progress(f"searched {len(paragraphs)} passages in {len(state['files'])} files")
    return {"passages": passages}


async def report(state, config):
    return {"findings": [await answer(state["question"], state["passages"], config)]}


agent = (
    StateGraph(Assignment, output_schema=Findings)
    .add_node(search)
    .add_node(report)
    .add_edge(START, "search")
    .add_edge("search", "report")
    .compile(name="agent")
)


# The team


class Research(TypedDict, total=False):
    question: str
    folder: str
    files: list[str]
    passages: Annotated[list[Passage], operator.add]
    findings: Annotated[list[str], operator.add]
    answer: str


def supervisor(state, config):
    folder = Path(state.get("folder", DOCS))
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in (".md", ".rst", ".txt"))
    files = sorted(str(path.relative_to(folder)) for path in paths if path.is_file())
    if not files:
        raise FileNotFoundError(f"There are no .md, .rst or .txt files in {folder}.")
    server = config["configurable"].get("server")
    model = server[1] if server else "offline stand-in"
    get_stream_writer()(f"model: {model}; {len(files)} files, {min(AGENTS, len(files))} agents")
    return {"folder": str(folder), "files": files}


def fan_out(state):
    shares = (state["files"][start::AGENTS] for start in range(AGENTS))
    task = {"question": state["question"], "folder": state["folder"]}
    return [Send("agent", {**task, "files": files}) for files in shares if files]


async def conclude(state, config):
    best = sorted(state["passages"], reverse=True)[:1]
    return {"answer": await answer(state["question"], best, config)}


team = (
    StateGraph(Research)
    .add_node(supervisor)
    .add_node(agent)
    .add_node(conclude)
    .add_edge(START, "supervisor")
    .add_conditional_edges("supervisor", fan_out, ["agent"])
    .add_edge("agent", "conclude")
    .compile(name="research team")
)


# Watching it


class Tally(StreamTransformer):
    """Gathers progress from every depth, and counts the events of each kind."""

    def init(self):
        self.progress = StreamChannel()
        self.counts = Counter()
        return {"progress": self.progress, "counts": self.counts}

    def process(self, event):
        self.counts[event["method"]] += 1
        if event["method"] == "custom":
            self.progress.push((event["params"]["namespace"], event["params"]["data"]))
        return True


class Screen:
    """Prints each speaker's text a line at a time, so that parallel agents stay readable."""

    def __init__(self):
        self.names = {(): "supervisor"}
        self.pending = defaultdict(str)

    def say(self, namespace, line):
        name = self.names.setdefault(tuple(namespace), f"agent {len(self.names)}")
        text = "".join(c if c.isprintable() else " " for c in line)  # no escape codes
        print(f"{name:>10} | {text}", flush=True)

    def write(self, namespace, text):
        *lines, rest = (self.pending[tuple(namespace)] + text).split("\n")
        if len(rest) > 64:
            line, _, rest = rest.rstrip(" ").rpartition(" ")
            lines.append(line)
            rest += " " * text.endswith(" ")
        self.pending[tuple(namespace)] = rest
        for line in filter(str.strip, lines):
            self.say(namespace, line)

    def flush(self):
        for namespace in list(self.pending):
            self.write(namespace, "\n")


async def show_progress(run, screen):
    async for namespace, text in run.extensions["progress"]:
        screen.say(namespace, f"({text})")


async def write_log(tokens, log):
    async for batch in tokens.batches():
        await log.writelines(f"{token.message_id}\t{token.text!r}\n" for token in batch)


async def main(args):
    server = (args.base_url, args.model) if args.model else None
    print(f"Model: {args.model or 'offline stand-in, which only quotes the passages found'}\n")
    screen = Screen()
    state = {"question": args.question, "folder": str(args.folder)}
    config = {"configurable": {"server": server}}
    async with (
        await anyio.open_file(args.log, "w", encoding="utf-8") as log,
        team.stream_events(state, config, transformers=[Tally]) as run,
        anyio.create_task_group() as readers,
    ):
        for_screen, for_log = run.tokens.tee(2)
        readers.start_soon(show_progress, run, screen)
        readers.start_soon(write_log, for_log, log)
        async for token in for_screen:
            if not token.namespace and () not in screen.pending:
                screen.flush()  # the agents have finished, and the supervisor concludes
            screen.write(token.namespace, token.text)
        screen.flush()
    counts = ", ".join(f"{count} {method}" for method, count in run.extensions["counts"].items())
    print(f"\nEvents: {counts}.\nTokens are logged in {args.log}.")
    if server:
        print(f"Usage: {(await run.usage)['total_tokens']} tokens.")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", nargs="?", default="What happens to a slow reader?")
    parser.add_argument("folder", nargs="?", type=Path, default=DOCS)
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    parser.add_argument("--base-url", help="an OpenAI-compatible server, ending in /v1")
    parser.add_argument("--model")
    parser.add_argument("--log", default="research.log", help="where to log the tokens")
    args = parser.parse_args()
    if bool(args.base_url) != bool(args.model):
        parser.error("--base-url and --model go together")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    try:
        anyio.run(main, arguments, backend=arguments.backend)
    except* Exception as failures:  # every reader gets the run's error: report it once
        sys.exit(f"{type(failures.exceptions[0]).__name__}: {failures.exceptions[0]}")
