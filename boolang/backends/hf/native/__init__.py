"""The native kernel. This file finds the build that suits the processor, and imports no torch."""

import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

from ....common.display import listed
from ....common.errors import BoolangWarning, OptionError
from .builds import BUILDS, SOURCE, file_name, source_crc

SETTING = "BOOLANG_KERNEL"
_TURNED_OFF = f"{SETTING} is off"
_GET_A_COMPILER = {
    "darwin": "run xcode-select --install and ",
    "linux": "install GCC 9 or later and ",
}


class Kernel(NamedTuple):
    name: str
    library: ctypes.CDLL  # its calls release the GIL
    lanes: int
    page_slots: int


def kernel() -> Kernel | None:
    """The kernel in use, or None where torch does its work."""
    found = _find()
    return found if isinstance(found, Kernel) else None


def expected_kernel() -> Kernel | None:
    """The same, with a warning if the user did not choose to go without."""
    found = _find()
    if isinstance(found, str) and found != _TURNED_OFF:
        first = _GET_A_COMPILER.get(sys.platform, "")
        hint = f"{first}install boolang again, or set {SETTING}=off"
        message = f"models run slower on the CPU, with no native kernel: {found}"
        warnings.warn(BoolangWarning(message, hint=hint), stacklevel=1)
    return kernel()


def describe() -> str:
    found = _find()
    if isinstance(found, Kernel):
        return f"native kernel: {found.name}"
    return f"no native kernel: {found}"


def open_kernel(name: str, path: Path) -> Kernel:
    library = ctypes.CDLL(str(path))
    lanes, page_slots, source = (
        ctypes.c_uint32.in_dll(library, f"boolang_{constant}").value
        for constant in ("lanes", "page_slots", "source")
    )
    if source != source_crc():  # its structs may differ from ours
        raise OSError("it was built from an older source")
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.boolang_linear.argtypes = [pointer, pointer, pointer, size, pointer]
    library.boolang_add_rows.argtypes = [pointer, pointer, size, pointer]
    return Kernel(name, library, lanes, page_slots)


def usable_builds() -> list[str]:
    """Those that were built and that this processor runs, from the slowest up."""
    runs_here = open_kernel("generic", _path("generic")).library.boolang_runs_here
    return [name for index, name in enumerate(BUILDS) if _path(name).exists() and runs_here(index)]


def _path(build: str) -> Path:
    return SOURCE.with_name(file_name(build, sys.platform))


def _find() -> Kernel | str:
    return _choose(os.environ.get(SETTING, "").lower() or list(BUILDS)[-1])


@functools.cache
def _choose(limit: str) -> Kernel | str:
    """The best build up to `limit` that this processor runs, or why there is none."""
    if limit == "off":
        return _TURNED_OFF
    if limit not in BUILDS:
        raise OptionError(f"{SETTING} must be {listed([*BUILDS, 'off'], 'or')}, not {limit!r}")
    if not _path("generic").exists():
        return "it was not built"
    rank = list(BUILDS).index
    try:
        best = [name for name in usable_builds() if rank(name) <= rank(limit)][-1]
        return open_kernel(best, _path(best))
    except OSError as error:
        return str(error)
