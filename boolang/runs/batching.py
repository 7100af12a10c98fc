"""`batch`: a run of one candidate."""

import secrets
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.display import listed
from ..common.errors import OptionError
from ..tables.stored import StoredRows, check_rows
from . import version_1
from .candidate import Candidate, read_keywords
from .file import VERSION_1, RunFile
from .identity import fitted_for
from .inputs import Warn, WarnOnce, warn
from .replies import Record
from .run import Progress, Run
from .runner import Assignment, Work
from .workers import Worker

if TYPE_CHECKING:
    from ..vm import VM


def batch(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    params: Params | None = None,
    *,
    score: str | Sequence[str] = (),
    continuation: str | Sequence[str] = (),
    choices: str | Sequence[str] | None = None,
    skip: Container[int] = (),
    column: Mapping[str, str] | None = None,
    continue_final_message: bool = False,
    **options: Any,
) -> Iterator[Record]:
    """Run the program on each row, and yield each row's record when it is ready.

    Rows are read as there is room for them, and `params` fill what a row lacks. `options` are those
    of `VM.generate`. To score instead, name the columns that hold a continuation each in `score`,
    or the column that holds a list of them in `choices`, or give the same ones for all rows in
    `continuation`. Rows whose numbers are in `skip` are passed over. `column` maps a parameter to
    the column that fills it.
    """
    check_rows(rows)
    options, reading = read_keywords(
        options, column, choices, score, continuation, continues=continue_final_message
    )
    candidate = batch_candidate(program, params, options, reading)
    return streamed(Worker.of(vm), candidate, rows, skip)


def batch_candidate(*arguments: Any) -> Candidate:
    """Its records name no candidate, as there is only one."""
    candidate = Candidate.of(*arguments, name="")  # type: ignore[misc]
    if candidate.is_scoring and "seed" in candidate.options:
        raise OptionError("seed has no effect on scores", hint="leave it out")
    return candidate


def streamed(
    worker: Worker, candidate: Candidate, rows: Iterable[object], skip: Container[int] = ()
) -> Iterator[Record]:
    """With nothing stored."""
    _check_classifier(candidate, worker)
    seed = candidate.settings.seed
    assignment = Assignment([candidate], _new_seed() if seed is None else seed, worker.defaults())
    work = (Work(number, row, [0]) for number, row in enumerate(rows) if number not in skip)
    written = worker.write(assignment, work, None, WarnOnce())

    def records() -> Iterator[Record]:
        with closing(written):
            yield from (record for _, record in written)

    return records()


def run_of_one(
    candidate: Candidate,
    rows: StoredRows,
    file: RunFile,
    worker: Worker,
    progress: Progress,
    warn: Warn,
    seed: int | None = None,
) -> tuple[Run, Candidate]:
    """It refuses a file of any other candidate. Unless a seed is given, the file's holds."""
    _check_classifier(candidate, worker)
    if (given := candidate.settings.seed) is not None:
        seed = given
    elif file.jobs:
        seed = next(iter(file.jobs.values())).get("seed")
    elif seed is None and not candidate.is_scoring:
        seed = _new_seed()
    run = Run(rows, file, worker, seed, progress, warn)
    if VERSION_1 in file.jobs:
        candidate = version_1.carry_on(run, candidate)
    for key, job in file.jobs.items():
        if key not in (VERSION_1, run.key(candidate)):
            ours = run.job_of(candidate)
            raise file.another_job([p for p in ours | job if ours.get(p) != job.get(p)])
    return run, candidate


def _check_classifier(candidate: Candidate, worker: Worker) -> None:
    if classifier := candidate.program.header.classifier:
        then, now = classifier.fitted_for, fitted_for(candidate, worker)
        if changed := [part for part in now if then.get(part) != now[part]]:
            message = f"the classifier was fitted for another {listed(changed)}"
            warn(f"{message}, so its answers may be wrong", "fit it again, with tune --classify")


def _new_seed() -> int:
    return secrets.randbits(32)
