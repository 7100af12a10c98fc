"""Bounds on the connections themselves, which uvicorn leaves open for as long as clients like."""

import asyncio
import math
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from .limits import HEADER_SECONDS, MAX_SPARE_CONNECTIONS, STALL_SECONDS
from .monitor import Monitor


class Connections:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.open: set[Connection] = set()
        self._spare: dict[Connection, None] = {}  # with no place in the queue, the oldest first
        monitor.connections.set_function(lambda: len(self.open))

    def add_spare(self, connection: "Connection") -> None:
        """The oldest makes way, so that idle connections cannot lock a new client out."""
        self._spare[connection] = None
        if len(self._spare) > MAX_SPARE_CONNECTIONS:
            next(iter(self._spare)).hang_up("too_many")

    def remove_spare(self, connection: "Connection") -> None:
        self._spare.pop(connection, None)

    def hang_up_all(self) -> None:
        for connection in list(self.open):
            connection.hang_up("shutdown")


class Connection(asyncio.Protocol):
    """Stands before uvicorn's own protocol. A request finds it in `request.state.connection`."""

    def __init__(
        self,
        pool: Connections,
        http: Callable[..., asyncio.Protocol],
        app_state: dict[str, Any],
        **arguments: Any,
    ) -> None:
        """All but the first two are what uvicorn gives any protocol."""
        self._http = http(app_state={**app_state, "connection": self}, **arguments)
        self._pool, self._loop = pool, asyncio.get_running_loop()
        self._requests = 0
        self._header_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(transport)
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # so any byte left unsent pauses
        self._pool.open.add(self)
        self._pool.add_spare(self)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)
        self._forget()

    def data_received(self, data: bytes) -> None:
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()
        self._await_reading(math.inf, math.inf)

    def resume_writing(self) -> None:
        _cancel(self._stall_timer)
        self._http.resume_writing()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Around a request, from its headers on."""
        _cancel(self._header_timer)
        self._requests += 1  # a pipelined request may start before the last has been tidied up
        if self._requests == 1 and self in self._pool.open:
            self._pool.remove_spare(self)
            self._pool.add_spare(self)
        try:
            yield
        finally:
            self._requests -= 1
            if not self._requests and self in self._pool.open:
                self._await_headers()

    @contextmanager
    def holding_a_place(self) -> Iterator[None]:
        self._pool.remove_spare(self)
        try:
            yield
        finally:
            if self in self._pool.open:
                self._pool.add_spare(self)

    def hang_up(self, reason: str) -> None:
        """A plain close would wait for the client to read what is left."""
        self._forget()
        self._pool.monitor.hang_ups.labels(reason).inc()
        with suppress(OSError):  # or the kernel goes on holding it
            reset = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
            link = self._transport.get_extra_info("socket")
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
        self._transport.abort()

    def _forget(self) -> None:
        _cancel(self._header_timer)
        _cancel(self._stall_timer)
        self._pool.open.discard(self)
        self._pool.remove_spare(self)

    def _await_headers(self) -> None:
        self._header_timer = self._loop.call_later(HEADER_SECONDS, self._transport.close)

    def _await_reading(self, unsent_before: float, deadline: float) -> None:
        """A client that reads slowly is still reading, so any progress moves the deadline."""
        unsent, now = self._transport.get_write_buffer_size(), self._loop.time()
        if unsent < unsent_before:
            deadline = now + STALL_SECONDS
        if now < deadline:
            wait = min(1, deadline - now)
            self._stall_timer = self._loop.call_later(wait, self._await_reading, unsent, deadline)
        else:
            self.hang_up("not_reading")


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
