"""Rows that are read once and kept on disk, so that any can be fetched and no edit changes them."""

import hashlib
import json
import os
import pickle
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..common.errors import OptionError
from ..common.files import opening, writing

CARRIES_ON = "nothing that was written is lost: make room, and the same command carries on"


class StoredRows:
    def __init__(self, file: IO[bytes], label: str) -> None:
        self._file, self._label, self._places = file, label, array("q")
        self._digest = hashlib.blake2b(digest_size=6)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> Any:
        self._file.seek(self._places[number])
        return pickle.load(self._file)

    @property
    def digest(self) -> str:
        """Of the rows so far. It is the same however a table was saved."""
        return self._digest.hexdigest()

    def extend(self, rows: Iterable[object]) -> range:
        """Returns the numbers that the rows get."""
        first = len(self)
        for row in rows:
            cells = row.items() if isinstance(row, Mapping) else ()
            # As text, since 1.50 and 1.5 make different prompts.
            texts = {str(key): cell if cell is None else str(cell) for key, cell in cells}
            self._digest.update(json.dumps(texts, sort_keys=True).encode())
            try:
                data = pickle.dumps(dict(row) if isinstance(row, Mapping) else row)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise OptionError(f"row {len(self)} must hold plain data: {error}") from None
            with writing(self._label, CARRIES_ON):
                self._places.append(self._file.seek(0, os.SEEK_END))
                self._file.write(data)
                self._file.flush()
        return range(first, len(self))


@contextmanager
def storing_rows(beside: Path | None = None) -> Iterator[StoredRows]:
    """They lie beside a file that the user named, since the system's folder may be in memory."""
    where = f"beside {beside}" if beside else f"in {tempfile.gettempdir()}"
    with scratch_file(beside) as file:
        yield StoredRows(file, f"a working copy of the table {where}")


def scratch_file(beside: Path | None = None) -> AbstractContextManager[IO[bytes]]:
    """A file with no name, which is gone when it is closed."""
    folder = beside.parent if beside else None
    with opening(f"in {folder or tempfile.gettempdir()}"):
        return closing_quietly(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115


@contextmanager
def closing_quietly(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    try:
        yield stream
    finally:
        with suppress(OSError):  # closing tries once more to write what a full disk refused
            stream.close()


def check_rows(rows: object) -> None:
    if isinstance(rows, str | bytes | os.PathLike | Mapping) or not isinstance(rows, Iterable):
        hint = "give a list of dicts, a csv.DictReader or a generator"
        raise OptionError(f"rows must be many rows, not one {type(rows).__name__}", hint=hint)
