import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from server.test_safety import run

from anabranch.cli import main

AGENTS = """
from typing import TypedDict
import anyio, anabranch, logging, langgraph.graph

class State(TypedDict):
    text: str

async def work(state: State):
    if state["text"] == "wait":
        await anyio.sleep_forever()
    if state["text"] == "fail":
        logging.getLogger("shop").warning("About to fail")
        raise OSError("the till is empty")
    return {"text": state["text"] + "!"}

ours = anabranch.StateGraph(State).add_node(work).add_edge("__start__", "work")
theirs = langgraph.graph.StateGraph(State).add_node(work).add_edge("__start__", "work")

def who(request):
    return request.headers.get("x-user")
"""


@contextmanager
def served(folder, *options):
    command = [sys.executable, "-m", "anabranch", "serve", "agents.py:ours", "agents.py:theirs"]
    command += ["--port=0", "--auth=agents:who", *options]
    env = {**os.environ, "ANABRANCH_API_KEY": "k"}
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as child:
        try:
            greeting, _, url = child.stderr.readline().strip().partition(" at ")
            assert greeting == "Serving ours, theirs"
            if "--no-page" not in options:
                assert child.stderr.readline() == f"Try it in a browser: {url}/\n"
            headers = {"x-api-key": "k", "x-user": "ada"}
            with httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=30) as http:
                yield child, http
        finally:
            child.kill()


def stop_in_mid_run(child, http, graph, number):
    body = {"assistant_id": graph, "input": {"text": "wait"}}
    with http.stream("POST", "/runs/stream", json=body) as reply:
        child.send_signal(number)
        last = reply.read().decode().strip().split("\n\n")[-1]
    assert last.startswith("event: end")
    assert '"status":"interrupted"' in last
    assert (child.wait(), child.stderr.read()) == (0, "")


def test_serves_stops_on_a_signal_and_keeps_threads(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    with served(tmp_path) as (child, http):
        for header in ("x-api-key", "x-user"):
            assert http.get("/info", headers={header: ""}).status_code == 401
        for graph in ("ours", "theirs"):
            assert "hi!" in run(http, "hi", graph, graph).text
        stop_in_mid_run(child, http, "ours", signal.SIGINT)
    with served(tmp_path, "--grace=0.1") as (child, http):
        for graph in ("ours", "theirs"):
            history = http.post(f"/threads/{graph}/history", json={}).json()
            assert history[0]["values"] == {"text": "hi!"}
            assert http.delete(f"/threads/{graph}").is_success
        durable = {"assistant_id": "ours", "input": {"text": "wait"}, "stream_resumable": True}
        with http.stream("POST", "/threads/long/runs/stream", json=durable) as reply:
            stop_in_mid_run(child, http, "theirs", signal.SIGTERM)  # which logs no error
            with pytest.raises(httpx.RemoteProtocolError):  # cut, so that the client comes back
                reply.read()


def test_limits_operators_logs_and_error_text_can_be_asked_for(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    options = "--limit=max_body_bytes=500", "--show-errors", "--log-level=info", "--trust=root"
    with served(tmp_path, *options) as (child, http):
        assert http.get("/metrics").status_code == 403
        assert http.get("/metrics", headers={"x-user": "root"}).status_code == 200
        assert run(http, "x" * 500, "t", "ours").status_code == 413
        assert "the till is empty" in run(http, "fail", "t", "ours").text
        child.send_signal(signal.SIGINT)
        log = child.stderr.read()
    about = r"(?m)^\d{4}-\d\d-\d\dT\S+ \w+ graph=ours thread='t' run=[0-9a-f-]{36} (.*)"
    assert re.findall(about, log) == [
        "Run accepted",
        "About to fail",
        "A run failed",
        "Run ended: error",
    ]


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--host=0.0.0.0", "ANABRANCH_API_KEY"),
        ("--auth=who", "names nothing"),
        ("--trust=root", "needs --auth"),
        ("--limit=runs=3", "max_runs"),
        ("--limit=max_runs=0", "from 1"),
    ],
)
def test_bad_usage_is_refused_before_anything_listens(option, said, capsys, monkeypatch):
    monkeypatch.delenv("ANABRANCH_API_KEY", raising=False)
    assert main(["serve", "absent.py:graph", option]) == 2
    assert said in capsys.readouterr().err


REDIS, POSTGRES = "redis://:hunter2@127.0.0.1:{}/0", "postgresql://ada:hunter2@127.0.0.1:{}/db"


@pytest.mark.parametrize(
    ("arguments", "env", "code", "said"),
    [
        (["ours", "--redis", REDIS], {}, 1, "Redis at 127.0.0.1"),
        (["ours"], {"ANABRANCH_POSTGRES_URL": POSTGRES}, 1, "127.0.0.1"),
        (["ours"], {"ANABRANCH_REDIS_URL": ""}, 2, "is empty"),
        (["ours", "--redis", "http://:hunter2@127.0.0.1:{}"], {}, 2, "malformed"),
        (["ours", "--reddis", REDIS], {}, 2, "unrecognized"),
        (["ours", "--postgres", POSTGRES, "--db=a.db"], {}, 2, "not both"),
        (["ours", "--worker-timeout=nan"], {}, 2, "1 to 3600"),
        (["theirs", "--postgres", POSTGRES], {}, 1, "storage cannot be opened"),
    ],
)
def test_a_store_that_cannot_be_used_is_one_line(tmp_path, arguments, env, code, said):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        port = refusing.getsockname()[1]
        arguments = [argument.format(port) for argument in arguments]
        env = {name: value.format(port) for name, value in env.items()}
        ended, line = fails_to_serve(tmp_path, *arguments, env=env)
    assert ended == code
    assert said in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("extra", "package", "url"), [("redis", "redis", REDIS), ("postgres", "psycopg", POSTGRES)]
)
def test_a_missing_extra_is_named(tmp_path, extra, package, url):
    hiding = f"import sys; sys.modules[{package!r}] = None"
    ended, line = fails_to_serve(tmp_path, "ours", f"--{extra}", url, env={}, first=hiding)
    assert ended == 2
    assert line.endswith(f"pip install 'anabranch[{extra}]'")


def fails_to_serve(folder, graph, *options, env, first=""):
    source = AGENTS if graph == "theirs" else re.sub(", langgraph.graph|theirs = .*", "", AGENTS)
    (folder / "agents.py").write_text(f"{first}\n{source}")
    command = [sys.executable, "-m", "anabranch", "serve", f"agents.py:{graph}", "--port=0"]
    done = subprocess.run(
        [*command, *options], cwd=folder, env=os.environ | env, capture_output=True, timeout=30
    )
    [line] = done.stderr.decode().splitlines()
    return done.returncode, line


def test_the_page_is_served_unless_it_is_turned_off(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    with served(tmp_path) as (_, http), served(tmp_path, "--no-page") as (_, bare):
        assert (http.get("/").status_code, bare.get("/").status_code) == (200, 404)


def test_an_open_page_does_not_trouble_a_shutdown(tmp_path):
    (tmp_path / "agents.py").write_text(AGENTS)
    with served(tmp_path) as (child, http), http.stream("GET", "/page/threads/t/stream") as page:
        child.send_signal(signal.SIGINT)
        assert b'"hello"' in page.read()
        assert (child.wait(), child.stderr.read()) == (0, "")
