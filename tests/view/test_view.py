import io
import re
import subprocess
import sys
import threading

import anyio
import langgraph.graph
import pytest
from langchain_core.language_models import GenericFakeChatModel
from rich.cells import cell_len
from rich.console import Console
from support import State, chain, parallel

from anabranch import (
    END,
    START,
    MessagesState,
    Send,
    StateGraph,
    StreamChannel,
    StreamTransformer,
    ToolNode,
    get_stream_writer,
    get_tool_writer,
    interrupt,
    stream_message,
)
from anabranch.checkpoint import InMemorySaver
from anabranch.integrations.langgraph import from_langgraph
from anabranch.testing import ScriptedModel, ScriptedReply
from anabranch.view import show, show_sync

HOSTILE = "\x1b]0;x\x07\u202e[red]"


class NoTasks(StreamTransformer):
    def init(self):
        return {}

    def process(self, event):
        return event["method"] != "tasks"


both_renderers = pytest.mark.parametrize("terminal", [True, False])


class Screen(io.StringIO):
    def __init__(self, terminal=False, width=80, environ=()):
        super().__init__()
        self.written = threading.Condition()
        options = {"width": width, "height": 24, "_environ": {"TERM": "xterm", **dict(environ)}}
        self.console = Console(file=self, force_terminal=terminal, **options)

    def flush(self):
        with self.written:
            self.written.notify_all()

    async def shows(self, text):
        def wait():
            with self.written:
                assert self.written.wait_for(lambda: text in self.text, 10), self.text

        await anyio.to_thread.run_sync(wait)

    @property
    def text(self):
        """The last frame and all below it, without styles."""
        return re.sub(r"\x1b\[[\d;?]*[mhl]", "", self.getvalue().rpartition("\x1b[2K")[2])

    async def watch(self, graph, state=None, transformers=()):
        config = {"recursion_limit": 5000, "configurable": {"thread_id": "t"}}
        async with graph.stream_events(state or {}, config, transformers=transformers) as run:
            await show(run, console=self.console)
        return self.text


def saying(*pieces, then=None):
    async def node(state):
        async with stream_message() as reply:
            for piece in pieces:
                await reply.text(piece)
                await anyio.lowlevel.checkpoint()
            reply.usage(1, 2)
            if then:
                await then()

    return node


async def test_controls_are_spelled_out_and_the_rest_is_kept():
    graph = chain(say=saying("a\x1b\x9b\u202e\ud800\r\tb\r\n川")).compile()
    assert "> a\\x1b\\x9b\\u202e\\ud800\\r\tb\n[say] > 川\n" in await Screen().watch(graph)


@both_renderers
async def test_a_value_that_cannot_be_printed_does_not_fail_the_run(terminal):
    class Shy:
        def __repr__(self):
            raise KeyError("no")

    def node(state):
        get_stream_writer()(10**5000)
        get_stream_writer()({Shy(): Shy()})
        return {"n": 10**5000}

    text = await Screen(terminal).watch(chain(node=node).compile())
    assert "n=<unprintable int>" in text and "completed" in text.splitlines()[-1]


@both_renderers
@pytest.mark.parametrize("transformers", [[], [NoTasks]])
async def test_a_nested_run_ends_with_its_whole_answer_and_usage(terminal, transformers):
    graph = chain(agent=chain(write=saying("draft")).compile(), last=saying(*["word\n"] * 60))
    text = await Screen(terminal).watch(graph.compile(), transformers=transformers)
    assert re.search(r"│ └ ✓ write .* draft" if terminal else r"\[agent/write] > draft", text)
    assert text.count("word\n") >= 60
    assert re.search(r"\ncompleted in \S+, 6 tokens \(2 in, 4 out\)\n$", text)


@both_renderers
async def test_untrusted_text_stays_text_and_the_error_propagates(terminal):
    async def node(state):
        get_stream_writer()(HOSTILE)
        await saying(*HOSTILE)(state)
        raise ValueError(HOSTILE)

    screen = Screen(terminal)
    with pytest.raises(ValueError, match="red"):
        await screen.watch(chain(**{HOSTILE: node}).compile(name=HOSTILE))
    assert not set(screen.text) & set("\x1b\x07\u202e")
    assert re.search(r"\nfailed in \S+, 3 tokens", screen.text)
    assert screen.text.endswith("\\x1b]0;x\\x07\\u202e[red]\n")


@both_renderers
async def test_an_unfinished_line_shows_and_a_cancelled_view_closes(terminal):
    screen = Screen(terminal)
    async with anyio.create_task_group() as group:
        group.start_soon(screen.watch, chain(a=saying("Hel", then=anyio.sleep_forever)).compile())
        await screen.shows("Hel")
        group.cancel_scope.cancel()
    assert screen.text.splitlines()[-1].startswith("cancelled in ")


async def test_a_cut_reply_is_told_apart_from_the_next():
    async def node(state):
        with anyio.CancelScope() as scope:

            async def stop():
                scope.cancel()
                await anyio.sleep_forever()

            await saying("Hel", then=stop)(state)
        await saying("Hello")(state)

    text = await Screen().watch(chain(a=node).compile())
    assert "[a] > Hel\n[a] reply cut short: Hel\n[a] > Hello\n" in text


async def test_parallel_replies_lose_no_text_in_a_pipe():
    pieces = {name: [f"{name}{n} " for n in range(200)] + ["川" * 250] for name in "ab"}
    text = await Screen().watch(parallel(**{k: saying(*v) for k, v in pieces.items()}).compile())
    for name, said in pieces.items():
        assert "".join(re.findall(rf"^\[{name}] > (.*)", text, re.M)) == "".join(said)


@pytest.mark.parametrize("width", [80, 20])
async def test_fifty_agents_fit_the_window(width):
    screen, release = Screen(terminal=True, width=width), anyio.Event()
    agent = chain(write=saying("川の流れ" * 40, then=release.wait)).compile()
    builder = StateGraph(State).add_node("agent", agent)
    builder.add_conditional_edges(START, lambda state: [Send("agent", {})] * 50, ["agent"])
    async with anyio.create_task_group() as group:
        group.start_soon(screen.watch, builder.compile())
        await screen.shows("… 30 more")
        lines = screen.text.splitlines()
        release.set()
    assert len(lines) == 22
    assert max(map(cell_len, lines)) <= width


async def test_a_long_loop_shows_its_latest_steps_and_counts_the_rest():
    async def step(state):
        return {"n": state["n"] + 1}

    builder = chain(step=step)
    builder.add_conditional_edges("step", lambda state: "step" if state["n"] < 1000 else END)
    text = await Screen(terminal=True).watch(builder.compile(), {"n": 0})
    assert "980 more:  980 completed" in text
    assert re.search(r"step #1000 .* n=1000\n\nlog=\[], n=1000", text)


async def test_reasoning_tools_and_named_channels_are_shown():
    class Named(StreamTransformer):
        def init(self):
            self.channel = StreamChannel("seen")
            return {"seen": self.channel}

        def process(self, event):
            if event["method"] == "tools":
                self.channel.push(event["params"]["data"]["event"])
            return True

    async def find(what: str):
        await get_tool_writer().send("halfway")
        return "found"

    reply = ScriptedReply(reasoning="Hmm.", tool_calls=[{"name": "find", "args": {"what": "x"}}])
    graph = chain(MessagesState, model=ScriptedModel(reply), tools=ToolNode([find])).compile()
    text = await Screen().watch(graph, {"messages": ["hi"]}, [Named])
    assert "[model] thinking: Hmm.\n" in text
    assert "[tools/find] called with what='x'\n" in text
    assert "[tools/find] progress: halfway\n" in text
    assert "] seen: tool-started\n" in text
    assert re.search(r"\[tools/find] completed in \S+: found\n", text)


@pytest.mark.parametrize("environ", [{}, {"NO_COLOR": "1"}])
async def test_no_color(environ):
    screen = Screen(terminal=True, environ=environ)
    await screen.watch(chain(a=saying("x")).compile())
    assert bool(re.search(r"\x1b\[(\d;)?3\dm", screen.getvalue())) == (not environ)


def test_a_sync_run_takes_its_times_from_the_events():
    class Slow(NoTasks):
        def process(self, event):
            if event["method"] == "tasks" and "result" in event["params"]["data"]:
                event["params"]["timestamp"] += 7_200_000
            return True

    screen = Screen()
    with chain(a=saying("x")).compile().stream_events({}, transformers=[Slow]) as run:
        show_sync(run, console=screen.console)
    assert "[a] > x\n[a] completed in 2h00m\n" in screen.text


async def test_a_hidden_reply_counts_but_is_not_shown():
    async def node(state):
        async with stream_message(hidden=True) as reply:
            await reply.text("secret")
            reply.usage(1, 2)

    text = await Screen().watch(chain(a=node).compile())
    assert "secret" not in text
    assert "3 tokens" in text


@both_renderers
async def test_a_pause_shows_its_question(terminal):
    graph = chain(ask=lambda state: interrupt("Go on?")).compile(checkpointer=InMemorySaver())
    text = await Screen(terminal).watch(graph)
    assert re.search(r"ask.* Go on\?\n+interrupted in ", text)


async def test_a_node_whose_subgraph_stops_at_a_breakpoint_is_not_shown_as_completed():
    inner = chain(write=saying("x")).compile(interrupt_before=["write"])
    text = await Screen().watch(chain(agent=inner).compile(checkpointer=InMemorySaver()))
    assert "[agent] interrupted in " in text


async def test_a_langgraph_graph():
    model = GenericFakeChatModel(messages=iter(["Otters eat fish."]))

    async def write(state):
        return {"messages": [await model.ainvoke("?")]}

    def around(name, action):
        builder = langgraph.graph.StateGraph(langgraph.graph.MessagesState)
        return builder.add_node(name, action).add_edge(START, name).compile()

    graph = from_langgraph(around("agent", around("write", write)))
    text = await Screen().watch(graph, {"messages": ["hi"]})
    assert "[agent/write] > Otters eat fish.\n" in text
    assert text.count("[agent] completed") == 1


def test_without_rich_the_error_names_the_extra():
    code = "import sys; sys.modules['rich'] = None; import anabranch.view"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'anabranch[cli]'" in done.stderr
