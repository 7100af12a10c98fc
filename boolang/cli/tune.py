import csv
import functools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ..batching.identity import digest_of, identify
from ..batching.results import open_results
from ..batching.tables import read_table
from ..bytecode.binding import Params
from ..common.errors import OptionError
from ..common.files import replacing, writing
from ..common.options import RULES
from ..experiments.words_plot import check_plot_path
from ..tuning.grid import Setting
from ..tuning.metrics import METRICS
from ..tuning.plot import plot_tuning
from ..tuning.saving import as_bytecode, as_source, header_changes
from ..tuning.study import Study, Table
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
from .tune_report import measure_name, print_json, print_report


@click.command("tune")
@click.argument("arguments", nargs=-1, metavar="[FILE] ROWS")
@click.option(
    "--try",
    "tries",
    multiple=True,
    metavar="NAME=A,B...",
    help='Values of a parameter or an option; put "quotes" around one with a comma. Repeatable.',
)
@click.option(
    "--gold", default="gold", show_default=True, metavar="COLUMN", help="The right answers."
)
@click.option("--choices", metavar="COLUMN", help="Answer with the best of this column's list.")
@click.option("--continuation", multiple=True, help="Answer with the best of these. Repeatable.")
@click.option(
    "--metric",
    type=click.Choice(list(METRICS), case_sensitive=False),
    default="exact",
    show_default=True,
    help="How an answer is judged. With no choices, answers are generated.",
)
@click.option("--test", metavar="TABLE", help="The held-out rows.  [default: half of ROWS]")
@click.option("--save", type=OUTPUT, help="Write the program with the best values in its header.")
@click.option("--plot", type=OUTPUT, help="Draw the result into this .png, .svg or .pdf.")
@click.option("-o", "--output", type=OUTPUT, help="Keep each row's result here, or carry on.")
@overwrite_option
@program_options
@param_options
@model_options
@run_options(*RULES)
@json_option
def command(
    arguments: tuple[str, ...],
    tries: tuple[str, ...],
    gold: str,
    choices: str | None,
    continuation: tuple[str, ...],
    metric: str,
    test: str | None,
    save: Path | None,
    plot: Path | None,
    output: Path | None,
    overwrite: bool,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Choose settings on half of a table, and test the gain on the rest.

    ROWS is read as by batch. The best setting is compared with the plain prompt, which is the
    program's first variant alone. --seed divides the rows, and is 0 unless given.

    \b
    boolang tune prompt.bool table.jsonl --choices choices --try w=0,0.5,1,2 --try rule=token,whole
    """
    if test == "-" and "-" in arguments:
        raise click.UsageError("Only one file can come from standard input.")
    if str(output) == "-":
        raise click.UsageError("Standard output holds the report, so -o needs a file.")
    program, rows = program_and_table(source, arguments)
    options = with_header_bans(program, options)
    study = Study(program, params, options, gold, choices, continuation, metric, _grid(tries))
    plan, loaded = study.plan, settled(model, program)
    check_outputs([output, plot], arguments)
    check_outputs([output, plot, save], [rows, test])  # --save may rewrite the program itself
    if plot:
        check_plot_path(plot)
    if output:
        warn_if_named_as_a_table(output, f"name it {output.stem}.jsonl")

    def program_with(setting: Setting) -> str:
        values, tried = study.grid.split(setting)
        values, tried = {**params, **values}, study.options | tried
        changes = header_changes(program, values, tried, model.model, model.models)
        is_bytecode = save and save.suffix.lower() == ".boolc"
        return (as_bytecode if is_bytecode else as_source)(program, changes)

    if save:
        program_with(study.grid.settings[0])  # what cannot be saved is refused before the work

    with ExitStack() as stack:

        def table(path: str) -> Table:
            stream, name = stack.enter_context(open_table(path)), table_name(path)
            wanted, required = [*plan.wanted, gold], [*plan.required, gold]
            remedies = {gold: "give --gold COLUMN for the right answers"}
            return name, read_table(stream, name, wanted, required, remedies)

        examples = stack.enter_context(study.reading(table(rows), table(test) if test else None))
        results, done = None, 0
        if output:
            content = digest_of(examples.digests)
            identity = identify(plan, content, loaded.name(), loaded.dtype, loaded.models)
            identity["tuning"] = digest_of([list(study.grid.axes.items()), metric])
            results = stack.enter_context(
                open_results(
                    output, len(examples), identity, plan.seed, keeps_seed=True, overwrite=overwrite
                )
            )
            if done := results.tally.rows:
                report("note", f"carrying on: {output} has {done:,} of {len(examples):,} rows")
        load = functools.cache(loaded.load)
        if done < len(examples):
            load()  # before the bar starts its clock
        with progress_bar(len(examples), "row", initial=done, smoothing=0) as bar:
            tuning = study.run(load, examples, results, bar.update)

    (print_json if as_json else print_report)(study, tuning)
    if save:
        with replacing(save) as file:
            file.write(program_with(tuning.best))
        report("note", f"{save} has the program with these settings")
    if plot:
        with writing(plot):
            plot_tuning(study.grid, tuning, measure_name(study), plot)


def _grid(tries: Sequence[str]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for text in tries:
        name, equals, values = text.partition("=")
        if not equals:
            raise OptionError(f"--try takes a name, = and values with commas, not {text!r:.60}")
        try:  # a wording may hold a line break, which csv takes for the end of a row
            (cells,) = csv.reader([values.replace("\n", "\0")], strict=True)
        except csv.Error:
            hint = 'put the whole value in quotes, and write a quote inside it as ""'
            raise OptionError(f"--try has a stray quote: {text!r:.60}", hint=hint) from None
        grid.setdefault(name.strip(), []).extend(each.replace("\0", "\n") for each in cells or [""])
    return grid
