"""The server put together: HTTP in a thread of its own, and generation in the caller's."""

import asyncio
import re
import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from ..common.errors import BoolangError, ModelError
from ..vm import VM, engine_of
from .access import Access, is_loopback
from .api import api_routes
from .catalogue import Catalogue
from .connections import Connection, Connections
from .guard import Guard
from .limits import LAST_WORDS_SECONDS
from .monitor import Monitor
from .playground import playground_routes
from .refusals import Refusal, json_response, log, refusal_response
from .streams import RequestStream

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # which a browser will not open


class Server:
    def __init__(
        self, vm: VM, catalogue: Catalogue, listener: socket.socket, access: Access
    ) -> None:
        self._listener, self._limits = listener, catalogue.limits
        self._monitor = monitor = Monitor()
        self._engine, self._stopped = engine_of(vm), threading.Event()
        self._engine.scheduler.on_failed_pass = self._log_failed_pass
        self._streams: set[RequestStream] = set()
        monitor.active.set_function(self._streams.__len__)
        self._connections = Connections(monitor)
        loopback_only = is_loopback(listener.getsockname()[0])
        reasons = bool(re.search("think|reasoning", vm.tokenizer.chat_template or "", re.I))
        catalogue = replace(catalogue, model_options=self._engine.defaults, reasons=reasons)
        app = _app(catalogue, vm, self._streams, monitor)
        guard = Guard(
            app, self._engine, self._streams, monitor, self._limits, access, loopback_only
        )
        config = uvicorn.Config(
            guard,
            http="h11",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        config.load()
        protocol: Any = partial(Connection, self._connections, config.http_protocol_class)
        config.http_protocol_class = protocol
        self._http = _Http(config, self._set_deadlines)

    @property
    def url(self) -> str:
        host, port = self._listener.getsockname()[:2]
        host = _EVERY_ADDRESS.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def run(self) -> None:
        """Serve until `stop`. Call it from the thread that loaded the model.

        A second thread that ran the model would get a second pool of OpenMP threads.
        """
        threading.Thread(target=self._serve_http, name="http", daemon=True).start()
        self._engine.scheduler.run_until(self._stopped, self._monitor.steps.observe)

    def stop(self) -> None:
        """Take no more requests. `run` returns once those that run have ended, or been ended."""
        self._http.should_exit = True

    def _serve_http(self) -> None:
        try:
            self._http.run(sockets=[self._listener])
        finally:
            self._stopped.set()

    def _log_failed_pass(self, error: Exception) -> None:
        self._monitor.failed_passes.inc()
        log.warning("a shared pass failed, so each request gets its own: %r", error)

    def _set_deadlines(self) -> None:
        loop = asyncio.get_running_loop()

        def end_requests() -> None:
            for stream in self._streams:
                stream.abort(Refusal("the server is shutting down", None, 503, "shutting_down"))
            # Counted from here, or a busy machine could cut a client off before it is told why.
            loop.call_later(LAST_WORDS_SECONDS, self._connections.hang_up_all)

        loop.call_later(self._limits.max_shutdown_seconds, end_requests)


class _Http(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_shutdown: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_shutdown = on_shutdown

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        await super().shutdown(sockets)


def _can_chat(vm: VM) -> bool:
    try:
        vm.tokenizer.render_chat([{"role": "user", "content": "Hello"}], continue_last=False)
    except ModelError:
        return False
    return True


def _app(catalogue: Catalogue, vm: VM, streams: set[RequestStream], monitor: Monitor) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its pages of docs come from a CDN
    can_chat = _can_chat(vm)
    app.include_router(api_routes(catalogue, vm, can_chat))
    app.include_router(playground_routes(catalogue, can_chat))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok", "requests": len(streams)})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(monitor.registry), media_type=media_type)

    @app.exception_handler(BoolangError)
    @app.exception_handler(Exception)  # which uvicorn then logs
    async def refuse(request: Request, error: Exception) -> Response:
        return refusal_response(request.scope, Refusal.of(error))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"there is no route {request.method} {request.scope['path']:.80}: the API has "
            "POST /v1/completions, POST /v1/chat/completions, POST /v1/responses and GET /v1/models"
        )
        return refusal_response(request.scope, Refusal(message, status=error.status_code))

    return app
