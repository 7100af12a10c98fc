"""A tuning from its tables to its result, carrying on from any replies that are stored."""

from collections.abc import Iterable
from pathlib import Path

from ..common.errors import notes
from ..runs.file import VERSION_1, open_run_file
from ..runs.inputs import WarnOnce, warn
from ..runs.run import Progress, Run, check_readable, no_progress
from ..runs.workers import Worker
from ..tables.stored import storing_rows
from . import version_1
from .result import Tuning
from .tuner import Tuner

NamedRows = tuple[str, Iterable[object]]


def run_tuning(
    tuner: Tuner,
    worker: Worker,
    table: NamedRows,
    test: NamedRows | None = None,
    output: Path | None = None,
    overwrite: bool = False,
    progress: Progress = no_progress,
) -> Tuning:
    if test and not tuner.chooses:
        warn(f"with nothing to try, only {test[0]} is used")
        table, test = test, None
    with storing_rows(output) as rows:
        warn_once, tables = WarnOnce(), []
        for name, each in filter(None, [table, test]):
            tables.append(numbers := rows.extend(each))
            check_readable(tuner.program, rows, numbers, name, warn_once)
            tuner.check_rows(rows, numbers, name)
        parts = tuner.split(rows, *tables)
        with open_run_file(output, len(rows), overwrite) as file:
            run = Run(rows, file, worker, tuner.seed, progress, warn_once)
            if VERSION_1 in file.jobs and (finished := version_1.take_up(tuner, run, tables)):
                return finished
            if file.jobs:
                notes.info(f"{output} has replies already, and only those it lacks are written")
            return tuner.tune(run, parts)
