"""What 0.1.0 stored opens whole and carries on, in each store and in a saver written for it."""

import shutil
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest
from checkpoint.release_samples import TURNS, WINDOW, agent, answer, client, on, one, two_calls
from checkpoint.saver_support import FourMethods
from services import PostgresServer

from anabranch import Command
from anabranch.checkpoint import PostgresSaver, SqliteSaver, check_saver

FIXTURE = Path(__file__).parent / "fixtures" / "v1_release"


@pytest.fixture(scope="module")
def server(require, tmp_path_factory):
    require(PostgresServer.available(), "PostgreSQL is not installed")
    with PostgresServer(tmp_path_factory.mktemp("postgres")) as server:
        server.start()
        yield server


@pytest.fixture(params=["sqlite", "postgres", "third party"])
def saver(request, tmp_path):
    if request.param == "postgres":
        server, name = request.getfixturevalue("server"), f"d{uuid4().hex}"
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        with psycopg.connect(url := f"{server.url}?dbname={name}") as connection:
            connection.execute(FIXTURE.with_suffix(".sql").read_text())
        store = PostgresSaver(url)
    else:
        store = SqliteSaver(shutil.copy(FIXTURE.with_suffix(".sqlite"), tmp_path))
    with store:
        yield FourMethods(store) if request.param == "third party" else store


def said(values):
    return [message.text.removesuffix(" " + "word " * 40) for message in values["messages"]]


async def a_chat_goes_on_and_forks(saver):
    graph = one(answer, saver)
    await graph.ainvoke({"messages": [str(TURNS)]}, on("chat"))
    history = [state async for state in one(answer, saver).aget_state_history(on("chat"))][::-1]
    whole = [text for turn in range(TURNS + 1) for text in (str(turn), f"re: {turn}")]
    assert [said(state.values)[-1] for state in history] == whole
    assert said(history[-1].values) == whole[-WINDOW:]
    joined = await graph.afind_message(on("chat"), history[-1].values["messages"][0].id)
    assert (
        joined["configurable"]["checkpoint_id"]
        == (history[-WINDOW].config["configurable"]["checkpoint_id"])
    )
    await graph.ainvoke({"messages": ["x"]}, history[1].config)
    forked = await one(answer, saver).aget_state(on("chat"))
    assert said(forked.values) == ["0", "re: 0", "x", "re: x"]


async def a_pause_is_answered_twice(saver):
    graph = one(agent(ran := []), saver)
    paused = await graph.aget_state(on("paused"))
    for config, word in (on("paused"), "yes"), (paused.config, "no"):
        output = await graph.ainvoke(Command(resume=word), config)
        assert said(output) == ["hi", "draft of hi", word]
    assert ran == []


async def overlapping_calls_are_known_again(saver):
    graph = one(two_calls(ran := []), saver)
    asked = (await graph.aget_state(on("calls"))).interrupts
    output = await graph.ainvoke(
        Command(resume={q.id: q.value.upper() for q in asked}), on("calls")
    )
    assert (said(output), ran) == (["hi", "DRAFT OF A", "DRAFT OF B"], [])


async def a_served_thread_resumes(saver):
    async with client(saver) as http:
        (found,) = (await http.post("/threads/search", json={"metadata": {"topic": "tea"}})).json()
        assert (found["thread_id"], found["status"]) == ("served", "interrupted")
        body = {"assistant_id": "g", "command": {"resume": "yes"}}
        await http.post("/threads/served/runs/stream", json=body)
        output = (await http.get("/threads/served/state")).json()["values"]
    assert [message["content"] for message in output["messages"]] == ["hi", "draft of hi", "yes"]


async def test_its_threads_carry_on(saver):
    await a_chat_goes_on_and_forks(saver)
    await a_pause_is_answered_twice(saver)
    await overlapping_calls_are_known_again(saver)
    await a_served_thread_resumes(saver)


async def test_a_saver_with_only_its_methods_conforms():
    await check_saver(FourMethods())
