from pathlib import Path
from typing import Any

import click

from ..batching.cluster import LOCAL, check_address
from ..batching.export import check_export
from ..batching.plan import BatchPlan
from ..batching.runner import Numbered, Records, Runner
from ..bytecode.binding import Params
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
from .output import report
from .table_common import (
    OUTPUT,
    Layout,
    check_outputs,
    overwrite_option,
    program_and_table,
    settled,
    table_options,
    warn_if_named_as_a_table,
)
from .table_job import finished_job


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
@table_options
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
    layout: Layout,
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
    if workers and ray is None:
        raise click.UsageError("--workers needs --ray.")
    check_address(ray or LOCAL)
    program, rows = program_and_table(source, arguments)
    options = with_header_bans(program, options)
    plan = BatchPlan(program, params, options, score, continuation, choices, layout.column)
    model = settled(model, program)
    prints = str(output) == "-" or not (output or export)
    output = None if str(output) == "-" else output
    check_outputs([output, export], arguments)
    if export:
        check_export(export)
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

    job = finished_job(
        engine,
        plan,
        model,
        rows,
        params,
        sheet=layout.sheet,
        output=output,
        overwrite=overwrite,
        prints=prints,
        export=export,
    )
    with job as (_, tally):
        if tally.first_error:
            row, reason = tally.first_error
            count = f"{tally.errors:,} of {tally.rows:,} rows failed"
            report("warning", f"{count}; the first is row {row}: {reason}")
