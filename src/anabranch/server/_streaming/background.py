"""Responses about runs whose events nobody streams: one that starts them, and one that waits."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress

from anyio import CancelScope, create_task_group, sleep
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anabranch.server._http.sse import HEADERS
from anabranch.server._runner.job import Job
from anabranch.server._runner.runner import Runner
from anabranch.server._runner.spec import RunSpec
from anabranch.server._streaming.response import http_error

type Answer = Callable[[Sequence[Job]], Awaitable[Response]]


class BackgroundResponse(Response):
    """Starts logged runs, and sends what `answer` makes of them. If one is refused, all are.

    A run that cannot live in the app's lifespan goes on in this call, after the answer.
    """

    def __init__(self, runner: Runner, specs: Sequence[RunSpec], answer: Answer) -> None:
        self.background = None
        self._runner = runner
        self._specs = specs
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def has_left() -> bool:
            return False

        async with AsyncExitStack() as running:
            jobs: list[Job] = []
            try:
                for spec in self._specs:
                    jobs.append(
                        await running.enter_async_context(self._runner.start(spec, has_left))
                    )
                    await jobs[-1].began.wait()
                    if jobs[-1].refusal is not None:
                        raise http_error(jobs[-1].refusal)
            except BaseException:
                for job in jobs:
                    job.abort()
                raise
            with suppress(OSError):  # the client has left
                response = await self._answer(jobs)
                if any(job.in_request for job in jobs) and scope["http_version"].startswith("1"):
                    # hypercorn reads a connection's next request only once this call has returned.
                    response.headers["connection"] = "close"
                await response(scope, receive, send)


class SlowJson(Response):
    """JSON that takes long to come. Until then it sends line ends, so that nothing times out."""

    def __init__(
        self,
        make: Callable[[], Awaitable[str]],
        headers: Mapping[str, str],
        heartbeat: float,
        on_leaving: Callable[[], None] = lambda: None,
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({**HEADERS, "content-type": "application/json", **headers})
        self._make = make
        self._heartbeat = heartbeat
        self._on_leaving = on_leaving

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        text = None
        async with create_task_group() as group:
            group.start_soon(self._beat, send)
            group.start_soon(self._watch, receive, group.cancel_scope)
            text = await self._make()
            group.cancel_scope.cancel()
        if text is not None:
            await send({"type": "http.response.body", "body": text.encode()})

    async def _beat(self, send: Send) -> None:
        with suppress(OSError):
            while True:
                await sleep(self._heartbeat)
                with CancelScope(shield=True):  # hypercorn's send cannot be cancelled
                    await send({"type": "http.response.body", "body": b"\n", "more_body": True})

    async def _watch(self, receive: Receive, waiting: CancelScope) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._on_leaving()
        waiting.cancel()
