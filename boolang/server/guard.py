"""What every request goes through before it reaches a route."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from fastapi import Request
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..vm import Engine
from .access import Access
from .limits import MAX_UPLOAD_BYTES, STALL_SECONDS, Limits
from .monitor import CLIENT_LEFT, Monitor, RequestStats
from .refusals import Refusal, refusal_response
from .streams import RequestStream

_LINGER_SECONDS = 5


class _Upload:
    """A request's body on its way in."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self.has_more = True

    async def receive(self) -> Message:
        message = await self._receive()
        self.has_more = message.get("more_body", False)
        return message

    async def refuse(self, refusal: Refusal, scope: Scope, send: Send) -> None:
        """Reply at once, then drop what is still coming, for a while, before hanging up.

        Otherwise a client that reads only once it has sent everything would see a broken pipe.
        """

        async def send_early(message: Message) -> None:
            if message["type"] == "http.response.body":
                await send({**message, "more_body": True})
                with anyio.move_on_after(_LINGER_SECONDS):
                    while self.has_more:
                        await self.receive()
                message = {"type": "http.response.body"}
            await send(message)

        await refusal_response(scope, refusal)(scope, self.receive, send_early)


class Guard:
    """ASGI middleware. A POST's route finds its `body` and `stream` in `request.state`."""

    def __init__(
        self,
        app: ASGIApp,
        engine: Engine,
        streams: set[RequestStream],
        monitor: Monitor,
        limits: Limits,
        access: Access,
        loopback_only: bool,
    ) -> None:
        self._app, self._engine, self._streams, self._monitor = app, engine, streams, monitor
        self._limits, self._access, self._loopback_only = limits, access, loopback_only
        self._upload_bytes = 0
        monitor.upload_bytes.set_function(lambda: self._upload_bytes)
        # A browser's preflight has no key, and its page must be able to read a refusal.
        self._past_caller: ASGIApp = self._admit
        if access.origins:
            self._past_caller = CORSMiddleware(
                self._admit, access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        request.state.stats = stats = RequestStats()

        async def noting_status(message: Message) -> None:
            stats.status = message.get("status", stats.status)
            await send(message)

        try:
            with request.state.connection.answering():
                try:
                    self._access.check_host(request.headers, self._loopback_only)
                    self._access.check_origin(request.headers)
                except Refusal as refusal:
                    await _Upload(receive).refuse(refusal, scope, noting_status)
                else:
                    await self._past_caller(scope, receive, noting_status)
        finally:
            self._monitor.record(scope, stats)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload = _Upload(receive)
        request = Request(scope, upload.receive)
        state = request.state
        try:
            self._access.check_key(request.headers, scope["path"])
            if request.method != "POST":
                await self._app(scope, receive, send)
                return
            state.body = await self._read_body(request, upload)
            with (
                self._stream(state.stats) as state.stream,
                state.connection.holding_a_place(),
            ):
                await self._until_disconnect(scope, receive, send)
            return
        except Refusal as error:
            refusal = error.with_traceback(None)  # whose frames hold the body
        except ClientDisconnect:
            return
        finally:
            state.body = state.stream = None  # an idle connection keeps its last scope
        await upload.refuse(refusal, scope, send)

    @contextmanager
    def _stream(self, stats: RequestStats) -> Iterator[RequestStream]:
        """It counts against the queue's limit. Leaving cancels whatever is not done."""
        if len(self._streams) >= self._limits.max_queue:
            message = f"the server's queue is full, at its limit of {self._limits.max_queue:,}"
            raise Refusal(f"{message}: try again shortly", status=429, code="queue_full")
        self._streams.add(stream := RequestStream(self._engine, self._limits, stats))
        try:
            yield stream
        finally:
            stream.close()
            self._streams.remove(stream)

    async def _read_body(self, request: Request, upload: _Upload) -> bytearray:
        self._check_size(int(request.headers.get("content-length", 0)))
        body, held = bytearray(), 0
        try:
            with anyio.move_on_after(STALL_SECONDS):
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    if upload.has_more:  # so a small request gets past any number of stalled ones
                        self._hold(len(chunk))
                        held += len(chunk)
                    body += chunk
                return body
        finally:
            self._upload_bytes -= held
        raise Refusal(f"the body did not arrive within {STALL_SECONDS} seconds", status=408)

    def _check_size(self, size: int) -> None:
        if size > (most := self._limits.max_body_bytes):
            message = f"the body is larger than the server's limit of {most:,} bytes"
            raise Refusal(message, status=413, code="limit_exceeded")

    def _hold(self, size: int) -> None:
        most = max(MAX_UPLOAD_BYTES, self._limits.max_body_bytes)
        if self._upload_bytes + size > most:
            message = f"unfinished uploads fill the server's {most:,} bytes: try again shortly"
            raise Refusal(message, status=503, code="too_many_uploads")
        self._upload_bytes += size

    async def _until_disconnect(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it if the client leaves or is hung up."""
        is_answered = False

        async def nothing_more() -> Message:
            return await asyncio.Future()

        async def send_all(message: Message) -> None:
            """A reply keeps its place until it has left, so the queue bounds unread ones too."""
            nonlocal is_answered
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                is_answered, message = True, {"type": "http.response.body"}
            await send(message)

        with anyio.CancelScope() as route:
            disconnect = asyncio.ensure_future(receive())  # the only message after the body
            disconnect.add_done_callback(lambda _: route.cancel())
            try:
                await self._app(scope, nothing_more, send_all)
            finally:
                disconnect.cancel()
        if not is_answered:
            scope["state"]["stats"].status = CLIENT_LEFT
