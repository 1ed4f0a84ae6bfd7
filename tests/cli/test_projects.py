"""Projects with a `langgraph.json`, each in its own process, as they change the environment."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from typing import TypedDict

import httpx
import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import StateGraph
from services import PostgresServer

NOTES = """
import os
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, TypedDict
from langgraph.graph import StateGraph
from langgraph_sdk import Auth
from helpers import SIGN

@dataclass
class Context:
    user: str = "default"
    token: str = ""

class State(TypedDict, total=False):
    note: str
    out: Any

async def remember(state, runtime):
    shelf = ("notes", runtime.context.user)
    await runtime.store.aput(shelf, state["note"], {"text": state["note"], "other": "zzzz"})
    found = await runtime.store.asearch(shelf, query="z")
    return {"out": [os.environ["GREETING"] + SIGN, runtime.context.user, [x.key for x in found]]}

def build(node):
    return StateGraph(State, context_schema=Context).add_node("n", node).add_edge("__start__", "n")

graph = build(remember).compile()
opened = []

def plain():
    return build(lambda state: {"out": "plain"})

async def waited(config):
    graph = build(lambda state: {"out": config["configurable"]["user"]}).compile()
    return graph.with_config(config)

@contextmanager
def held(runtime):
    yield build(lambda state: {"out": runtime.execution_runtime.context.user})

@asynccontextmanager
async def session(config):
    opened.append(config)
    yield build(lambda state: {"out": len(opened)}).compile()
    opened.pop()

async def embed(texts):
    return [[text.count("z") + 0.1, 1.0] for text in texts]

auth = Auth()

@auth.authenticate
async def authenticate(authorization):
    return authorization

def fixed(identity):
    return {"user": identity, "token": "sk-secret"}
"""
AT = "./src/notes/graph.py"
FACTORIES = {name: f"{AT}:{name}" for name in ("plain", "waited", "held", "session")}
INDEX = {"index": {"dims": 2, "embed": f"{AT}:embed", "fields": ["text"]}}


@pytest.fixture
def project(tmp_path):
    files = {"src/notes/__init__.py": "", AT: NOTES, "lib/helpers.py": "SIGN = '!'"}
    for name, text in {**files, ".env": "\ufeffGREETING='Hé'\r\n"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(text.encode())

    def write(**keys):
        usual = {"dependencies": [".", "./lib", "langchain"], "env": ".env"}
        keys = {"graphs": {"agent": {"path": f"{AT}:graph"}}, **usual, **keys}
        text = json.dumps(keys, indent=1).replace("\n", "\r\n")
        (tmp_path / "langgraph.json").write_bytes(text.encode("utf-8-sig"))
        return tmp_path

    return write


def start(folder, *words):
    command = [sys.executable, "-m", "anabranch", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=folder, encoding="utf-8", **pipes)


def finish(folder, *words):
    with start(folder, *words) as child:
        try:
            out, err = child.communicate(timeout=40)
        finally:
            child.kill()
    return child.returncode, out, err


@contextmanager
def served(folder, *words):
    with start(folder, "serve", "--port=0", "--no-page", *words) as child:
        try:
            greeting, _, url = child.stderr.readline().strip().partition(" at ")
            assert greeting.startswith("Serving"), greeting + child.stderr.read()
            with httpx.Client(base_url=url, trust_env=False, timeout=30) as http:
                http.headers["authorization"] = "ada"
                yield http
            child.terminate()
            assert (child.wait(), child.stderr.read()) == (0, "")
        finally:
            child.kill()


def out(http, graph, note="", **body):
    body = {"assistant_id": graph, "input": {"note": note}, **body}
    http.post(f"/threads/{graph}/runs/stream", json=body).raise_for_status()
    return http.get(f"/threads/{graph}/state").json()["values"]["out"]


def test_a_project_is_served_and_its_store_lasts(project):
    graphs = {"agent": f"{AT}:graph", **FACTORIES}
    folder = project(graphs=graphs, store=INDEX, auth={"path": f"{AT}:auth"})
    with served(folder, f"--fix-context={AT}:fixed") as http:
        assert http.get("/info", headers={"authorization": ""}).status_code == 401
        assert out(http, "agent", "zz", context={"user": "bob"}) == ["Hé!", "ada", ["zz"]]
        assert [out(http, name) for name in FACTORIES] == ["plain", "ada", "ada", 1]
        assert out(http, "session") == 1
    assert not any(b"sk-secret" in file.read_bytes() for file in folder.glob("*.db*"))
    with served(folder, "agent", f"also={AT}:graph") as http:
        assert http.get("/info").json()["graphs"] == ["agent", "also"]
        assert out(http, "also", "a", context={"user": "ada"})[2] == ["zz", "a"]


def test_adopt(project):
    folder = project(auth={"path": f"{AT}:auth"})
    with SqliteSaver.from_conn_string(str(folder / "old.db")) as old:
        builder = StateGraph(TypedDict("State", {"note": str})).add_node("n", lambda state: None)
        thread = {"configurable": {"thread_id": "early", "user": "ada"}}
        builder.add_edge("__start__", "n").compile(old).invoke({"note": "first"}, thread)
    adopted = finish(folder, "adopt", "--from=old.db", "--owner-key=user")
    assert adopted == (0, "", "Threads adopted by agent: 1.\n")
    with served(folder) as http:
        assert http.get("/threads/early").json()["values"]["note"] == "first"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_threads_and_the_store_are_in_postgres(project, require, tmp_path):
    require(PostgresServer.available(), "PostgreSQL is not installed")
    folder = project()
    with PostgresServer(tmp_path) as postgres:
        with served(folder, f"--postgres={postgres.url}") as http:
            out(http, "agent", "one")
        with served(folder, f"--postgres={postgres.url}") as http:
            assert http.get("/threads/agent/state").json()["values"]["note"] == "one"
            [item] = http.post("/store/items/search", json={}).json()["items"]
            assert (item["namespace"], item["key"]) == (["notes", "default"], "one")
    assert not list(folder.glob("*.db"))


def test_run_finds_a_project_from_elsewhere_and_reports_other_keys(project):
    folder = project(env={"GREETING": "Yo"}, ui={"a": "./ui.tsx"}, python_version="3.11")
    words = ["../langgraph.json", "--json", '--input={"note": "n"}', '--context={"user": "eve"}']
    code, printed, err = finish(folder / "lib", "run", *words, "--backend=trio")
    assert err == "anabranch: ../langgraph.json: `ui` is not supported, and has no effect.\n"
    assert (code, '["Yo!","eve",["n"]]' in printed) == (0, True)


@pytest.mark.parametrize(
    ("keys", "words", "problem"),
    [
        ({"auth": {}}, [], "`auth.path` must be a string"),
        ({"auth": "auth.py:auth"}, [], "`auth` must be an object"),
        ({"auth": {"path": "./gone.py:auth"}}, [], "no file gone.py"),
        ({"auth": {"path": "os:getcwd"}, "graphs": {"a": f"{AT}:graph"}}, [], "langgraph_sdk.Auth"),
        ({"auth": {"path": "a:b"}}, ["--auth=c:d"], "--auth cannot replace"),
        ({"http": {"app": "./web.py:app"}}, [], "`http.app` is not supported"),
        ({"graphs": {}}, [], "names no graphs"),
        ({"env": {"A": 1}}, [], "`env.A` must be a string"),
        ({"dependencies": ["./gone"]}, [], "no dependency ./gone"),
        ({}, ["other"], "has no graph 'other'"),
    ],
)
def test_the_server_does_not_start(project, keys, words, problem):
    code, _, err = finish(project(**keys), "serve", "--port=0", *words)
    assert (code, problem in err, err.count("\n")) == (2, True, 1), err
