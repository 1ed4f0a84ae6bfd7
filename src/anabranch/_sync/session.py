"""A mux behind a plain `with`."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

from anyio import sleep_forever

from anabranch._stream.mux import Plan, StreamMux
from anabranch._stream.scope import Scope
from anabranch._sync.handles import wrap
from anabranch._sync.portal import Loop, find_loop


class _Crossing(Loop):
    """The `Blocking` of a sync run."""

    wrap = staticmethod(wrap)


@contextmanager
def sync_session(plan: Plan) -> Iterator[Scope]:
    loop = _Crossing(*find_loop())
    started: Future[Scope] = Future()
    mux = StreamMux(plan=plan)

    async def host() -> None:
        root = await mux._start(loop)
        try:
            started.set_result(root)
            await sleep_forever()
        finally:
            await mux._leave()

    try:
        with loop.background(host) as hosting:
            either: list[Future[Any]] = [started, hosting]
            wait(either, return_when=FIRST_COMPLETED)
            if not started.done():
                hosting.result()
            yield started.result()
    except BaseException as error:
        if started.done():
            mux._raise_unseen(error)
        raise
    mux._raise_unseen(None)
