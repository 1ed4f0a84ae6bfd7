"""A mux behind a plain `with`."""

from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from threading import get_ident
from typing import Any, TypeVar

from anyio import from_thread, sleep_forever

from anabranch._stream.mux import Mux, Plan
from anabranch._stream.scope import Scope
from anabranch._sync.handles import wrap
from anabranch._sync.portal import Background, Loop, borrow_loop, refuse_to_block, run_on

T = TypeVar("T")


class _Crossing:
    """The `Blocking` of a sync run."""

    wrap = staticmethod(wrap)

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    def call(self, function: Callable[..., T], *args: Any) -> T:
        if get_ident() == self._loop.thread:
            return function(*args)
        return from_thread.run_sync(function, *args, token=self._loop.token)

    def wait(self, function: Callable[[], Awaitable[T]]) -> T:
        refuse_to_block(self._loop.thread)
        return run_on(self._loop.token, function)


@contextmanager
def sync_session(plan: Plan) -> Iterator[Scope]:
    started: Future[Mux] = Future()

    async def host() -> None:
        mux = Mux(plan, _Crossing(loop))
        await mux.start()
        try:
            started.set_result(mux)
            await sleep_forever()
        finally:
            await mux.leave()

    try:
        with borrow_loop() as loop, Background(loop, host) as hosting:
            wait([started, hosting], return_when=FIRST_COMPLETED)
            if not started.done():
                hosting.result()
            yield started.result().root
    except BaseException as error:
        if started.done():
            started.result().raise_unseen(error)
        raise
    started.result().raise_unseen(None)
