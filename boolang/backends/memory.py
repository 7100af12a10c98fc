"""How much memory is free, and how much of it running work may take. Nothing else measures it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from ..common.errors import ModelError

_SMALLER = (
    "try --dtype int8 or int4 on a CPU, bfloat16 on a card (float16 on one such as a T4), "
    "a quantised .gguf file or a smaller model"
)

_HOST_SHARE = 0.5  # a cache overshoots as it grows, and other programs need room too
_CARD_SHARE = 0.75  # a cache overshoots by a quarter there, and the rest is for activations

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# By a membership's controller: the folder, the limit, the use, and the prefix of the statistics.
_VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def memory_budget(devices: Iterable[torch.device], mapped_bytes: int = 0) -> int:
    """The bytes that running work may take, for a model spread evenly over these devices.

    `mapped_bytes` are weights that are read from a memory map, which the system counts as free.
    """
    if cards := {device for device in devices if device.type == "cuda"}:
        return int(min(map(free_bytes, cards)) * len(cards) * _CARD_SHARE)
    free = free_bytes(torch.device("cpu"))
    return int(max(free - mapped_bytes, free // 4) * _HOST_SHARE)


def free_bytes(device: torch.device, *, swap: bool = False) -> int:
    """What this process could still allocate. Any device but CUDA shares the host's memory."""
    if device.type == "cuda":
        # The driver counts blocks that torch has freed, and keeps for reuse, as taken.
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    host = psutil.virtual_memory().available
    with suppress(OSError, RuntimeError):  # Windows may have its counters of swap turned off
        host += psutil.swap_memory().free if swap else 0
    if device.type == "mps":  # Metal lets one process use only part of it
        host = min(host, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return max(0, min([host, *_room_in_control_groups()]))


@contextmanager
def explained_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA has an error class for it.
        signs = ("out of memory", "allocate memory", "not enough memory")
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in signs):
            raise
        hint = f"use fewer variants, samples or tokens, or {_SMALLER}"
        raise ModelError("the model ran out of memory", hint=hint) from error


def _room_in_control_groups() -> Iterator[int]:
    """The room under each limit that a container or a job scheduler has put on this process."""
    for membership in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = membership.split(":", 2)
        if controller not in _VERSIONS:
            continue
        top, limit, use, prefix = _VERSIONS[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = _GROUPS / top / group
            # A container sees its own group as the top one, and no limit reads "max".
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                yield room + _cached_files(folder, prefix)


def _cached_files(folder: Path, prefix: str) -> int:
    """Cached files count as used, but the system drops them before it runs out."""
    kinds = (f"{prefix}active_file", f"{prefix}inactive_file")
    statistics = folder / "memory.stat"
    lines = statistics.read_text().splitlines() if statistics.exists() else ()
    return sum(int(size) for kind, size in map(str.split, lines) if kind in kinds)
