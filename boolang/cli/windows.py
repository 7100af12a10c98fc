"""Makes arguments and standard streams behave on Windows as they do elsewhere."""

import errno
import glob
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

import click


class _Redirected(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno == errno.EINVAL:  # how Windows says that a pipe's reader has left
                raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
            raise


def mend_streams() -> None:
    """A file or a pipe would get the local code page, which boolang itself does not read."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
            buffer = io.BufferedWriter(_Redirected(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
            setattr(sys, name, text)


def expand_patterns(context: click.Context, argument: Any, paths: Sequence[str]) -> tuple[str, ...]:
    """The callback of a list of files. The shells of Windows leave `*.bool` to the command."""
    if sys.platform != "win32":
        return tuple(paths)
    expanded: list[str] = []
    for path in map(os.path.expanduser, paths):
        matches = [] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        expanded += matches or [path]
    return tuple(expanded)
