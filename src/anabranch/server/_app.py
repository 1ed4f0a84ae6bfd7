"""Puts the guards, the service and the routes of the three formats together."""

import signal
from collections.abc import AsyncIterator, Collection, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from threading import current_thread, main_thread
from typing import Any

from anyio import create_task_group
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route

from anabranch.checkpoint import Saver
from anabranch.server._http.errors import HANDLERS
from anabranch.server._http.guards import LOOPBACK_HOSTS, Authenticate, guards
from anabranch.server._http.health import Health
from anabranch.server._limits import ServerLimits
from anabranch.server._log.interface import EventLog
from anabranch.server._log.memory import InMemoryLog
from anabranch.server._page import routes as page_routes
from anabranch.server._page.files import PageFiles
from anabranch.server._routes import ag_ui, ai_sdk, langgraph, langgraph_store, metrics, native
from anabranch.server._routes.authorization import authorized
from anabranch.server._runner.context import FixContext
from anabranch.server._runner.runner import Runner
from anabranch.server._runner.setup import Setup
from anabranch.server._service.access import Authenticator
from anabranch.server._service.adoption import Owner, adopt
from anabranch.server._service.graphs import prepare, share_store
from anabranch.server._service.retention import Retention, keep_house, sweep
from anabranch.server._service.service import Service
from anabranch.server._service.threads import ThreadService
from anabranch.server._trust.callers import Trusted, as_test

_DEFAULT_LIMITS = ServerLimits()
_FOR_GOOD = Retention()


class App(Starlette):
    """The ASGI app that `create_app` returns. Serve it, or mount it in another app."""

    def __init__(
        self, runner: Runner, routes: Sequence[Route], middleware: Sequence[Middleware]
    ) -> None:
        super().__init__(
            routes=routes,
            middleware=[Middleware(Health, runner.is_ready), *middleware],
            exception_handlers=HANDLERS,
            lifespan=self.lifespan,
        )
        self._runner = runner

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Do the app's background work for the length of an `async with` block.

        It takes over runs that have lost their worker, calls `sweep` at the start and then at least
        hourly, and calls `drain` at SIGTERM or at the block's end. All else works without it.

        An ASGI server enters this by itself. Where the app is mounted, give it to the outer app, as
        in `FastAPI(lifespan=agents.lifespan)`.
        """
        with _draining_at_sigterm(self._runner):
            async with self._runner.lifespan(), create_task_group() as group:
                group.start_soon(keep_house, *self._to_keep())
                yield
                group.cancel_scope.cancel()

    async def sweep(self) -> None:
        """Delete what is older than `retention` allows. The lifespan does this by itself."""
        await sweep(*self._to_keep())

    def _to_keep(self) -> tuple[Setup, ThreadService, Retention]:
        return self._runner.setup, self.state.service.threads, self.state.retention

    async def drain(self) -> None:
        """Refuse new runs, and return once those here have ended or been left to other workers.

        A durable run stops at the end of its step. What still runs after `grace` is stopped.
        """
        await self._runner.drain()

    async def adopt_threads(self, graph: str, source: Any = None, *, owner: Owner = None) -> int:
        """Copy the threads of a LangGraph checkpointer into this app, under their own ids.

        The originals stay. A thread is skipped if the app has it already, or if its `graph_id` is
        another graph's.

        Args:
            graph: The name under which the app serves the LangGraph graph.
            source: The checkpointer to copy from. By default, the graph's own.
            owner: The identity that gets the threads, on a server that authenticates. Or a function
                from a thread's id and its checkpoint's metadata to that identity.

        Returns:
            How many threads were copied.

        Raises:
            ValueError: No LangGraph graph has that name, or an id or owner cannot be used.
        """
        return await adopt(self._runner.setup, graph, source, owner)

    def shutdown(self) -> None:
        """Cancel every run, end each stream saying so, and answer new runs with 503.

        Call it on the event loop. To let runs finish first, use `drain`.
        """
        self._runner.shutdown()


@contextmanager
def _draining_at_sigterm(runner: Runner) -> Iterator[None]:
    """Servers end a lifespan only after its streams, too late to drain. Their handler runs too."""
    theirs = signal.getsignal(signal.SIGTERM)
    if not callable(theirs) or current_thread() is not main_thread():
        yield
        return

    def ours(number: int, frame: Any) -> None:
        runner.drain_requested = True
        theirs(number, frame)

    signal.signal(signal.SIGTERM, ours)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is ours:
            signal.signal(signal.SIGTERM, theirs)


def create_app(
    graphs: Mapping[str, Any],
    *,
    checkpointer: Saver | None = None,
    log: EventLog | None = None,
    transformers: Sequence[Any] = (),
    api_key: str | None = None,
    authenticate: Authenticate | None = None,
    trusted: Trusted = (),
    auth: Any = None,
    context: FixContext | None = None,
    store: Any = None,
    allowed_hosts: Collection[str] = LOOPBACK_HOSTS,
    allowed_origins: Collection[str] = (),
    limits: ServerLimits = _DEFAULT_LIMITS,
    retention: Retention = _FOR_GOOD,
    heartbeat: float = 5.0,
    grace: float = 20.0,
    repeat_all: bool = False,
    show_errors: bool = False,
    page: bool = False,
) -> App:
    """Make an ASGI app that serves graphs over HTTP, in all of the server's wire formats.

    With no `api_key`, `authenticate` or `auth`, it answers only callers on this machine.

    ```python
    app = create_app({"agent": graph}, api_key=os.environ["API_KEY"])
    ```

    Args:
        graphs: The graphs to serve, by name. Each is a `Graph` or a compiled LangGraph graph.
        checkpointer: The saver for all threads. By default a graph keeps its own, and a graph with
            none shares another's lasting saver, or else uses memory.
        log: Where the events of resumable runs are kept. By default, an `InMemoryLog`. Workers
            that share their runs need a `RedisLog`.
        transformers: Added to every run, and applied to every stored state that is shown.
        api_key: A secret that each request must send, as `X-Api-Key` or as a Bearer token. Whoever
            has it is an operator, unless there is an `authenticate`, so give it to no browser.
        authenticate: A function, sync or async, from a Starlette request to the caller's identity
            (a string), or to `None` for a 401. It cannot read the body. With `api_key`, both must
            pass. Each identity has threads of its own, and is an end user.
        trusted: The identities that are operators, who may write any message, update the state and
            run from any checkpoint. Or a function from an identity to a bool, which gets `None` on
            a server that does not authenticate.
        auth: A `langgraph_sdk.Auth`, in place of `authenticate`.
        context: A function, sync or async, from the caller's identity to the keys of a run's
            context that clients cannot set. **A client can set every other key.** It is called as
            each run starts, on the worker that has the run. Its result is never stored, so it can
            hold secrets and open clients.
        store: The LangGraph Store for LangGraph graphs that have none, and for the SDK's
            `client.store`. By default it lasts as long as the threads.
        allowed_hosts: The names in the `Host` header to answer to. `"*"` among them allows any.
        allowed_origins: The web pages that may call the app, such as `"http://localhost:3000"`.
            They get CORS headers.
        limits: The caps on requests and runs.
        retention: When old threads and records of runs are deleted. By default, never.
        heartbeat: Seconds between the comment lines that keep a silent stream open.
        grace: Seconds that runs get to finish, or to reach the end of a step, in a `drain`.
        repeat_all: Let any node run again after a crash, as if it had a `RetryPolicy`.
        show_errors: Send clients the unfiltered text of the exception that fails a run. It is for
            development, so `allowed_hosts` must have only loopback names.
        page: Serve a web page at the app's root, on which a person can try and inspect the graphs.

    Raises:
        ValueError: A value is out of range, or two arguments cannot go together.
        TypeError: An argument is of the wrong kind.
    """
    if not heartbeat > 0:
        raise ValueError(f"heartbeat= takes a number of seconds above 0, not {heartbeat!r}.")
    if not isinstance(retention, Retention):
        raise TypeError("retention= takes a Retention, such as Retention(threads=30 * 86400).")
    if not grace >= 0:
        raise ValueError(f"grace= takes 0 or more seconds, not {grace!r}.")
    if show_errors and not set(allowed_hosts) <= set(LOOPBACK_HOSTS):
        raise ValueError("Error text can hold secrets, so it is shown only on loopback hosts.")
    if context is not None and not callable(context):
        raise TypeError('context= takes a function, such as lambda identity: {"user": identity}.')
    routes = [*langgraph.ROUTES, *langgraph_store.ROUTES, *ag_ui.ROUTES, *ai_sdk.ROUTES]
    routes += metrics.ROUTES
    routes += page_routes.ROUTES if page else ()
    routes += native.ROUTES
    if auth is not None:
        if authenticate is not None:
            raise ValueError("Give auth= or authenticate=, but not both.")
        authenticate, routes = Authenticator(auth).identify, [*map(authorized, routes)]
    served, saver = prepare(graphs, checkpointer)
    store = share_store(served, store, saver)
    log = InMemoryLog() if log is None else log
    setup = Setup(
        served,
        transformers,
        saver,
        log,
        limits,
        repeat_all=repeat_all,
        show_errors=show_errors,
        context=context,
    )
    runner = Runner(setup, grace)
    *of_source, of_caller = guards(api_key, authenticate, allowed_hosts, allowed_origins)
    files = [Middleware(PageFiles)] if page else []
    app = App(runner, routes, [*of_source, *files, of_caller])
    app.state.service = Service(runner, heartbeat)
    app.state.trusted = as_test(trusted)
    app.state.store = store
    app.state.retention = retention
    return app
