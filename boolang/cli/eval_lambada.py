from collections.abc import Sequence

import click

from ..common.errors import OptionError, require
from ..experiments import lambada, lambada_data
from ..scoring.statistics import wilson_interval
from .common import ModelChoice, ProgramSource, json_option, program_options, scoring_model_options
from .output import echo_json, echo_table, progress_bar
from .windows import expand_patterns


@click.command("lambada")
@click.argument("files", nargs=-1, callback=expand_patterns)
@program_options
@click.option("--data", metavar="FILE", help="Passages as JSONL.  [default: download the test set]")
@click.option(
    "--mode",
    type=click.Choice(lambada.MODES, case_sensitive=False),
    default="token",
    show_default=True,
    help="Predict the last token, or the whole last word.",
)
@click.option(
    "--formula",
    "formulas",
    type=click.Choice([*lambada.FORMULAS, "all"], case_sensitive=False),
    multiple=True,
    help="A published formula. Repeatable.  [default: all, unless you give programs]",
)
@click.option("--skip", type=click.IntRange(0), default=0, help="Leave out the first passages.")
@click.option("--limit", type=click.IntRange(1), help="Use at most this many passages.")
@scoring_model_options
@json_option
def command(
    files: Sequence[str],
    source: ProgramSource,
    data: str | None,
    mode: str,
    formulas: Sequence[str],
    skip: int,
    limit: int | None,
    model: ModelChoice,
    as_json: bool,
) -> None:
    """Accuracy on LAMBADA, for the published formulas or your own programs.

    Your programs (FILES, or -e) can use the parameters context, sentence, phrase and word.
    """
    own = source.load_each(files)
    for program in own.values():
        lambada.check_program(program)
    if "all" in formulas or not (formulas or own):
        formulas = list(lambada.FORMULAS)
    programs = {name: lambada.FORMULAS[name].program for name in formulas} | own
    require("nltk", "eval")
    passages = lambada_data.read_passages(data or lambada_data.download())[skip:][:limit]
    if not passages:
        raise OptionError(f"--skip {skip} leaves no passages")
    vm = model.load_for_all(list(own.values()))

    conditions = [lambada.Condition(program, mode) for program in programs.values()]
    outcomes = lambada.evaluate(vm, passages, conditions)
    with progress_bar(len(passages), "passage", iterable=outcomes) as bar:
        totals = [sum(column) for column in zip(*bar, strict=True)]

    rows = []
    for name, correct in zip(programs, totals, strict=True):
        accuracy, (low, high) = correct / len(passages), wilson_interval(correct, len(passages))
        formula = None if name in own else lambada.FORMULAS[name]
        published = formula.published[lambada.MODES.index(mode)] if formula else None
        if as_json:
            counts = {"formula": name, "mode": mode, "correct": correct, "total": len(passages)}
            rates = {"accuracy": accuracy, "interval": [low, high]}
            echo_json({**counts, **rates, "published": published and round(published / 100, 4)})
        interval, figure = f"{low:.1%} to {high:.1%}", f"{published:.2f}%" if published else ""
        rows.append([name, f"{correct}/{len(passages)}", f"{accuracy:.2%}", interval, figure])
    if not as_json:
        echo_table(["formula", "correct", "accuracy", "95% interval", "published (GPT-2)"], rows)
