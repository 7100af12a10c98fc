"""Files that a job appends to as it goes."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from ..common.files import opening

CARRIES_ON = "nothing that was written is lost: make room, and the same command carries on"


@contextmanager
def closing_quietly(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        yield stream
    finally:
        with suppress(OSError):  # closing tries once more to write what a full disk refused
            stream.close()


def scratch_file(folder: Path | None = None) -> AbstractContextManager[IO[bytes]]:
    """A file with no name, which is gone when it is closed."""
    with opening(f"in {folder or tempfile.gettempdir()}"):
        return closing_quietly(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
