"""The context manager around a run. It serves `async with` and `with`."""

from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from anabranch._protocol.events import DEFAULT_MODES, StreamPart
from anabranch._protocol.sink import ScopeInfo, Source
from anabranch._stream.limits import Limits, check_limits
from anabranch._stream.mux import Plan, StreamMux
from anabranch._stream.parts import close_source, feed_all, run_producer
from anabranch._stream.reader import Reader
from anabranch._stream.scope import Scope
from anabranch._stream.transformer import TransformerFactory, check_factories
from anabranch._sync.handles import SyncRun, wrap
from anabranch._transformers.chunks import CHUNKS, ChunkFormat
from anabranch._transformers.run import BUILTINS, Run
lazy from anabranch._sync.session import sync_session
lazy from anabranch._transformers.flat import FlatTransformer


class RunContext[AsyncT, SyncT]:
    """A run that has not started. Enter it, once, with `async with` or `with`.

    `stream_events`, `stream` and `project` return one. The graph starts at the first read. Leaving
    the block stops whatever still runs, waits for it, and raises any failure that no reader saw.

    ```python
    async with graph.stream_events(input) as run:  # a Run
        state = await run.output

    with graph.stream_events(input) as run:  # a SyncRun
        state = run.output
    ```

    For `stream`, and for flat events, entering gives a `Reader`.
    """

    _mux: StreamMux
    _session: AbstractContextManager[Scope]

    def __init__(self, plan: Plan, view: Callable[[Scope], Any], usage: str) -> None:
        self._plan = plan
        self._view = view
        self._usage = usage
        self._entered = False

    def _enter_once(self) -> None:
        if self._entered:
            raise RuntimeError(f"A run is entered once. For another, write `{self._usage}` again.")
        self._entered = True

    async def __aenter__(self) -> AsyncT:
        self._enter_once()
        self._mux = StreamMux(plan=self._plan)
        view: AsyncT = self._view(await self._mux._start())
        return view

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._mux.__aexit__(kind, error, traceback)

    def __enter__(self) -> SyncT:
        self._enter_once()
        self._session = sync_session(self._plan)
        view: SyncT = wrap(self._view(self._session.__enter__()))
        return view

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.__exit__(kind, error, traceback)

    def _misuse(self, keyword: str) -> NoReturn:
        raise TypeError(
            f"Enter this first, so that the run ends with the block: `{keyword} {self._usage}:`, "
            "and read inside it."
        )

    def __aiter__(self) -> NoReturn:
        self._misuse("async with")

    def __await__(self) -> NoReturn:
        self._misuse("async with")

    def __iter__(self) -> NoReturn:
        self._misuse("with")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(
                f"There is no {name!r} before the run is entered, with `async with` or `with`."
            )


def _with_transformers(info: ScopeInfo, given: Sequence[TransformerFactory] | None) -> ScopeInfo:
    factories = info.transformers + check_factories(given, "transformers")
    return info if given is None else info._replace(transformers=tuple(dict.fromkeys(factories)))


def open_run(
    source: Source,
    info: ScopeInfo,
    transformers: Sequence[TransformerFactory] | None,
    limits: Limits | None,
    usage: str,
    discard: Callable[[], Awaitable[None]] | None = None,
) -> RunContext[Run[Any], SyncRun[Any]]:
    info = _with_transformers(info, transformers)
    plan = Plan(source, info, BUILTINS, DEFAULT_MODES, check_limits(limits), discard=discard)
    return RunContext(plan, Run, usage)


def open_flat(
    source: Source,
    info: ScopeInfo,
    transformers: Sequence[TransformerFactory] | None,
    limits: Limits | None,
    version: str,
) -> RunContext[Reader[Any], Reader[Any]]:
    flat = partial(FlatTransformer, version=version, output_keys=info.output_keys)
    info = _with_transformers(info, transformers)
    plan = Plan(source, info, [flat], DEFAULT_MODES, check_limits(limits))
    usage = f"graph.stream_events(..., version={version!r}) as events"
    return RunContext(plan, lambda scope: aiter(scope.extensions["flat_events"]), usage)


def open_chunks(
    source: Source, info: ScopeInfo, chunks: ChunkFormat, limits: Limits | None
) -> RunContext[Reader[Any], Reader[Any]]:
    plan = Plan(source, info, [chunks], frozenset(chunks.modes), check_limits(limits), full=False)
    return RunContext(
        plan, lambda scope: aiter(scope.extensions[CHUNKS]), "graph.stream(...) as chunks"
    )


def project(
    source: AsyncIterable[StreamPart],
    transformers: Sequence[TransformerFactory] | None = None,
    limits: Limits | None = None,
) -> RunContext[Run[Any], SyncRun[Any]]:
    """Make a run from any async iterable of stream parts.

    The run's output is the last `values` part of the root. Parts of type `lifecycle` announce
    subgraphs and say how they ended. Without them, a subgraph starts with its first part. It ends
    with the parent's task whose id is in its namespace, or else with the source.

    A bad part fails the run with a `SourceError`. That is a malformed `messages`, `tools`, `tasks`
    or `lifecycle` payload, a message event before its `message-start`, or a namespace over 100
    deep.

    Args:
        source: Gives `StreamPart`s. Leaving the block calls its `aclose()`, if it has one.
        transformers: Classes or factories of transformers to add to the built-in ones.
        limits: How far the source may get ahead of the readers, and how much is kept.

    Returns:
        The run, to enter with `async with` or `with`.

    Raises:
        TypeError: `source` is not an async iterable.
    """
    if isinstance(source, RunContext):
        raise TypeError(
            "Enter the stream first: `async with ... as parts, project(parts) as run:`."
        )
    if not isinstance(source, AsyncIterable):
        raise TypeError(
            f"project() takes an async iterable of stream parts, not {type(source).__name__}."
        )
    usage = "project(source) as run"
    discard = partial(close_source, source)
    info = getattr(source, "_info", ScopeInfo())  # a recording knows its graph's name and keys
    feed = partial(run_producer, partial(feed_all, source))
    return open_run(feed, info, transformers, limits, usage, discard)
