"""`run URL` and `watch URL`."""

import json
import signal
import socket

import anyio
import pytest
from cli.test_cli import cli as cli
from cli.test_cli import last, posix, start
from serving import serving
from support import chain

from anabranch import get_stream_writer, interrupt
from anabranch.client import connect
from anabranch.server import create_app


async def hang(state):
    await get_stream_writer().send("waiting")
    await anyio.sleep_forever()


def fail(state):
    raise ValueError("hush")


GRAPHS = {
    "ask": chain(ask=lambda state: {"log": [interrupt("Sure?")]}).compile(),
    "hang": chain(hang=hang).compile(),
    "fail": chain(fail=fail).compile(),
}


@pytest.fixture(scope="module")
def url():
    with serving(create_app(GRAPHS, api_key="key")) as url:
        yield url


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("ANABRANCH_API_KEY", "key")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_question_at_the_terminal(cli, url, backend):
    code, out, err = cli("run", f"{url}/ask", "--backend", backend, stdin=b"yes\n", terminal=True)
    assert code == 0 and "yes" in out and "? Sure?" in err and "Stored as thread" in err


def test_a_thread_is_watched_and_carried_on(cli, url):
    code, _, err = cli("run", f"{url}/ask", "--thread", "t")
    assert code == 3 and f"anabranch run {url}/ask --thread=t --resume ANSWER" in err
    code, out, err = cli("watch", f"{url}/ask", "--thread", "t")
    assert code == 3 and "ask" in out and "Waiting for an answer: Sure?" in err
    assert cli("run", f"{url}/ask", "--thread", "t", "--resume", "true")[0] == 0
    code, out, _ = cli("watch", f"{url}/ask", "--thread", "t", "--json")
    assert (code, last("values", out)) == (0, {"log": [True]})
    assert cli("replay", "-", stdin=out.encode())[0] == 0


def test_a_served_graph_is_drawn(cli, url):
    assert cli("draw", f"{url}/ask") == (0, GRAPHS["ask"].draw_mermaid(), "")


@posix
def test_ctrl_c_cancels_a_run_but_not_one_that_is_watched(url):
    def press_ctrl_c(process):
        process.send_signal(signal.SIGINT)
        process.communicate()
        assert process.returncode == 130
        return connect(url, "hang", api_key="key").join("c").live

    def until_waiting(process):
        next(line for line in process.stdout if json.loads(line)["method"] == "custom")

    words = f"{url}/hang", "--thread=c", "--json"
    with start("run", *words) as running:
        until_waiting(running)
        with start("watch", *words) as watching:
            until_waiting(watching)
            assert press_ctrl_c(watching)
        assert not press_ctrl_c(running)


@pytest.mark.parametrize(
    ("words", "code", "problem"),
    [
        (["run", "URL/fail"], 1, "failed with ValueError"),
        (["run", "URL/nope"], 1, "Graphs here: ask, hang, fail"),
        (["run", "URL/ask", "--input", '{"x": 1}'], 1, "'x' is not an input"),
        (["run", "URL"], 2, "a graph's name"),
        (["run", "URL/ask", "--db", "x"], 2, "takes no --db"),
        (["run", "URL/ask", "--header", "x"], 2, "a name and a value"),
        (["draw", "URL/nope"], 1, "Graphs here: ask, hang, fail"),
        (["draw", "a.py:b", "--header", "x: y"], 2, "for a graph at a URL"),
        (["watch", "URL/ask"], 2, "--thread ID or --run ID"),
        (["watch", "URL/ask", "--thread", "new"], 1, "has had no run"),
    ],
)
def test_an_error_is_a_plain_line(cli, url, words, code, problem):
    got, _, err = cli(*(word.replace("URL", url) for word in words))
    assert got == code and problem in err and "Traceback" not in err and "hush" not in err


def test_credentials_and_a_closed_port(cli, url, monkeypatch):
    monkeypatch.delenv("ANABRANCH_API_KEY")
    code, _, err = cli("run", f"{url}/ask")
    assert (code, err.count("\n")) == (1, 1) and "API key" in err
    code, _, err = cli("run", f"{url}/ask", "--header", "Authorization: Bearer key")
    assert code == 3 and "Bearer" not in err
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, _, err = cli("run", f"http://127.0.0.1:{unused.getsockname()[1]}/ask")
    assert (code, err.count("\n")) == (1, 1) and "cannot be reached" in err
