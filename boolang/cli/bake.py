import dataclasses
import functools
import gc
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..baking.pipeline import Bake
from ..baking.plan import DEFAULT_GGUF_TYPE, GGUF_TYPES, BakePlan, Training, checked_gguf_type
from ..baking.verdict import SIDES, Baking
from ..bytecode.binding import Params
from ..common.display import excerpt, listed, to_json
from ..scoring.goal import Goal
from ..scoring.page import write_page
from ..tables.stored import storing_rows
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    loading,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import echo, echo_json, echo_table, report
from .table_common import (
    TableFlags,
    check_outputs,
    goal_options,
    program_and_table,
    progress,
    report_option,
    table_options,
    worker_for,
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
    help="Write the model here, or carry on.",
)
@click.option(
    "--prompt",
    metavar="FILE",
    help="The prompt that the adapter is for, as a program.  [default: the plain prompt]",
)
@click.option(
    "--gguf-type",
    metavar="TYPE",
    help=f"Of model.gguf: {listed(GGUF_TYPES, 'or')}.  [default: {DEFAULT_GGUF_TYPE}]",
)
@click.option("--merge", is_flag=True, help="Also write the whole model for transformers.")
@click.option("--rank", default=Training.rank, show_default=True, help="The adapter's rank.")
@click.option("--epochs", default=Training.epochs, show_default=True, help="Passes over the rows.")
@click.option(
    "--learning-rate", default=Training.learning_rate, show_default=True, help="At its peak."
)
@report_option
@goal_options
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
    gguf_type: str | None,
    merge: bool,
    rank: int,
    epochs: int,
    learning_rate: float,
    page: Path | None,
    goal: Goal,
    table: TableFlags,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Distil a program into a model for Ollama, llama.cpp, LM Studio or vLLM.

    ROWS is read as by batch. The program writes a reply to each, and a LoRA adapter learns to
    write so with no steering. Some rows are held out to measure it. --seed is 0 unless given.

    \b
    boolang bake calm.bool chats.jsonl -o calm/
    """
    if prompt == "-" and "-" in arguments:
        raise click.UsageError("Only one file can come from standard input.")
    if str(output) == "-":
        raise click.UsageError("Standard output holds the report, so -o needs a folder.")
    gguf_type = checked_gguf_type(gguf_type)
    program, path = program_and_table(source, arguments)
    for_files = dataclasses.replace(source, expressions=())
    student = None if prompt is None else for_files.load(prompt)
    training = Training(rank, epochs, learning_rate)
    plan = BakePlan(program, student, params, options, table.reading, goal, training)
    check_outputs([page], [*arguments, prompt])
    settings = {name: getattr(model, name) for name in ("device", "dtype", "trust_remote_code")}
    with ExitStack() as stack:
        worker = worker_for(stack, model, [program, plan.goal.naming_judges(program)])
        load_frozen = worker.load

        def load() -> "VM":
            vm = load_frozen()
            gc.unfreeze()  # or its memory would not be freed for training
            return vm

        worker.load = load
        name, rows = table.open(stack, path, plan.columns())
        (stored := stack.enter_context(storing_rows())).extend(rows)
        shown = functools.partial(progress, logs=True)
        job = Bake(plan, stored, name, worker, settings, output, shown)
        if job.folder.manifest:
            state = "is baked already" if job.folder.is_finished else "is partly baked: carrying on"
            report("note", f"{output} {state}")
        with loading(worker.model):  # it keeps the libraries quiet from here on
            from ..baking import student as _  # noqa: F401
        baking = job.run(merge, gguf_type, remeasures=bool(page))

    if page and baking.comparison:
        write_page(page, baking.comparison, "baked", baking.verdict, program.source)
        report("note", f"{page} has the verdict and every held-out reply")
    if as_json:
        echo_json(baking.figures() | {"examples": baking.examples})
    else:
        _print_report(baking)
    report("note", job.next_steps)


def _print_report(baking: Baking) -> None:
    rows = f"The {baking.rows:,} held-out rows, after training on {baking.training_rows:,}"
    echo(f"{rows}. Baked is {baking.measured_on or 'the adapter'}:\n")
    echo_table(*baking.table())
    for example in baking.examples:
        echo(f"\nrow {example['row']}: {excerpt(example['input'], 90)}")
        for side in SIDES:
            text = example[side]
            shown = text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
            echo(f"  {side:<8} {to_json(shown)}")
    echo("\n" + "\n".join(filter(None, [baking.verdict, baking.damage])))
