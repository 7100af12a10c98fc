import math
from typing import Any

import click

from ..bytecode.binding import Params
from ..bytecode.instructions import has_roles
from ..common.display import to_json
from ..common.options import SCORING_OPTIONS, resolve_options
from .common import (
    ModelChoice,
    ProgramSource,
    conversation_options,
    json_option,
    param_options,
    program_options,
    run_options,
    scoring_model_options,
)
from .output import echo, echo_json, report


@click.command("score")
@click.argument("arguments", nargs=-1, metavar="[FILE] CONTINUATION...")
@program_options
@param_options
@conversation_options
@scoring_model_options
@run_options(*SCORING_OPTIONS)
@json_option
def command(
    arguments: tuple[str, ...],
    source: ProgramSource,
    params: Params,
    messages: list[dict[str, Any]] | None,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Rank continuations by their probability under a program.

    A continuation follows the prompt exactly, so most start with a space:

    \b
    boolang score -e 'The {river~money} bank was full of' ' mud' ' cash'
    """
    program, continuations = source.load_first(arguments)
    if not continuations:
        raise click.UsageError("Give at least one continuation to score.")
    settings = resolve_options(program.header.options, options)
    vm = model.load(program, params, messages)
    scores = vm.score(program, continuations, params, messages=messages, **options)

    is_chat = settings.chat or messages
    ends_in_word = not is_chat and program.variants(params)[0][-1:].strip()
    if ends_in_word and not has_roles(program.loads[0]) and continuations[0][:1].isalnum():
        report("note", f"{to_json(continuations[0])} is scored with no space before it")

    best = max(scores)
    odds = [math.exp(score - best) if score > -math.inf else 0.0 for score in scores]
    if not as_json:
        is_logprob = settings.rule != "whole" and not settings.per
        echo(f"{'logprob' if is_logprob else 'score':>8}   share  continuation")
    for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
        text, score, share = continuations[index], scores[index], odds[index] / (sum(odds) or 1)
        if as_json:
            logprob = score if math.isfinite(score) else None
            echo_json({"continuation": text, "logprob": logprob, "share": share})
        else:
            echo(f"{score:8.3f}  {share:6.1%}  {to_json(text)}")
