"""A run's file: one record a line, only ever appended to. See docs/batch.md."""

import json
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock

from ..common.display import listed, to_json
from ..common.errors import BoolangError
from ..common.files import opening, writing
from ..tables.stored import CARRIES_ON, closing_quietly, scratch_file
from .identity import digest_of
from .replies import Record

VERSION = 2
VERSION_1 = "version 1"  # the key of all its records, which do not say what wrote them

_NOWHERE = -1
_MOST_ROWS_PAST_THE_TABLE = 1000  # a run may add rows of its own
_RECORD_START = b'{"row": '
_START_AFRESH = "name another output, or add --overwrite to replace it"


def key_of(job: Mapping[str, Any]) -> str:
    """The same in every record of one candidate."""
    if job["version"] == 1:
        return VERSION_1
    return digest_of([job["program"], job["settings"], job.get("models")])


class RunFile:
    def __init__(self, stream: IO[bytes], name: str, when_full: str | None = None) -> None:
        self._stream, self.name, self._when_full = stream, name, when_full
        self._places: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._errors: dict[str, array[int]] = defaultdict(lambda: array("q"))
        self._is_stale = True  # whether the file still holds what is to be overwritten
        self.jobs: dict[str, dict[str, Any]] = {}
        """The `job` of each candidate's records, by its key."""

    def has(self, key: str, row: int) -> bool:
        places = self._places[key]
        return row < len(places) and places[row] != _NOWHERE

    def get(self, key: str, row: int) -> Record:
        self._stream.seek(self._places[key][row])
        return json.loads(self._stream.readline())

    def rows(self, key: str) -> Iterator[int]:
        return (row for row, place in enumerate(self._places[key]) if place != _NOWHERE)

    def failed_rows(self, key: str) -> "array[int]":
        return self._errors[key]

    def append(self, key: str, record: Record) -> None:
        if self._is_stale:  # not before now, so that a model that fails to load costs nothing
            self._stream.truncate(0)
            self._is_stale = False
        self._note(key, record, self._write(to_json(record).encode() + b"\n"))

    def adopt(self, key: str) -> None:
        """Take the records of version 1 for those of this candidate."""
        for row in list(self.rows(VERSION_1)):
            self._note(key, self.get(VERSION_1, row), self._places[VERSION_1][row])

    def another_job(self, parts: list[str]) -> BoolangError:
        names = {"settings": "choice of settings", "models": "model"}
        changed = listed(dict.fromkeys(names.get(part, part) for part in parts))
        message = f"{self.name} holds the results of another job, with a different {changed}"
        return BoolangError(message, hint=_START_AFRESH)

    def resume(self, rows: int) -> None:
        """Take in the file's records, or raise. It stays as it is until `mend` is called."""
        stream, line, self._torn, self._is_stale = self._stream, b"\n", 0, False
        stream.seek(0)
        for number, line in enumerate(stream, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                is_ours = self.jobs or _RECORD_START.startswith(line[: len(_RECORD_START)])
                if is_ours and not line.endswith(b"\n"):
                    self._torn = len(line)
                    break
                record = None
            key = self._checked_key(record, number, rows)
            self.jobs.setdefault(key, record["job"])
            self._note(key, record, stream.tell() - len(line))
        self._lacks_newline = not (self._torn or line.endswith(b"\n"))

    _torn, _lacks_newline = 0, False

    def mend(self) -> None:
        """Drop a last line that a kill tore."""
        if self._torn:
            self._stream.truncate(self._stream.seek(-self._torn, os.SEEK_END))
        elif self._lacks_newline:
            self._write(b"\n")
        self._torn, self._lacks_newline = 0, False

    def _checked_key(self, record: Any, line: int, rows: int) -> str:
        job = record.get("job") if isinstance(record, dict) else None
        if isinstance(job, dict) and "version" in job:
            if job["version"] not in (1, VERSION):
                message = f"{self.name} has format version {job['version']!r:.20}, not {VERSION}"
                raise BoolangError(message, hint=f"upgrade boolang, or {_START_AFRESH}")
            row, first = record.get("row"), next(iter(self.jobs.values()), job)
            is_whole = {"program", "settings", "model", "input"} <= job.keys()
            if is_whole and type(row) is int and row >= 0:
                if row >= rows + _MOST_ROWS_PAST_THE_TABLE:
                    raise self.another_job(["input"])
                if job["version"] != first["version"] or job["input"] == first["input"]:
                    return key_of(job)
        if self.jobs:
            hint = "delete that line, and its row will be run again"
            raise BoolangError(f"line {line:,} of {self.name} is not a record", hint=hint)
        message = f"{self.name} exists, and is not the output of a run"
        raise BoolangError(message, hint=_START_AFRESH)

    def _write(self, data: bytes) -> int:
        with writing(self.name, self._when_full):
            place = self._stream.seek(0, os.SEEK_END)
            self._stream.write(data)
            self._stream.flush()
        return place

    def _note(self, key: str, record: Record, place: int) -> None:
        places, row = self._places[key], record["row"]
        if not self.has(key, row):
            places.extend([_NOWHERE] * (row + 1 - len(places)))
            places[row] = place
            if "error" in record:
                self._errors[key].append(row)


@contextmanager
def open_run_file(
    path: Path | None, rows: int, overwrite: bool = False, beside: Path | None = None
) -> Iterator[RunFile]:
    """With no path, the records last as long as the run, `beside` another file if one is named."""
    if path is None:
        with scratch_file(beside) as stream:
            yield RunFile(stream, str(beside or "the replies"))
        return
    if path.exists() and not path.is_file():
        raise BoolangError(f"{path} is not a file", hint="without -o, records are printed")
    target = path.resolve()
    with locked(target.with_name(f".{target.name}.lock"), path):
        is_new = not path.exists()
        with opening(path):
            stream = path.open("a+b")
        try:
            with closing_quietly(stream):
                file = RunFile(stream, str(path), CARRIES_ON)
                if not overwrite:
                    file.resume(rows)
                yield file
                with writing(path, CARRIES_ON):
                    os.fsync(stream.fileno())
        finally:
            with suppress(OSError):
                if is_new and not target.stat().st_size:
                    target.unlink()


@contextmanager
def locked(path: Path, name: object) -> Iterator[None]:
    """The lock ends with the process, so a file that a kill leaves behind holds no one up."""
    lock = filelock.FileLock(path, timeout=0)
    with opening(name):
        try:
            lock.acquire()
        except filelock.Timeout:
            message = f"another job is writing {name}"
            raise BoolangError(message, hint="wait for it, or stop it") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows deletes it on release
            path.unlink()
        lock.release()
