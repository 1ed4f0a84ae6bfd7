"""`/metrics`, as Prometheus's own parser reads it."""

import anyio
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving import serving

from anabranch import START, MessagesState, StateGraph, ToolNode, tools_condition
from anabranch.server import create_app
from anabranch.testing import ScriptedModel, ScriptedReply

USAGE = {"input_tokens": 7, "output_tokens": 3}
RUN = {"assistant_id": "desk", "input": {"messages": ["Hello"]}}


def weather():
    """The weather."""
    return "Sunny"


async def hang():
    """Never ends."""
    await anyio.sleep_forever()


def desk(*replies):
    builder = StateGraph(MessagesState).add_node("model", ScriptedModel(*replies))
    builder.add_node(ToolNode([weather, hang])).add_edge(START, "model").add_edge("tools", "model")
    return {"desk": builder.add_conditional_edges("model", tools_condition).compile()}


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("anabranch_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
        if sample.name.startswith("anabranch_")
        and not sample.name.endswith(("_bucket", "_sum", "_created"))
    }


@pytest.mark.parametrize("server", ["uvicorn", "hypercorn"])
def test_runs_tokens_and_calls_are_counted(server):
    graphs = desk(
        ScriptedReply(tool_calls=[{"name": "weather"}, {"name": "made_up"}], usage=USAGE),
        ScriptedReply("Sunny", usage=USAGE),
        ScriptedReply(error=ValueError("No")),
    )
    with serving(create_app(graphs), server) as url, httpx.Client(base_url=url) as client:
        for _ in range(2):
            client.post("/runs/wait", json=RUN)
        counted = samples(client)
    del counted["runs_active", "desk"]  # a run's task may outlast its response
    assert counted == {
        ("runs_total", "desk", "success"): 1,
        ("runs_total", "desk", "error"): 1,
        ("run_seconds_count", "desk"): 2,
        ("first_token_seconds_count", "desk"): 1,
        ("tokens_total", "desk", "input"): 14,
        ("tokens_total", "desk", "output"): 6,
        ("tool_seconds_count", "desk", "completed", "weather"): 1,
        ("tool_seconds_count", "desk", "failed", "other"): 1,
    }


def test_a_run_is_active_until_it_is_stopped():
    graphs = desk(ScriptedReply(tool_calls=[{"name": "hang"}]))
    with serving(create_app(graphs)) as url, httpx.Client(base_url=url) as client:
        thread = client.post("/threads", json={}).json()["thread_id"]
        asked = {**RUN, "stream_mode": ["tools"]}
        with client.stream("POST", f"/threads/{thread}/runs/stream", json=asked) as response:
            lines = response.iter_lines()
            assert any("on_tool_start" in line for line in lines)
            assert samples(client)["runs_active", "desk"] == 1
            client.post(response.headers["content-location"] + "/cancel?wait=1")
            counted = samples(client)
    assert counted["runs_total", "desk", "interrupted"] == 1
    assert counted["tool_seconds_count", "desk", "cancelled", "hang"] == 1


def test_only_the_operator_reads_them():
    app = create_app(desk(), authenticate=lambda r: r.headers.get("who"), trusted=["scraper"])
    with serving(app) as url:
        callers = [{}, {"who": "customer"}, {"who": "scraper"}]
        statuses = [httpx.get(f"{url}/metrics", headers=who).status_code for who in callers]
    assert statuses == [401, 403, 200]
