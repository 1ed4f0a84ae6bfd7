"""`connect`, and the graph that it gives."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, Literal, Self

import httpx2

from anabranch import (
    CheckpointError,
    ExternalGraph,
    GraphOutline,
    PartFeeder,
    RunConfig,
    StateSnapshot,
)
from anabranch._wire.naming import LATEST
from anabranch._wire.snapshots import read_outline, read_snapshot
from anabranch._wire.states import Held, StateUnpacker
from anabranch.client._description import GraphDescription, read_description
from anabranch.client._errors import BadReply, Refused, decoding
from anabranch.client._following import Follower
from anabranch.client._holdings import Holdings
from anabranch.client._http import Server, Session, segment
from anabranch.client._requests import as_body, input_fields, plain_config, setting, thread_path
from anabranch.client._run import RemoteRun


def connect(
    url: str,
    name: str,
    *,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    http_client: httpx2.AsyncClient | None = None,
    timeout: float = 30.0,
    reconnect_for: float = 60.0,
    max_bytes: int = 128 * 2**20,
) -> RemoteGraph:
    """Get a served graph, with the interface of a local one. Nothing is sent until it is used.

    ```python
    agent = connect("http://127.0.0.1:8000", "agent")
    ```

    Args:
        url: The server's address, with its prefix if the app is mounted under one.
        name: The name under which the graph is served.
        api_key: The server's API key.
        headers: Sent with each request, as for a user's token. Redirects are not followed.
        http_client: A client of your own, for kept connections, certificates or refreshed tokens.
            You close it. By default, each run has connections of its own.
        timeout: Seconds that the server may be silent. Keep it above the server's `heartbeat`.
        reconnect_for: Seconds for which a broken stream is tried again.
        max_bytes: The most that one event or answer may be.

    Raises:
        ValueError: The address, the name, a header or a number cannot be used.
        TypeError: `http_client` is not an `httpx2.AsyncClient`, which it must be in sync code too.
    """
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host or re.search("[?#]", str(url)):
        raise ValueError("connect() takes a server's address, such as http://127.0.0.1:8000.")
    if not (isinstance(name, str) and name):
        raise ValueError(f"connect() takes the name of a served graph, not {name!r}.")
    if not isinstance(http_client, httpx2.AsyncClient | None):
        raise TypeError("http_client= takes an httpx2.AsyncClient, in sync code too.")
    if not (timeout > 0 and reconnect_for >= 0 and max_bytes > 0):
        raise ValueError("timeout and max_bytes are above 0, and reconnect_for is 0 or more.")
    sent = {**(headers or {}), **({} if api_key is None else {"x-api-key": api_key})}
    for header, value in sent.items():  # httpx would quote a bad one, secret and all
        if not (re.fullmatch(r"[\w.-]+", header, re.ASCII) and re.fullmatch(_HEADER_VALUE, value)):
            raise ValueError(f"The header {header!r} must be printable ASCII, on one line.")
    server = Server(
        url=address,
        headers=sent,
        http_client=http_client,
        timeout=timeout,
        reconnect_for=reconnect_for,
        max_bytes=max_bytes,
    )
    return RemoteGraph(server, name)


_HEADER_VALUE = r"[!-~]([ -~]*[!-~])?"


class RemoteGraph(ExternalGraph[dict[str, Any]]):
    """A `Graph` that a server runs. `connect` makes one.

    It streams, pauses and stores threads as any `Graph` does, and has the methods below as well.
    Any number of runs, threads and event loops can share one.
    """

    name: str

    def __init__(self, server: Server, name: str) -> None:
        super().__init__(name=name)
        self._server = server
        self._holdings = Holdings()
        self._own_context: Any = None
        self._breakpoints: dict[str, Any] = {}
        self._has_threads = True

    def __repr__(self) -> str:
        return f"<RemoteGraph {self.name!r} at {self._server}>"

    @property
    def storage(self) -> Literal["none", "memory", "lasting"]:
        """`lasting`, since the server has the threads. After `without_threads`, `none`."""
        return "lasting" if self._has_threads else "none"

    def without_threads(self) -> Self:
        changed = copy(self)
        changed._has_threads = False
        return changed

    def with_context(self, context: Any) -> Self:
        """A copy whose runs send this context. That of a calling graph is never sent."""
        changed = super().with_context(context)
        if context is not None:
            changed._own_context = context
        return changed

    def with_breakpoints(self, before: Any = None, after: Any = None) -> Self:
        """A copy whose runs pause at these nodes. The server checks the names as a run starts."""
        if not (before or after):
            return self
        changed, given = copy(self), {"interrupt_before": before, "interrupt_after": after}
        changed._breakpoints = self._breakpoints | {k: v for k, v in given.items() if v}
        return changed

    # Runs

    async def produce(self, input: Any, config: Any, feeder: PartFeeder) -> None:
        thread_id, at = setting(config, "thread_id"), setting(config, "checkpoint_id")
        thread = thread_path(thread_id if self._has_threads else None)
        async with self._server.session() as session:
            if not self._has_threads:
                input = await self._own_keys(session, input)
            fields = {
                "assistant_id": self.name,
                **input_fields(input),
                "config": plain_config(config or {}),
                "context": self._own_context,
                "checkpoint_id": at if self._has_threads else None,
                "stream_mode": sorted(feeder.modes),
                **self._breakpoints,
            }
            # With no thread, the history is in the input, and need not come back.
            held = self._holdings.of(thread) if thread else Held(input)
            follower = Follower(session, thread, feeder, held)
            try:
                await follower.own(lambda key: as_body(key=key, **fields))
            finally:
                if thread and (state := follower.reader.entries.output) is not None:
                    self._holdings.keep(thread, state)

    async def _own_keys(self, session: Session, input: Any) -> Any:
        """As a node it is handed its caller's whole state, of which the rest stays here."""
        if not isinstance(input, Mapping):
            return input
        about = await session.call("GET", f"/assistants/{segment(self.name)}/keys")
        with decoding():
            keys = about["input_keys"]
            return {key: value for key, value in input.items() if keys is None or key in keys}

    async def ajoin(self, thread_id: str | None = None, run_id: str | None = None) -> RemoteRun:
        """Find a run on the server, whichever client began it, to watch it or to cancel it.

        Args:
            thread_id: The thread. Alone, it finds the run that the thread has now, or had last.
            run_id: A particular run of that thread. Alone, it finds a run that has no thread.

        Raises:
            Refused: The server's event log has no such run, or it is another graph's.
            TypeError: Neither id is given.
        """
        if not (isinstance(thread_id, str | None) and (thread_id or run_id)):
            raise TypeError("join() takes the id of a thread, of a run, or both.")
        thread = thread_path(thread_id)
        path = f"{thread}/runs/{segment(run_id or LATEST)}"
        about = await self._server.call("GET", path, graph=self.name)
        return RemoteRun(self._server, thread, about)

    def join(self, thread_id: str | None = None, run_id: str | None = None) -> RemoteRun:
        """`ajoin`, for sync code."""
        return self.run_sync(self.ajoin, thread_id, run_id)

    # How it is built

    async def _about(self, subject: str) -> Any:
        return await self._server.call("GET", f"/assistants/{segment(self.name)}/{subject}")

    async def adescribe(self) -> GraphDescription:
        """Ask the server for the graph's input keys, output keys and schemas.

        The properties, such as `input_keys`, make no request, and so are None on a remote graph.
        """
        about = await self._about("description")
        with decoding():
            return read_description(about)

    def describe(self) -> GraphDescription:
        """`adescribe`, for sync code."""
        return self.run_sync(self.adescribe)

    async def adraw_mermaid(self) -> str:
        """The served graph as a Mermaid flowchart. Only the operator may read it.

        Raises:
            NotImplementedError: The served graph's engine cannot draw.
        """
        if not isinstance(chart := await self._about("mermaid"), str):
            raise NotImplementedError(f"The server cannot draw the graph {self.name!r}.")
        return chart

    def draw_mermaid(self) -> str:
        """`adraw_mermaid`, for sync code."""
        return self.run_sync(self.adraw_mermaid)

    async def aoutline(self) -> GraphOutline:
        """The served graph's nodes, edges and subgraphs. Only the operator may read them."""
        about = await self._about("outline")
        with decoding():
            return read_outline(about)

    def outline(self) -> GraphOutline:
        """`aoutline`, for sync code."""
        return self.run_sync(self.aoutline)

    # Threads

    async def aget_state(self, config: RunConfig, *, subgraphs: bool = False) -> StateSnapshot:
        thread, at = thread_path(_thread_in(config)), setting(config, "checkpoint_id")
        held = self._holdings.of(thread)
        query: dict[str, Any] = {"checkpoint_id": at, "subgraphs": subgraphs, "graph": self.name}
        written = await self._server.call("GET", f"{thread}/state", held=held.offer, **query)
        with decoding():
            state = read_snapshot(written, StateUnpacker(held, self._server.max_bytes))
        if at is None:
            self._holdings.keep(thread, state.values)
        return state

    async def load_history(
        self, config: RunConfig, before: RunConfig | None, limit: int | None
    ) -> AsyncIterator[StateSnapshot]:
        if limit is not None and limit < 0:
            raise ValueError(f"limit is 0 or more, not {limit}.")
        thread = thread_path(_thread_in(config))
        bounds = setting(config, "checkpoint_id"), setting(before, "checkpoint_id")
        held, path = self._holdings.of(thread), f"{thread}/history"
        ask = partial(self._server.call, "POST", path, held=held.offer, graph=self.name)
        return _PagedHistory(ask, held, self._server.max_bytes, *bounds, limit)

    async def aupdate_state(
        self, config: RunConfig, values: Any, as_node: str | None = None, *, context: Any = None
    ) -> RunConfig:
        if context is not None:
            raise TypeError("A server's update_state() takes no context.")
        thread_id, at = _thread_in(config), setting(config, "checkpoint_id")
        path = f"{thread_path(thread_id)}/state"
        body = as_body(values=values, as_node=as_node, checkpoint_id=at)
        async with self._server.session() as session:
            try:
                made = await session.call("POST", path, body, graph=self.name)
            except Refused as error:
                if error.status != 404 or at is not None:
                    raise
                new = as_body(thread_id=thread_id, metadata={"graph_id": self.name})
                await session.call("POST", "/threads", new)
                made = await session.call("POST", path, body, graph=self.name)
        with decoding():
            return {"configurable": {**made["configurable"]}}

    async def adelete_thread(self, thread_id: str) -> None:
        await self._server.call("DELETE", thread := thread_path(str(thread_id)), graph=self.name)
        self._holdings.keep(thread, None)


def _thread_in(config: RunConfig) -> str:
    if (thread_id := setting(config, "thread_id")) is None:
        raise CheckpointError("Name the thread, as in {'configurable': {'thread_id': 'chat-1'}}.")
    return thread_id


class _PagedHistory(AsyncIterator[StateSnapshot]):
    """Asks for a page whenever the last has been read."""

    def __init__(
        self,
        ask: Callable[[str], Awaitable[Any]],
        held: Held,
        max_bytes: int,
        start: str | None,
        before: str | None,
        limit: int | None,
    ) -> None:
        self._ask = ask
        self._max_bytes = max_bytes
        self._held = held
        self._start = start
        self._before = before
        self._limit = limit
        self._page: list[Any] = []
        self._unpacker = StateUnpacker()
        self._more = True

    async def __anext__(self) -> StateSnapshot:
        if self._limit is not None and self._limit <= 0:
            raise StopAsyncIteration
        if self._more and not self._page:
            body = as_body(checkpoint_id=self._start, before=self._before, limit=self._limit)
            answer = await self._ask(body)
            with decoding():
                page, self._more = answer
                self._page = [*reversed(page)]
            self._unpacker = StateUnpacker(self._held, self._max_bytes)
        if not self._page:
            raise StopAsyncIteration
        with decoding():
            state = read_snapshot(self._page.pop(), self._unpacker)
            at = state.config["configurable"]["checkpoint_id"]
        if at == self._before:
            raise BadReply("The server's history repeats a checkpoint.")
        self._before, self._limit = at, self._limit and self._limit - 1
        return state
