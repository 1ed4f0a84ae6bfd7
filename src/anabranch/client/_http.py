"""Requests to one server, with their failures as the client's errors."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from ipaddress import ip_address
from ssl import SSLContext
from typing import Any
from urllib.parse import quote

import httpx2
from anyio import CancelScope

from anabranch import ThreadBusy
from anabranch._wire.naming import BUSY, PREFIX
from anabranch.client._errors import BadReply, Refused, Unauthorized, Unreachable, decoding
from anabranch.recording import from_json

_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_LONGEST_REFUSAL = 2**16
_MOST_BUFFERED = 2**14
"""Chunks that httpcore can have ready, before it must wait for its socket."""


class NotSent(Unreachable):
    """The server has not seen the request."""


class Unavailable(Refused):
    """The server itself, and no proxy, says that it did nothing and may be asked again."""


@dataclass(frozen=True, kw_only=True)
class Server:
    """What `connect` was given. It holds no connection, so it serves any event loop."""

    url: httpx2.URL = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    http_client: httpx2.AsyncClient | None
    timeout: float
    reconnect_for: float
    max_bytes: int

    def __str__(self) -> str:
        """Without a password that the URL may have."""
        return f"{self.url.scheme}://{self.url.netloc.decode()}{self.url.path}".rstrip("/")

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        if self.http_client is not None:
            yield Session(self, self.http_client)
            return
        http = httpx2.AsyncClient(verify=_ssl_context(), trust_env=not _is_local(self.url.host))
        try:
            yield Session(self, http)
        finally:
            with CancelScope(shield=True):
                await http.aclose()

    async def call(self, method: str, path: str, body: str | None = None, **query: Any) -> Any:
        async with self.session() as session:
            return await session.call(method, path, body, **query)


class Session:
    """The requests of one run, or of one call."""

    def __init__(self, server: Server, http: httpx2.AsyncClient) -> None:
        self.server = server
        self._http = http

    async def call(self, method: str, path: str, body: str | None = None, **query: Any) -> Any:
        """The JSON of the answer, or None if that is empty."""
        async with self.open(method, path, body, query) as response:
            if response.status_code == 204:
                return None
            expect(response, "application/json")
            data = await _read(response, self.server.max_bytes)
        with decoding():
            return from_json(data.decode())

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: str | None,
        query: Mapping[str, Any],
        headers: Mapping[str, str] = frozendict(),
    ) -> AsyncIterator[httpx2.Response]:
        """A response that is no refusal, with its body still to read."""
        server = self.server
        # Compressed, a small reply could grow past any limit before it is measured.
        ours = {"accept-encoding": "identity", "content-type": "application/json"}
        request = self._http.build_request(
            method,
            f"{str(server.url).rstrip('/')}{PREFIX}{path}",
            content=body,
            params={k: ",".join(v) if type(v) is list else v for k, v in query.items() if v},
            headers={**server.headers, **ours, **headers},
            timeout=server.timeout,
        )
        with self._connected():
            # A redirect would take the credentials along.
            response = await self._http.send(request, stream=True, follow_redirects=False)
            try:
                if not response.is_success:
                    raise await self._refusal(response)
                yield response
            finally:
                with CancelScope(shield=True):
                    await response.aclose()

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TransportError as error:
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            if isinstance(error, _NEVER_SENT):
                raise NotSent(f"{self.server} cannot be reached ({cause}).") from error
            raise Unreachable(f"The connection to {self.server} broke ({cause}).") from error

    async def _refusal(self, response: httpx2.Response) -> Exception:
        status, detail = response.status_code, None
        with suppress(BadReply, ValueError, TypeError, LookupError, RecursionError):
            expect(response, "application/json")
            detail = json.loads(await _read(response, _LONGEST_REFUSAL))["detail"]
        if status == 409 and detail == BUSY:
            return ThreadBusy(BUSY)
        reason = f"{detail!s:.1000}" if detail else response.reason_phrase
        if status == 404 and reason == "Not Found":
            reason = (
                f"It has no {PREFIX}. Is this the address of an anabranch server, 0.2 or later?"
            )
        elif response.has_redirect_location:
            reason = f"It redirects to {response.headers['location']:.200}. Connect to that server."
        text = f"{self.server} refused the request ({status}): {reason}"
        if status == 503 and detail and "retry-after" in response.headers:
            return Unavailable(text, status)
        return (Unauthorized if status in (401, 403) else Refused)(text, status)


def expect(response: httpx2.Response, kind: str) -> None:
    found = response.headers.get("content-type", "").partition(";")[0].strip()
    if found != kind:
        raise BadReply(f"The server sent {found!r:.80}, not {kind}. Is it an anabranch server?")
    if response.headers.get("content-encoding", "identity") != "identity":
        raise BadReply("The server compressed its reply, though it was asked not to.")


@asynccontextmanager
async def chunks_of(response: httpx2.Response) -> AsyncIterator[AsyncIterator[bytes]]:
    """Closing httpx's generator leaves httpcore's open inside it, which trio warns of.

    So a body that is left early is read on under a cancellation, which passes through them all.
    """
    chunks: Any = response.aiter_bytes()
    try:
        yield chunks
    finally:
        with CancelScope(shield=True) as unwinding, suppress(Exception):
            unwinding.cancel()
            for _ in range(_MOST_BUFFERED):
                await anext(chunks)
        with CancelScope(shield=True):
            await chunks.aclose()


def too_large(most: int) -> BadReply:
    return BadReply(f"The server sent over {most} bytes in one piece. See connect(max_bytes=).")


def segment(name: str) -> str:
    """A name as one part of a path. Dots alone would be a step up."""
    return quote(name, safe="") if name.strip(".") else name.replace(".", "%2E")


async def _read(response: httpx2.Response, most: int) -> bytearray:
    data = bytearray()
    async with chunks_of(response) as chunks:
        async for chunk in chunks:
            data += chunk
            if len(data) > most:
                raise too_large(most)
    return data


@cache
def _ssl_context() -> SSLContext:
    """Loading the certificates costs more than a turn."""
    return httpx2.create_ssl_context()


def _is_local(host: str) -> bool:
    """A proxy from the environment would get the key, and reach its own machine instead."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
