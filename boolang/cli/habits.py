from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from ..bytecode.binding import Params
from ..common.display import excerpt, to_json
from ..scoring import meaning
from ..tuning.phrases import DEFAULT_TOP, habits_candidate, repeated_phrases, replies_of
from .batch import started
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import echo_json, report
from .table_common import (
    OUTPUT,
    TableFlags,
    check_outputs,
    overwrite_option,
    program_and_table,
    progress,
    table_options,
    worker_for,
)

_MOST_GROUPS = 6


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
    table: TableFlags,
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """List what a model's replies repeat: by meaning, and as a ban file.

    Each habit has its share of the replies. ROWS is read as by batch.

    \b
    boolang habits --system prompt.txt chats.jsonl -m MODEL > habits.json
    """
    if str(output) == "-":
        raise click.UsageError("Standard output holds the list, so -o needs a file.")
    program, path = program_and_table(source, arguments)
    candidate = habits_candidate(program, params, options, table.reading, top)
    check_outputs([output], arguments)
    with ExitStack() as stack:
        worker = worker_for(stack, model, [program])
        name, rows = table.open(stack, path, (candidate.reader.wanted, candidate.reader.required))
        files = output, overwrite
        run, candidate = started(stack, candidate, name, rows, worker, progress, *files, seed=0)
        run.write([candidate], numbers := range(len(run.rows)))
        replies, prompts = replies_of(candidate, (run.record(candidate, row) for row in numbers))
    if groups := meaning.groups(replies, min(top, _MOST_GROUPS)):
        shares = (
            f"{len(each.replies) / len(replies):6.0%}  {excerpt(each.sentence, 200)}"
            for each in groups
        )
        lines = ["by meaning, the replies repeat these", *shares]
        report("note", "\n".join([*lines, "  hint: give one to tune --habit"]))
    phrases = repeated_phrases(replies, prompts, top)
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
