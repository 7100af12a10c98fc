"""Starting or joining a Ray cluster, and dividing it among workers."""

import logging
import os
import socket
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NamedTuple
from unittest import mock
from urllib.parse import urlsplit

from ..common.errors import BoolangError, BoolangWarning, OptionError, require

LOCAL = "local"

_CONNECT_SECONDS = 10
# Ray's switch for a cluster of one machine, on any system. Its processes then bind to loopback,
# and do not look up the route to a public DNS server to learn their own address. Ray reads it
# when it is imported.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def check_address(address: str) -> None:
    if address.lower().startswith("ray://"):
        raise OptionError(
            f"{address} is a Ray Client address, which is not supported",
            hint="run this on one of the cluster's machines with --ray auto, or send it there: "
            "ray job submit --working-dir . -- boolang batch ... --ray auto",
        )


@contextmanager
def connected(address: str, **settings: Any) -> Iterator[Any]:
    """Ray, joined to the cluster at the address or to a new and private one."""
    environment = {"RAY_USAGE_STATS_ENABLED": "0", **(LOOPBACK_ONLY if address == LOCAL else {})}
    environment["RAY_BACKEND_LOG_LEVEL"] = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
    # Ray tells of a lost worker on standard output, where the records may be going.
    with mock.patch.dict(os.environ, environment), redirect_stdout(sys.stderr):
        ray = require("ray", "ray")
        settings |= {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
        try:
            with _muted():
                if address == LOCAL:
                    _start(ray, settings)
                else:
                    _join(ray, address, settings)
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _muted() -> Iterator[None]:
    """Ray's core writes its first log lines straight to standard error, at any log level."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def _start(ray: Any, settings: Mapping[str, Any]) -> None:
    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process,
    # which then probes three clouds' metadata services. No setting stops that, as of Ray 2.61.
    with mock.patch("ray._private.node.Node.start_api_server"):
        # Finding a TPU would make it ask Google's metadata service too.
        ray.init(include_dashboard=False, resources={"TPU": 0}, **settings)


def _join(ray: Any, address: str, settings: Mapping[str, Any]) -> None:
    hint = "give HOST:PORT of the head node, or auto; --ray alone starts a cluster here"
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            head = urlsplit(address if "://" in address else f"//{address}")
            if not head.hostname or not head.port:
                raise ValueError("that is not an address")
            socket.create_connection((head.hostname, head.port), _CONNECT_SECONDS).close()
        ray.init(**settings)
    except (OSError, ValueError) as error:
        raise BoolangError(f"cannot join a Ray cluster at {address}: {error}", hint=hint) from None


class Division(NamedTuple):
    workers: int
    cpus: int  # of each worker
    gpus: int


def divide(nodes: Sequence[Mapping[str, float]], workers: int | None, use_gpus: bool) -> Division:
    """By default a worker for each GPU, or else for each node. `nodes` holds their resources."""
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    gpus = sum(int(node.get("GPU", 0)) for node in nodes) if use_gpus else 0
    if gpus:
        division, room = Division(workers or gpus, 0, 1), gpus
    else:
        room = sum(cores)
        workers = workers or len(cores) or 1
        sizes = range(max(cores, default=1), 0, -1)
        fitting = (size for size in sizes if sum(count // size for count in cores) >= workers)
        division = Division(workers, next(fitting, 1), 0)
    if division.workers > room:
        message = f"the cluster has room for {room} of {division.workers} workers"
        warnings.warn(BoolangWarning(message, hint="the others wait for it to grow"), stacklevel=1)
    return division
