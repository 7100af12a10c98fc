"""The native kernel. This file finds the build that suits the processor, and imports no torch."""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Iterator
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
    try:
        lanes, page_slots, source = (
            ctypes.c_uint32.in_dll(library, f"boolang_{constant}").value
            for constant in ("lanes", "page_slots", "source")
        )
    except ValueError:  # it is older than one of these
        source = None
    if source != source_crc():  # its structs may differ from ours
        raise OSError("it was built from an older source")
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.boolang_linear.argtypes = [pointer, pointer, pointer, size, pointer]
    library.boolang_add_rows.argtypes = [pointer, pointer, size, pointer]
    return Kernel(name, library, lanes, page_slots)


def usable_builds() -> list[str]:
    """Those that load and that this processor runs, from the slowest up."""
    return [each.name for each in _open_builds() if isinstance(each, Kernel)]


def _open_builds() -> Iterator[Kernel | OSError]:
    """Each build for this processor, or why it does not load. The plainest says which those are."""
    runs_here = None
    for index, name in enumerate(BUILDS):
        if _path(name).exists() and (runs_here is None or runs_here(index)):
            try:
                opened = open_kernel(name, _path(name))
            except OSError as error:
                yield error
                continue
            runs_here = runs_here or opened.library.boolang_runs_here
            if runs_here(index):
                yield opened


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
    rank, builds = list(BUILDS).index, list(_open_builds())
    usable = [b for b in builds if isinstance(b, Kernel) and rank(b.name) <= rank(limit)]
    faults = (str(each) for each in builds if isinstance(each, OSError))
    return usable[-1] if usable else next(faults, "it was not built")
