import functools
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import click

from ..bytecode.binding import Params
from ..common.display import to_json
from ..common.errors import OptionError
from ..common.files import is_seekable, writing
from ..common.options import RULES
from ..runs.batching import batch_candidate, run_of_one, streamed
from ..runs.candidate import Candidate
from ..runs.file import open_run_file
from ..runs.inputs import WarnOnce
from ..runs.replies import Record, as_cells
from ..runs.run import Progress, Run, check_readable, failure_warning
from ..runs.workers import Worker
from ..tables.columns import find_column
from ..tables.export import Exported, check_export, export_table
from ..tables.reading import TableReader
from ..tables.stored import storing_rows
from .common import (
    ModelChoice,
    ProgramSource,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import report
from .table_common import (
    OUTPUT,
    RayFlags,
    TableFlags,
    check_outputs,
    overwrite_option,
    program_and_table,
    progress,
    ray_options,
    table_options,
    warn_if_named_as_a_table,
    worker_for,
)


@click.command("batch")
@click.argument("arguments", nargs=-1, metavar="[FILE] ROWS")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The JSONL file to write, or to carry on.  [default: standard output]",
)
@overwrite_option
@click.option("--export", type=OUTPUT, help="Write the results as a .csv, .tsv or .xlsx.")
@click.option("--score", multiple=True, metavar="COLUMN", help="Score this column. Repeatable.")
@click.option("--choices", metavar="COLUMN", help="Score each text in this column's list.")
@click.option("--continuation", multiple=True, help="Score this label for each row. Repeatable.")
@ray_options
@table_options
@program_options
@param_options
@model_options
@run_options(*RULES)
def command(
    arguments: tuple[str, ...],
    output: Path | None,
    overwrite: bool,
    export: Path | None,
    score: tuple[str, ...],
    choices: str | None,
    continuation: tuple[str, ...],
    cluster: RayFlags,
    table: TableFlags,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
) -> None:
    """Generate from, or score, each row of a table.

    ROWS is a JSONL, CSV, TSV or .xlsx file, or - for standard input. Its columns fill the program's
    parameters. If the job is stopped, the same command carries it on.

    \b
    boolang batch -e 'The \\(animal){~ with legs} is' animals.csv -o out.jsonl
    """
    program, path = program_and_table(source, arguments)
    reading = table.reading._replace(score=score, choices=choices, continuation=continuation)
    candidate = batch_candidate(program, params, options, reading)
    prints = str(output) == "-" or not (output or export)
    output = None if str(output) == "-" else output
    check_outputs([output, export], arguments)
    if export:
        check_export(export)
    if output:
        warn_if_named_as_a_table(output, f"for a table: -o {output.stem}.jsonl --export FILE.csv")
    stdout = sys.stdout  # which is redirected while Ray runs
    # Records that stream to the screen are their own sign of progress.
    shown = functools.partial(progress, hidden=prints and stdout.isatty())

    def echo(record: Record) -> None:
        with writing("standard output", "with -o FILE, a job that stops can carry on"):
            click.echo(to_json(record).encode(), stdout)

    with ExitStack() as stack:
        worker = worker_for(stack, model, [program], cluster)
        name, rows = table.open(stack, path, (candidate.reader.wanted, candidate.reader.required))
        failures: dict[int, str] = {}
        total = 0
        if path == "-" and not (output or export or is_seekable(sys.stdin.buffer)):
            records = streamed(worker, candidate, _noting_columns(name, rows, params))
            with shown("", "row", None, 0) as advance:
                for total, record in enumerate(records, 1):  # noqa: B007
                    failures |= {record["row"]: record["error"]} if "error" in record else {}
                    echo(record)
                    advance()
        else:
            files = output, overwrite, export
            run, candidate = started(stack, candidate, name, rows, worker, shown, *files)
            numbers = range(total := len(run.rows))
            for record in run.writing([candidate], numbers):
                if prints:
                    echo(record)
            if output:
                report("note", f"{output} has {total:,} rows")
            if export:
                separator = None if path.lower().endswith(".tsv") else rows.separator
                export_table(functools.partial(_exported, run, candidate), export, separator)
                report("note", f"{export} has the table")
            failures = run.failures([candidate], numbers)
    if failures:
        report("error", failure_warning(failures, total).message)
        raise click.exceptions.Exit(1)


def started(
    stack: ExitStack,
    candidate: Candidate,
    name: str,
    table: TableReader,
    worker: Worker,
    shown: Progress,
    output: Path | None,
    overwrite: bool,
    export: Path | None = None,
    seed: int | None = None,
) -> tuple[Run, Candidate]:
    """A run of one candidate. Working files go beside those that the user named."""
    rows, warn = stack.enter_context(storing_rows(output or export)), WarnOnce()
    numbers = rows.extend(_noting_columns(name, table, candidate.params))
    check_readable(candidate, rows, numbers, name, warn)
    if export:
        check_export(export, len(rows))
    file = stack.enter_context(open_run_file(output, len(rows), overwrite, export))
    run, candidate = run_of_one(candidate, rows, file, worker, shown, warn, seed)
    done = sum(1 for _ in file.rows(run.key(candidate))) if file.jobs else 0
    if done == len(rows):
        report("note", f"{output} already has all {done:,} rows; --overwrite runs them again")
    elif done:
        report("note", f"carrying on: {output} has {done:,} of {len(rows):,} rows")
    return run, candidate


def _exported(run: Run, candidate: Candidate) -> Iterator[Exported]:
    """Cells come from the table, for their values, unless version 1 read it in its own way."""
    for number in range(len(run.rows)):
        record = run.record(candidate, number)
        cells = record["input"] if record["job"]["version"] == 1 else run.rows[number]
        yield cells if isinstance(cells, dict) else {}, as_cells(record)


def _noting_columns(name: str, rows: TableReader, params: Params) -> Iterator[object]:
    if (first := next(rows, None)) is None:
        raise OptionError(f"{name} has no rows")
    for param in params:
        if isinstance(first, dict) and find_column(param, first):
            report("note", f"{param} is a column, so --set fills only the rows that lack it")
    return chain([first], rows)
