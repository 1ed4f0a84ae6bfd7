"""Runs each promise's tests twice: on the graph itself, and on it through `anabranch.client`."""

from contextvars import ContextVar

import pytest
from in_process import URL, in_process

from anabranch import CompiledGraph, ExternalGraph, Graph, SourceError, StreamTransformer
from anabranch.client import RunFailed, connect
from anabranch.server import create_app

ONLY_LOCAL = {
    "It reads a source of parts, and no graph.": """
        a_source_is_closed
        a_subgraph_that_starts_after_the_abort_leaves_no_task
        an_interrupted_source
        the_deltas_of_a_failed_call
    """,
    "A served run goes ahead into the server's log, so no reader holds its nodes back.": """
        a_reader_that_took_one_item_holds_a_flood_to_read_ahead
        a_thread_is_held_too
        a_cancelled_read_is_no_longer_demand
    """,
    "It follows the node's own objects, and a client has copies of them, as JSON.": """
        unopened_projections_let_go_past_keep
        items_that_were_read_are_let_go
        a_stalled_reader_holds_about_max_backlog
        a_reader_dropped_by_break_holds_nothing
        closing_a_reader_releases_its_backlog
        what_nobody_reads_counts_against_one_budget
        deeper_objects_are_shared
    """,
    "It expects sets and whole numbers as keys, which JSON lacks.": """
        snapshots_and_updates_stay_as_they_were
        a_filter_is_the_one_way_to_rewrite_the_output
    """,
    "Its node and its reader must act in the same turn of one event loop.": """
        a_blocking_node_is_joined_and_its_next_emit_raises
        a_graph_called_from_a_thread_pool_stops_before_its_next_step
        a_cancellation_in_the_turn_of_the_item
        only_an_unseen_failure_displaces_a_native_cancellation_while_leaving
    """,
}
"""The tests that cannot apply to a remote graph, by the reason."""

on_the_server = ContextVar("on_the_server", default=False)


class Served(ExternalGraph):
    """Each run gets an app on its own loop, as tests share events with their nodes.

    In place of the `RunFailed` that names an exception, it raises that exception, so that the
    tests can tell who gets it, and when.
    """

    def __init__(self, graph):
        super().__init__(name=graph.name)
        self.failures = failures = []

        class Witness(StreamTransformer):
            routed_methods = ()

            def init(self):
                return {}

            def process(self, event):
                return True

            def fail(self, error):
                failures.append(error)

        self.app = create_app({"graph": graph}, transformers=[Witness])

    async def serve(self, *call):
        on_the_server.set(True)
        try:
            await self.app(*call)
        except BaseExceptionGroup as raised:  # a server lets out what is no `Exception`
            assert raised.subgroup(lambda error: error in self.failures)

    async def produce(self, input, config, feeder):
        async with in_process(self.serve) as (http, _):
            try:
                return await connect(URL, "graph", http_client=http).produce(input, config, feeder)
            except RunFailed as failed:
                error = self.failures[-1]  # a reader gets a StopAsyncIteration as a cause
                assert failed.error_type in (type(error).__name__, "RuntimeError")
                raise error from error.__cause__


def pytest_generate_tests(metafunc):
    name = metafunc.function.__name__.removeprefix("test_")
    is_local = any(name in names.split() for names in ONLY_LOCAL.values())
    metafunc.parametrize("place", ["local"] if is_local else ["local", "remote"], indirect=True)


def pytest_collection_modifyitems(items):
    """The queue for `aprocess` lies behind any source alike, so local runs are enough for it."""
    items[:] = [item for item in items if not _is_remote_and_queued(item)]


def _is_remote_and_queued(item):
    case = getattr(item, "callspec", None)
    return case is not None and case.params.get("place") == "remote" and "aprocess" in case.id


@pytest.fixture(autouse=True)
def place(request, monkeypatch):
    if request.param == "local":
        yield "local"
        return
    served = []

    def through_the_client(name):
        def method(graph, *args, **options):
            if not on_the_server.get():
                served.append(graph := Served(graph))
            return getattr(Graph, name)(graph, *args, **options)

        return method

    for name in ("stream_events", "stream", "ainvoke"):
        monkeypatch.setattr(CompiledGraph, name, through_the_client(name))
    yield "remote"
    assert served, "It runs no graph, so list it in ONLY_LOCAL."


@pytest.fixture
def raises_its(place):
    """`pytest.raises` for a failed reply or subgraph, whose exception a server keeps to itself."""
    if place == "local":
        return pytest.raises
    return lambda *_, **__: pytest.raises(SourceError, match="It failed on the server")
