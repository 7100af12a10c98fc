import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..baking.pipeline import Bake, Source
from ..baking.plan import BakePlan, Training
from ..baking.rows import Rows
from ..baking.verdict import SIDES, Baking
from ..batching.tables import read_table
from ..batching.writing import scratch_file
from ..bytecode.binding import Params
from ..common.display import excerpt, to_json
from ..tuning.replies import Habit
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    loading,
    model_options,
    param_options,
    program_options,
    run_options,
    with_header_bans,
)
from .output import echo, echo_json, echo_table, progress_bar, report
from .table_common import (
    Layout,
    avoid_options,
    open_table,
    program_and_table,
    settled,
    table_name,
    table_options,
)

if TYPE_CHECKING:
    from ..vm import VM

_SHOWN_CHARACTERS = 200


@click.command("bake")
@click.argument("arguments", nargs=-1, metavar="[FILE] ROWS")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Write the adapter here, or carry on.",
)
@click.option(
    "--prompt",
    metavar="FILE",
    help="The prompt that the adapter is for, as a program.  [default: the first variant]",
)
@click.option("--merge", is_flag=True, help="Also write the whole model, with the adapter in it.")
@click.option("--rank", default=Training.rank, show_default=True, help="The adapter's rank.")
@click.option("--epochs", default=Training.epochs, show_default=True, help="Passes over the rows.")
@click.option(
    "--learning-rate", default=Training.learning_rate, show_default=True, help="At its peak."
)
@avoid_options
@table_options
@program_options
@param_options
@model_options
@run_options()
@json_option
def command(
    arguments: tuple[str, ...],
    output: Path,
    prompt: str | None,
    merge: bool,
    rank: int,
    epochs: int,
    learning_rate: float,
    habit: Habit,
    layout: Layout,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Distil a program into a LoRA adapter for vLLM, llama.cpp or Ollama.

    ROWS is read as by batch. The program writes a reply to each, and the adapter learns to write
    so with no steering. Some rows are held out to measure it. --seed is 0 unless given.

    \b
    boolang bake bot.bool messages.csv -o calm/ --avoid sorry --avoid 'apolog*'
    """
    if prompt == "-" and "-" in arguments:
        raise click.UsageError("Only one file can come from standard input.")
    if str(output) == "-":
        raise click.UsageError("Standard output holds the report, so -o needs a folder.")
    program, table = program_and_table(source, arguments)
    options = with_header_bans(program, options)
    student = None if prompt is None else source.load_each([prompt])[prompt]
    plan = BakePlan(
        program,
        student,
        params,
        options,
        habit,
        Training(rank, epochs, learning_rate),
        layout.column,
    )
    chosen = settled(model, program)

    def load() -> "VM":
        vm = chosen.load()
        gc.unfreeze()  # or its memory would not be freed for training
        return vm

    settings = {name: getattr(chosen, name) for name in ("device", "dtype", "trust_remote_code")}
    base = Source(chosen.name(), settings, load, chosen.models)
    with scratch_file() as file:
        with open_table(table) as stream:
            name = table_name(table)
            rows = Rows(
                read_table(stream, name, plan.wanted, plan.required, sheet=layout.sheet),
                name,
                plan,
                file,
            )
        job = Bake(plan, rows, base, output, _progress)
        if job.folder.manifest:
            state = "is baked already" if job.folder.is_finished else "is partly baked: carrying on"
            report("note", f"{output} {state}")
        with loading(base.name):  # it keeps the libraries quiet from here on
            from ..baking import student as _  # noqa: F401
        baking = job.run(merge)

    if as_json:
        echo_json(baking.figures() | {"examples": baking.examples})
    else:
        _print_report(baking)
    report("note", f"{output / 'README.md'} has the prompt to use, and each engine's command")


@contextmanager
def _progress(stage: str, unit: str, total: int, done: int) -> Iterator[Callable[[], object]]:
    with progress_bar(total, unit, initial=done, smoothing=0, desc=stage) as bar:
        if bar.disable:
            report("note", f"{stage}: {total - done:,} {unit}{'s' * (total - done != 1)}")
        yield bar.update


def _print_report(baking: Baking) -> None:
    echo(f"The {baking.rows:,} held-out rows, after training on {baking.training_rows:,}:\n")
    echo_table(*baking.table())
    for example in baking.examples:
        echo(f"\nrow {example['row']}: {excerpt(example['input'], 90)}")
        for side in SIDES:
            text = example[side]
            shown = text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
            echo(f"  {side:<8} {to_json(shown)}")
    echo(f"\n{baking.verdict}")
