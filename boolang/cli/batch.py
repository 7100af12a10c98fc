import functools
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import IO, Any

import click

from ..batching.cluster import LOCAL, check_address
from ..batching.columns import Rows, find_column
from ..batching.export import check_export_path, export_table
from ..batching.identity import identify, survey
from ..batching.plan import BatchPlan
from ..batching.results import Results, Tally, open_results
from ..batching.runner import Numbered, Records, Runner, pending
from ..batching.tables import read_table
from ..batching.writing import CARRIES_ON, scratch_file
from ..bytecode.binding import Params
from ..common.display import to_json
from ..common.errors import BoolangError
from ..common.files import writing
from ..common.options import RULES
from .common import (
    ModelChoice,
    ProgramSource,
    model_options,
    param_options,
    program_options,
    run_options,
    with_header_bans,
)
from .output import progress_bar, report
from .table_common import (
    OUTPUT,
    check_outputs,
    open_table,
    overwrite_option,
    program_and_table,
    settled,
    table_name,
    warn_if_named_as_a_table,
)

RowRunner = Callable[[Numbered, int | None], Records]


@click.command("batch")
@click.argument("arguments", nargs=-1, metavar="[FILE] ROWS")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="The JSONL file to write, or to carry on.  [default: standard output]",
)
@overwrite_option
@click.option("--export", type=OUTPUT, help="Write the results as a .csv or .tsv, in row order.")
@click.option("--score", multiple=True, metavar="COLUMN", help="Score this column. Repeatable.")
@click.option("--choices", metavar="COLUMN", help="Score each text in this column's list.")
@click.option("--continuation", multiple=True, help="Score this text for each row. Repeatable.")
@click.option(
    "--ray",
    is_flag=False,
    flag_value=LOCAL,
    metavar="[ADDRESS]",
    help="Run on the Ray cluster at this address, or on a new local one.",
)
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    help="With --ray: copies of the model.  [default: one a GPU, or else one a node]",
)
@program_options
@param_options
@model_options
@run_options(*RULES)
@click.option("--json", is_flag=True, hidden=True, expose_value=False)  # records always are
def command(
    arguments: tuple[str, ...],
    output: Path | None,
    overwrite: bool,
    export: Path | None,
    score: tuple[str, ...],
    choices: str | None,
    continuation: tuple[str, ...],
    ray: str | None,
    workers: int | None,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
) -> None:
    """Generate from, or score, each row of a table.

    ROWS is a JSONL, CSV or TSV file, or - for standard input. Its columns fill the program's
    parameters. If the job is stopped, the same command carries it on.

    \b
    boolang batch -e 'The \\(animal){~ with legs} is' animals.csv -o out.jsonl
    """
    if workers and ray is None:
        raise click.UsageError("--workers needs --ray.")
    check_address(ray or LOCAL)
    program, rows = program_and_table(source, arguments)
    options = with_header_bans(program, options)
    plan = BatchPlan(program, params, options, score, continuation, choices)
    model = settled(model, program)
    prints = str(output) == "-" or not (output or export)
    output = None if str(output) == "-" else output
    check_outputs([output, export], arguments)
    if export:
        check_export_path(export)
    if output:
        warn_if_named_as_a_table(output, f"for a table: -o {output.stem}.jsonl --export FILE.csv")

    def engine(rows: Numbered, count: int | None) -> Records:
        if ray is None:
            return Runner(model.load(), plan).records(rows)
        from ..batching.distributed import records_on_ray

        use_gpus = model.device != "cpu"
        return records_on_ray(
            model.load, plan, rows, count, address=ray, workers=workers, use_gpus=use_gpus
        )

    with ExitStack() as stack:
        stream = stack.enter_context(open_table(rows))
        if beside := output or export:
            stream = _private_copy(stream, stack.enter_context(scratch_file(beside.parent)), beside)
        table = _Table(stream, table_name(rows), plan, params)
        results = None
        if output:
            identity = identify(plan, table.digest, model.name(), model.dtype, model.models)
            keeps_seed = plan.settings.seed is not None
            results = stack.enter_context(
                open_results(
                    output,
                    table.count or 0,
                    identity,
                    plan.seed,
                    keeps_seed=keeps_seed,
                    overwrite=overwrite,
                )
            )
            plan.seed = results.job["seed"]
        elif export:
            scratch = stack.enter_context(scratch_file(export.parent))
            results = Results(scratch, str(export), table.count or 0, {}, when_full=None)
        tally = _run(engine, table, results, output, prints)
        if export and results:
            export_table(results.in_order, export)
            report("note", f"{export} has the table")
    if tally.first_error:
        row, reason = tally.first_error
        count = f"{tally.errors:,} of {tally.rows:,} rows failed"
        report("warning", f"{count}; the first is row {row}: {reason}")


def _private_copy(stream: IO[bytes], copy: IO[bytes], beside: Path) -> IO[bytes]:
    """A table that can be read twice even from a pipe, and that no edit changes during the job."""
    with writing(f"a working copy of the table beside {beside}", CARRIES_ON):
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
    return copy


class _Table:
    def __init__(self, stream: IO[bytes], name: str, plan: BatchPlan, params: Params) -> None:
        read = functools.partial(read_table, stream, name, plan.wanted, plan.required)
        self.count: int | None = None  # a pipe's is not known
        if stream.seekable():
            start = stream.tell()
            self.count, self.digest = survey(read(), name, plan)
            stream.seek(start)
        rows = read()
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
