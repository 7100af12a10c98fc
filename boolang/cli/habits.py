from pathlib import Path
from typing import Any

import click

from ..batching.runner import Runner
from ..bytecode.binding import Params
from ..common.display import to_json
from ..tuning.phrases import DEFAULT_TOP, plan_for, repeated_phrases
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    model_options,
    param_options,
    program_options,
    run_options,
    with_header_bans,
)
from .output import echo_json, report
from .table_common import (
    OUTPUT,
    Layout,
    check_outputs,
    overwrite_option,
    program_and_table,
    settled,
    table_options,
)
from .table_job import finished_job


@click.command("habits")
@click.argument("arguments", nargs=-1, metavar="[FILE] ROWS")
@click.option("--top", default=DEFAULT_TOP, show_default=True, help="The most phrases to list.")
@click.option("-o", "--output", type=OUTPUT, help="Keep the replies here, or carry on.")
@overwrite_option
@table_options
@program_options
@param_options
@model_options
@run_options()
@json_option
def command(
    arguments: tuple[str, ...],
    top: int,
    output: Path | None,
    overwrite: bool,
    layout: Layout,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """List the openings and phrases that replies repeat, as a ban file.

    Each has its share of the replies. ROWS is read as by batch.

    \b
    boolang habits bot.bool messages.csv > habits.json
    """
    if str(output) == "-":
        raise click.UsageError("Standard output holds the list, so -o needs a file.")
    program, rows = program_and_table(source, arguments)
    plan = plan_for(program, params, with_header_bans(program, options), top, layout.column)
    model = settled(model, program)
    check_outputs([output], arguments)
    with finished_job(
        lambda rows, count: Runner(model.load(), plan).records(rows),
        plan,
        model,
        rows,
        params,
        sheet=layout.sheet,
        output=output,
        overwrite=overwrite,
        keeps_records=True,
    ) as (results, _):
        assert results
        phrases = repeated_phrases(plan, results.in_order(), top)
    if not phrases:
        report("note", "no phrase is in a twentieth of the replies, beyond what their prompts hold")
    elif as_json:
        for phrase in phrases:
            echo_json(phrase._asdict())
    else:
        pairs = ",\n".join(f"  {to_json([each.text, round(each.share, 3)])}" for each in phrases)
        click.echo(f"[\n{pairs}\n]".encode())  # a ban file is UTF-8, whatever the locale
        openings = sum(each.is_opening for each in phrases)
        kinds = f"openings ({openings}) and then other phrases ({len(phrases) - openings})"
        hint = "delete those that you do not mind, and give the file to tune --avoid-file"
        report("note", f"these are {kinds}, with their shares of the replies\n  hint: {hint}")
