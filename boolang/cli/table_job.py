"""Runs a program over a table, with progress, carrying on from its output file."""

import functools
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO

import click

from ..batching.columns import Rows, find_column
from ..batching.export import check_export, export_table
from ..batching.identity import identify, survey
from ..batching.plan import BatchPlan
from ..batching.results import Results, Tally, open_results
from ..batching.runner import Numbered, Records, pending
from ..batching.tables import read_table
from ..batching.writing import CARRIES_ON, scratch_file
from ..bytecode.binding import Params
from ..common.display import to_json
from ..common.errors import BoolangError
from ..common.files import is_seekable, writing
from .common import (
    ModelChoice,
)
from .output import progress_bar, report
from .table_common import (
    open_table,
    table_name,
)

RowRunner = Callable[[Numbered, int | None], Records]


@contextmanager
def finished_job(
    engine: RowRunner,
    plan: BatchPlan,
    model: ModelChoice,
    rows: str,
    params: Params,
    *,
    sheet: str | None,
    output: Path | None,
    overwrite: bool,
    keeps_records: bool = False,
    prints: bool = False,
    export: Path | None = None,
) -> Iterator[tuple[Results | None, Tally]]:
    """Run the table `rows`, and `export` it. Working files go beside those that the user named."""
    beside, keeps_records = output or export, keeps_records or bool(export)
    folder = beside.parent if beside else None
    with ExitStack() as stack:
        stream = stack.enter_context(open_table(rows))
        if output or keeps_records:
            stream = _private_copy(stream, stack.enter_context(scratch_file(folder)), beside)
        table = _Table(stream, table_name(rows), plan, params, sheet)
        results, count = None, table.count or 0
        if export:
            check_export(export, count)
        if output:
            identity = identify(plan, table.digest, model.name(), model.dtype, model.models)
            keeps_seed = plan.settings.seed is not None
            results = stack.enter_context(
                open_results(
                    output, count, identity, plan.seed, keeps_seed=keeps_seed, overwrite=overwrite
                )
            )
            plan.seed = results.job["seed"]
        elif keeps_records:
            scratch = stack.enter_context(scratch_file(folder))
            results = Results(scratch, str(beside or "the records"), count, {}, when_full=None)
        tally = _run(engine, table, results, output, prints)
        if export and results:
            is_tsv = rows.lower().endswith(".tsv")
            export_table(results.in_order, export, None if is_tsv else table.separator)
            report("note", f"{export} has the table")
        yield results, tally


def _private_copy(stream: IO[bytes], copy: IO[bytes], beside: Path | None) -> IO[bytes]:
    """A table that can be read twice even from a pipe, and that no edit changes during the job."""
    with writing("a working copy of the table" + f" beside {beside}" * bool(beside), CARRIES_ON):
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
    return copy


class _Table:
    def __init__(
        self, stream: IO[bytes], name: str, plan: BatchPlan, params: Params, sheet: str | None
    ) -> None:
        read = functools.partial(read_table, stream, name, plan.wanted, plan.required, sheet=sheet)
        self.count: int | None = None  # a pipe's is not known
        if is_seekable(stream):
            start = stream.tell()
            self.count, self.digest = survey(read(), name, plan)
            stream.seek(start)
        rows = read()
        self.separator = rows.separator
        if (first := next(rows, None)) is None:
            raise BoolangError(f"{name} has no rows")
        self.rows: Rows = chain([first], rows)
        for param in params:
            if isinstance(first, dict) and find_column(param, first):
                report("note", f"{param} is a column, so --set fills only the rows that lack it")


def _run(
    engine: RowRunner, table: _Table, results: Results | None, path: Path | None, prints: bool
) -> Tally:
    tally = results.tally if results else Tally()
    total, done = table.count, tally.rows
    if done == total:
        report("note", f"{path} already has all {total:,} rows; --overwrite runs them again")
        return tally
    if done:
        report("note", f"carrying on: {path} has {done:,} of {total:,} rows")
    stdout = sys.stdout  # which is redirected while Ray runs
    records = engine(pending(table.rows, results or ()), total and total - done)
    # Records that stream to the screen are their own sign of progress. Rows finish in bursts, so
    # only the mean rate of the whole run tells the time left.
    hidden = prints and stdout.isatty()
    with closing(records), progress_bar(total, "row", hidden, initial=done, smoothing=0) as bar:
        for record in records:
            if prints:
                with writing("standard output", "with -o FILE, a job that stops can carry on"):
                    click.echo(to_json(record).encode(), stdout)
            if results:
                results.append(record)
            else:
                tally.count(record)
            bar.update()
    if path:
        report("note", f"{path} has {tally.rows:,} rows")
    return tally
