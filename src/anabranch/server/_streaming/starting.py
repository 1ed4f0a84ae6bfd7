"""The response to a request that starts a run in an app."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from anyio import CancelScope, get_cancelled_exc_class
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from anabranch.server._errors import logger
from anabranch.server._formats.encoder import Encoder
from anabranch.server._http.errors import refuse
from anabranch.server._http.sse import EventResponse, EventStream, despite_cancellation
from anabranch.server._privacy.tool_errors import FAILURE
from anabranch.server._runner.job import Job, Outlet
from anabranch.server._runner.pump import broken
from anabranch.server._runner.runner import HasLeft, Runner
from anabranch.server._runner.spec import RunSpec
from anabranch.server._streaming.joining import LogFollower
from anabranch.server._streaming.response import http_error, put_last


class StartResponse(EventResponse):
    """The run starts only as this is sent, so a response that is never sent holds nothing."""

    def __init__(
        self,
        runner: Runner,
        spec: RunSpec,
        encoder: Encoder,
        headers: Mapping[str, str],
        heartbeat: float,
    ) -> None:
        super().__init__({**encoder.headers, **headers}, heartbeat)
        self.max_stall = runner.setup.limits.max_stall
        self._runner = runner
        self._spec = spec
        self._encoder = encoder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        runner, has_left = self._runner, Request(scope, receive).is_disconnected
        stream = EventStream(self, receive, send)
        if self._spec.logged:
            async with runner.start(self._spec, has_left) as job:
                with runner.setup.admission.stream():
                    await self._follow(job, stream)
        else:
            job = await self._run_directly(stream, has_left)
        if not stream.started and not stream.left:
            await refuse(http_error(job.refusal))(scope, receive, send)

    async def _follow(self, job: Job, stream: EventStream) -> None:
        """The client that starts a logged run reads the log like any other."""
        follower = LogFollower(self._runner.setup.log, self._spec.run_id, self._encoder)
        following = CancelScope()

        async def follow() -> None:
            await job.began.wait()
            if job.refusal is None or stream.started:
                await follower.follow(stream)
            stream.closed = True  # so that no heartbeat starts a refused one

        async def produce() -> None:
            with following:
                try:
                    await follow()
                except get_cancelled_exc_class():
                    if not stream.left:
                        if job.in_request:
                            job.abort()
                        await despite_cancellation(follow)
                    raise

        def on_leaving() -> None:
            job.leave()
            following.cancel()

        await stream.serve(produce, on_leaving)

    async def _run_directly(self, stream: EventStream, has_left: HasLeft) -> Job:
        async with AsyncExitStack() as admitted:
            job = await admitted.enter_async_context(self._runner.admit(self._spec, has_left))

            def finish(frames: list[str]) -> None:
                put_last(stream, frames, refused=job.refusal is not None)

            async def produce() -> None:
                try:
                    async with admitted.pop_all():  # a slow client keeps no run's place
                        await job.run(
                            Outlet(self._encoder, stream.write, finish, stream.stop_holding_back)
                        )
                except Exception as error:
                    logger.exception("The event log failed")
                    job.refusal = error
                    if stream.started:
                        stream.break_off(broken(self._encoder, type(error).__name__, FAILURE))
                    stream.closed = True

            await stream.serve(produce, job.leave)
        return job
