"""A table's rows and the replies to them. Asked for some, it writes only those that it lacks."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property
from typing import Any

from ..bytecode.program import Program
from ..common.errors import BoolangError, BoolangWarning, OptionError
from ..common.options import PROMPT_OPTIONS
from ..tables.stored import StoredRows
from .candidate import KEEP_LOGITS, Candidate
from .file import VERSION, VERSION_1, RunFile, key_of
from .identity import describe, model_digest, models_digests
from .inputs import Warn, WarnOnce
from .replies import Record, Reply, replies_in, samples_in
from .runner import Assignment, Work
from .workers import Worker

Progress = Callable[[str, str, int | None, int], AbstractContextManager[Callable[[], object]]]
"""Given a stage, its unit, its total and how much is done, it yields what to call for each more."""


def no_progress(*stage: object) -> AbstractContextManager[Callable[[], object]]:
    return nullcontext(lambda: None)


class Run:
    def __init__(
        self,
        rows: StoredRows,
        file: RunFile,
        worker: Worker,
        seed: int | None,
        progress: Progress = no_progress,
        warn: Warn | None = None,
    ) -> None:
        """It refuses a file of another model, table or seed."""
        self.rows, self.file, self.worker, self.progress = rows, file, worker, progress
        self.seed, self.warn = seed, warn or WarnOnce()
        self.earlier: Callable[[Candidate, int], Record | None] = lambda candidate, row: None
        """Finds a record that a file of version 1 holds in another form."""
        self._jobs: dict[Candidate, tuple[str, dict[str, Any]]] = {}
        model = model_digest(worker)
        self.job = {"version": VERSION, "model": model, "input": rows.digest, "seed": seed}
        for key, job in file.jobs.items():
            if key != VERSION_1:
                if changed := [part for part in self.job if job.get(part) != self.job[part]]:
                    raise file.another_job(changed)
                self.defaults = job["defaults"]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The file's, so that a later release ends a run as it began. Else the model's."""
        return self.worker.defaults()

    @cached_property
    def _named(self) -> dict[str, str]:
        return models_digests(self.worker)

    def job_of(self, candidate: Candidate) -> dict[str, Any]:
        return self._described(candidate)[1]

    def key(self, candidate: Candidate) -> str:
        """The same for candidates that give the same replies."""
        return self._described(candidate)[0]

    def _described(self, candidate: Candidate) -> tuple[str, dict[str, Any]]:
        if candidate not in self._jobs:
            job = self.job | describe(candidate, self.defaults, self._named)
            self._jobs[candidate] = key_of(job), job | {"defaults": self.defaults}
        return self._jobs[candidate]

    def write(
        self,
        candidates: Sequence[Candidate],
        rows: Sequence[int],
        about: str = "",
        plain: Candidate | None = None,
        worker: Worker | None = None,
    ) -> None:
        """With `plain`, each reply also gets its cost under that prompt."""
        for _ in self.writing(candidates, rows, about, worker):
            pass
        if plain:
            self.write([plain.cost_of(each) for each in candidates], rows, f"{about}: costs")

    def writing(
        self,
        candidates: Sequence[Candidate],
        rows: Sequence[int],
        about: str = "",
        worker: Worker | None = None,
    ) -> Iterator[Record]:
        """Yields each new record once it is stored."""
        self.file.mend()
        distinct = list({self.key(each): each for each in reversed(candidates)}.values())[::-1]
        lacking = sum(self._lacks(each, row) for row in rows for each in distinct)
        if not lacking:
            return
        assignment = Assignment(distinct, self.seed, self.defaults)
        work, total = self._work(distinct, rows), len(distinct) * len(rows)
        written = (worker or self.worker).write(assignment, work, lacking, self.warn)
        with closing(written), self.progress(about, "reply", total, total - lacking) as advance:
            for index, record in written:
                self._store(distinct[index], record)
                advance()
                yield record

    def _lacks(self, candidate: Candidate, row: int) -> bool:
        if self.file.has(self.key(candidate), row):
            return False
        if record := self.earlier(candidate, row):
            self._store(candidate, {"row": row, **record})
            return False
        if not (other := candidate.scored):
            return True
        samples = self._samples(other, row)
        if "logprob" in samples[0] and _prompt_of(other) == _prompt_of(candidate):
            self._store(candidate, {"row": row, "logprobs": [each["logprob"] for each in samples]})
            return False
        return "token_ids" in samples[0]

    def _samples(self, candidate: Candidate, row: int) -> list[Record]:
        return samples_in(self.record(candidate, row))

    def _work(self, candidates: Sequence[Candidate], rows: Sequence[int]) -> Iterator[Work]:
        """Row by row, since a row's candidates share a prefix."""
        sweeps: dict[object, list[int]] = {}
        for index, candidate in enumerate(candidates):
            sweeps.setdefault(_logits_of(candidate), []).append(index)
        for row in rows:
            for sweep in sweeps.values():
                if lacking := [index for index in sweep if self._lacks(candidates[index], row)]:
                    scored = candidates[sweep[0]].scored
                    samples = self._samples(scored, row) if scored else ()
                    yield Work(row, self.rows[row], lacking, [s["token_ids"] for s in samples])

    def _store(self, candidate: Candidate, record: Record) -> None:
        key, job = self._described(candidate)
        named = {"candidate": candidate.name} if candidate.name else {}
        self.file.append(key, {"row": record["row"], **named, **_as_json(record), "job": job})

    def record(self, candidate: Candidate, row: int) -> Record:
        return self.file.get(self.key(candidate), row)

    def replies(
        self, candidate: Candidate, row: int, costs: Candidate | None = None
    ) -> list[Reply]:
        """They have their cost if `costs` has scored them."""
        has_costs = costs and self.file.has(self.key(costs), row)
        scores = self.record(costs, row) if costs and has_costs else {"error": None}
        return replies_in(self.record(candidate, row), None if "error" in scores else scores)

    def failures(self, candidates: Iterable[Candidate], rows: Iterable[int]) -> dict[int, str]:
        """The reason for each of these rows that failed under any of the candidates."""
        failed = {row: each for each in candidates for row in self.file.failed_rows(self.key(each))}
        return {row: self.record(failed[row], row)["error"] for row in rows if row in failed}


def _prompt_of(candidate: Candidate) -> object:
    options = [getattr(candidate.settings, name) for name in PROMPT_OPTIONS]
    return candidate.program.loads, candidate.reader.defaults, options, candidate.adapter


def _logits_of(candidate: Candidate) -> object:
    """The same for candidates that one job can score, as they differ only in their arithmetic."""
    if candidate.scored or not candidate.is_scoring:
        return candidate
    # A row is read once for them all, so only a weight that overrides the row's may differ.
    weights = candidate.fixed.keys() - Program(candidate.program.loads, ()).parameters
    values = {k: None if k in weights else v for k, v in candidate.reader.defaults.items()}
    options = {**candidate.program.header.options, **candidate.options}
    options = {name: value for name, value in options.items() if name not in KEEP_LOGITS}
    program = candidate.program
    return program.loads, program.combines, json.dumps([values, options, candidate.reading])


def _as_json(record: Record) -> Record:
    """Rows from Python may hold dates, or numpy's numbers."""
    if not record.get("input"):
        return record
    return record | {"input": json.loads(json.dumps(record["input"], default=str, skipkeys=True))}


def check_readable(
    candidate: Candidate, rows: StoredRows, numbers: Sequence[int], name: str, warn: Warn
) -> None:
    """Refuse a table of which no row can run."""
    if not numbers:
        raise OptionError(f"{name} has no rows")
    faults: list[OptionError] = []
    for number in numbers:
        try:
            candidate.reader.read(rows[number], warn)
        except OptionError as error:
            faults = faults or [error]
        else:
            return
    message = f"no row of {name} can run; in the first, {faults[0].message}"
    raise OptionError(message, hint=faults[0].hint)


def failure_warning(failures: dict[int, str], total: int, effect: str = "") -> BoolangWarning:
    row = min(failures)
    count = f"{len(failures):,} of {total:,} rows failed{effect}"
    return BoolangWarning(f"{count}; the first is row {row}: {failures[row]}")


def check_some_ran(failures: dict[int, str], rows: Sequence[int], noun: str = "row") -> None:
    if rows and all(row in failures for row in rows):
        raise BoolangError(f"no {noun} can run; in row {rows[0]}, {failures[rows[0]]}")
