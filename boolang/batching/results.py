"""The output file: one record a line, only ever appended to. See docs/batch.md."""

import json
import os
import sys
import warnings
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from ..common.display import listed, to_json
from ..common.errors import BoolangError, BoolangWarning
from ..common.files import opening, writing
from .runner import Record
from .writing import CARRIES_ON, closing_quietly

VERSION = 1

_NOWHERE = -1
_RECORD_START = b'{"row": '
_START_AFRESH = "name another output, or add --overwrite to replace it"


class Tally:
    """How many rows have a record, and how many of those failed."""

    def __init__(self) -> None:
        self.rows = self.errors = 0
        self.first_error: tuple[int, str] | None = None

    def count(self, record: Record) -> None:
        self.rows += 1
        if "error" in record:
            self.errors += 1
            error = (record["row"], str(record["error"]))
            self.first_error = min(error, self.first_error or error)


class Results:
    """A job's records in a file. `row in results` says whether that row has one."""

    def __init__(
        self, stream: IO[bytes], name: str, rows: int, job: dict[str, Any], when_full: str | None
    ) -> None:
        self._stream, self._name, self._when_full = stream, name, when_full
        self._places = array("q", [_NOWHERE]) * rows  # where each row's record starts
        self._is_stale = True  # whether the file still holds what is to be overwritten
        self.job = job
        self.tally = Tally()

    def __contains__(self, row: object) -> bool:
        return isinstance(row, int) and self._places[row] != _NOWHERE

    def in_order(self) -> Iterator[Record]:
        for place in self._places:
            if place != _NOWHERE:
                self._stream.seek(place)
                yield json.loads(self._stream.readline())

    def append(self, record: Record) -> None:
        if self._is_stale:  # not before now, so that a model that fails to load costs nothing
            self._stream.truncate(0)
            self._is_stale = False
        if record["row"] not in self:
            self._note(record, self._write(to_json(record | {"job": self.job}).encode() + b"\n"))

    def _write(self, data: bytes) -> int:
        with writing(self._name, self._when_full):
            place = self._stream.seek(0, os.SEEK_END)
            self._stream.write(data)
            self._stream.flush()
        return place

    def resume(self, keeps_seed: bool) -> None:
        """Take in the file's records and mend its end, or raise and leave it as it is."""
        stream, line, is_torn = self._stream, b"\n", False
        stream.seek(0)
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                is_ours = self.tally.rows or _RECORD_START.startswith(line[: len(_RECORD_START)])
                if is_torn := bool(is_ours) and not line.endswith(b"\n"):
                    break
                record = None
            self._check(record, number, keeps_seed)
            self._note(record, stream.tell() - len(line))
        if is_torn:
            stream.truncate(stream.seek(-len(line), os.SEEK_END))
        elif not line.endswith(b"\n"):
            self._write(b"\n")
        self._is_stale = False

    def _check(self, record: Any, line: int, keeps_seed: bool) -> None:
        name = self._name
        job = record.get("job") if isinstance(record, dict) else None
        if isinstance(job, dict) and "version" in job:
            if job["version"] != VERSION:
                message = f"{name} has format version {job['version']!r:.20}, not {VERSION}"
                raise BoolangError(message, hint=f"upgrade boolang, or {_START_AFRESH}")
            if not keeps_seed and not self.tally.rows and type(job.get("seed")) is int:
                self.job["seed"] = job["seed"]
            if changed := [part for part in self.job | job if job.get(part) != self.job.get(part)]:
                message = f"{name} holds the results of another job, with a different "
                parts = ("choice of settings" if part == "settings" else part for part in changed)
                raise BoolangError(message + listed(parts), hint=_START_AFRESH)
            if type(record.get("row")) is int and 0 <= record["row"] < len(self._places):
                return
        if self.tally.rows:
            hint = "delete that line, and its row will be run again"
            raise BoolangError(f"line {line:,} of {name} is not a record", hint=hint)
        raise BoolangError(f"{name} exists, and is not the output of a batch", hint=_START_AFRESH)

    def _note(self, record: Record, place: int) -> None:
        if record["row"] not in self:
            self._places[record["row"]] = place
            self.tally.count(record)


@contextmanager
def open_results(
    path: Path,
    rows: int,
    identity: Mapping[str, str],
    seed: int | None,
    *,
    keeps_seed: bool,
    overwrite: bool,
) -> Iterator[Results]:
    """Unless `keeps_seed`, the job takes the seed of the records that the file already has."""
    is_new = not path.exists()
    if not is_new and not path.is_file():
        raise BoolangError(f"{path} is not a file", hint="without -o, records are printed")
    with opening(path):
        stream = path.open("a+b")
    with closing_quietly(stream):
        _lock(stream, path)
        results = Results(
            stream, str(path), rows, {"version": VERSION, **identity, "seed": seed}, CARRIES_ON
        )
        try:
            if not overwrite:
                results.resume(keeps_seed)
            yield results
            with writing(path, CARRIES_ON):
                os.fsync(stream.fileno())
        finally:
            if is_new and not os.fstat(stream.fileno()).st_size:
                with suppress(OSError):
                    if sys.platform == "win32":  # it deletes no open file, ours or another job's
                        stream.close()
                    path.unlink()


def _lock(stream: IO[bytes], path: Path) -> None:
    """The lock is on the file itself, so it holds under any name and ends with the process."""
    try:
        if sys.platform == "win32":
            import msvcrt

            stream.seek(2**31 - 2)  # a locked byte cannot be read, so take one out of the way
            msvcrt.locking(stream.fileno(), msvcrt.LK_NBLCK, 1)
            return
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_held = os.path.samestat(os.fstat(stream.fileno()), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        is_held = False
    except OSError as error:  # some network drives have no locks
        message = f"cannot lock {path}: {error.strerror}"
        warnings.warn(BoolangWarning(message, hint="run one job on it at a time"), stacklevel=1)
        return
    if not is_held:
        raise BoolangError(f"another job is writing {path}", hint="wait for it, or stop it")
