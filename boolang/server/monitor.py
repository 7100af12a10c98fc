"""What whoever runs the server sees: a line a request, and Prometheus metrics. No prompt text."""

import logging
import re
import time
from dataclasses import dataclass, field

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)
from starlette.types import Scope

from .refusals import Refusal

access_log = logging.getLogger("boolang.access")

CLIENT_LEFT = 499  # nginx's status for it

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_QUOTED = re.compile(r"""(?<!\w)["'].*""")  # a message puts a client's text in quotes


@dataclass
class RequestStats:
    """What became of one request. Its route finds it in `request.state.stats`."""

    start: float = field(default_factory=time.monotonic)
    status: int = CLIENT_LEFT
    refusal: tuple[int, str] | None = None
    """Its status and the gist of its message."""
    model: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    first_token_seconds: float | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.start

    def note(self, refusal: Refusal) -> None:
        self.refusal = refusal.status, _QUOTED.sub("…", refusal.message.partition("\n")[0][:200])


class Monitor:
    def __init__(self) -> None:
        disable_created_metrics()  # or each series has a twin that holds its start time
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.active = self._gauge("requests_active", "Requests running or waiting.")
        self.connections = self._gauge("connections", "Open connections.")
        self.upload_bytes = self._gauge("upload_bytes", "Bytes of unfinished uploads.")
        self.hang_ups = self._counter("hang_ups", "Connections that the server cut.", "reason")
        self.failed_passes = self._counter("failed_passes", "Shared forward passes that failed.")
        self.steps = self._histogram("step_seconds", "Time of a shared step.")
        self._requests = self._counter("requests", "Requests that have ended.", "route", "status")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.", "model")
        self._output_tokens = self._counter("output_tokens", "Tokens generated.", "model")
        self._seconds = self._histogram("request_seconds", "Time of a whole request.", "route")
        self._first_token = self._histogram("first_token_seconds", "Time to a first token.")

    def record(self, scope: Scope, stats: RequestStats) -> None:
        # An error in mid-stream comes after a 200, and counts as what it is.
        status, reason = stats.refusal or (stats.status, "")
        route = getattr(scope.get("route"), "path", "other")  # a client cannot make up labels
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(stats.seconds)
        client = scope["client"][0] if scope.get("client") else "-"
        path = scope["raw_path"].decode("latin-1")
        line = f"{client} {scope['method']:.20} {path:.100} {status} {stats.seconds:.3f}s"
        if stats.model is not None:
            self._prompt_tokens.labels(stats.model).inc(stats.prompt_tokens)
            self._output_tokens.labels(stats.model).inc(stats.output_tokens)
            line += f" model={stats.model} in={stats.prompt_tokens} out={stats.output_tokens}"
        if stats.first_token_seconds is not None:
            self._first_token.observe(stats.first_token_seconds)
            line += f" first={stats.first_token_seconds:.3f}s"
        if reason:  # chat applications seldom show it
            line += f" - {reason}"
        access_log.info("%s", line)

    def _gauge(self, name: str, about: str) -> Gauge:
        return Gauge(f"boolang_{name}", about, registry=self.registry)

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"boolang_{name}", about, labels, registry=self.registry)

    def _histogram(self, name: str, about: str, *labels: str) -> Histogram:
        return Histogram(f"boolang_{name}", about, labels, registry=self.registry, buckets=_SECONDS)
