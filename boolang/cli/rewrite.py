import sys
from dataclasses import asdict
from typing import Any

import click

from ..bytecode.binding import Params
from ..common.display import printable
from ..common.errors import OptionError
from ..common.files import read_stream, read_text
from ..masked.settings import DEFAULT_HIDE, DEFAULT_PASSES, DEFAULT_RATE, REWRITE_OPTIONS
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    param_options,
    program_options,
    run_options,
)
from .masked_common import load_reader, masked_model_options
from .output import echo, echo_json, report


@click.command("rewrite")
@click.argument("arguments", nargs=-1, metavar="[FILE] [TEXT_FILE]")
@program_options
@param_options
@masked_model_options
@click.option("--passes", default=DEFAULT_PASSES, show_default=True, help="Number of passes.")
@click.option(
    "--rate",
    default=f"{DEFAULT_RATE:.0%}",
    show_default=True,
    metavar="SHARE",
    help="The share of the words that a pass picks, as in 0.3 or 30%.",
)
@click.option(
    "--hide",
    default=",".join(map(str, DEFAULT_HIDE)),
    show_default=True,
    metavar="M,R,L",
    help="How many of the picked words are masked, made random and left.",
)
@click.option(
    "--keep", multiple=True, metavar="WORD,...", help="Never change these words. Repeatable."
)
@run_options(*REWRITE_OPTIONS)
@json_option
def command(
    arguments: tuple[str, ...],
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    passes: int,
    rate: str,
    hide: str,
    keep: tuple[str, ...],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Revise a text, word by word, toward what a program asks.

    The text stands at \\(text). It comes from TEXT_FILE, from standard input for -, or from
    --set text=WORDS. Each pass's changes go to standard error, and the result to standard output.

    \b
    boolang rewrite -e '{A poem about the sea.~A poem.} \\(text)' poem.txt
    """
    if arguments.count("-") > 1:
        raise click.UsageError("Standard input can hold the program or the text, not both.")
    program, files = source.load_first(arguments)
    if len(files) > 1:
        raise click.UsageError("Give one text file.")
    text = None
    if files:
        text = read_stream(sys.stdin.buffer, "<stdin>") if files[0] == "-" else read_text(files[0])
    from ..masked.rewriting import RewriteRequest

    request = RewriteRequest(program, text, params, passes, _share(rate), hide, keep, **options)
    text = request.text
    for number, done in enumerate(request.run(load_reader(model, program)), 1):
        text = done.text
        if as_json:
            echo_json({"pass": number, **asdict(done), "seed": request.seed})
        else:
            changes = ", ".join(f"{change.old} → {change.new}" for change in done.changes)
            click.echo(printable(f"pass {number} of {passes}: {changes or 'no change'}"), err=True)
    if not as_json:
        if request.options.seed is None:
            report("note", f"--seed {request.seed} repeats this run")
        echo(text)


def _share(rate: str) -> float:
    try:
        share = float(rate[:-1]) / 100 if rate.endswith("%") else float(rate)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise OptionError(f"rate must be a share up to 1, such as 0.15 or 15%, not {rate!r:.60}")
    return share
