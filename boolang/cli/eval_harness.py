import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from ..bytecode.binding import Params
from ..bytecode.conversation import takes_input
from ..bytecode.program import bind
from ..bytecode.request import check_bound
from ..common.errors import OptionError, require
from ..common.options import RULES
from ..runs.identity import digest_of
from .common import (
    ModelChoice,
    ProgramSource,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import progress_bar

# What lm_eval would pass to a model of its own.
_MODEL_FLAGS = ("--model", "-M", "--model_args", "-a", "--device", "--batch_size", "-b")


@click.command("harness", context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[FILE] -- LM_EVAL_FLAGS...")
@program_options
@param_options
@model_options
@run_options(*RULES, without=["n", "seed"])
def command(
    arguments: tuple[str, ...],
    source: ProgramSource,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
) -> None:
    """Run lm-evaluation-harness's tasks through a program.

    Each request fills \\(input). The flags after -- are those of lm_eval.

    \b
    boolang eval harness -e '\\(input)~Answer:\\:0.5' -- --tasks arc_easy --limit 100
    """
    program, flags = source.load_first(arguments)
    if not takes_input(program):
        raise OptionError("the program has no \\(input)", hint="write it where the request goes")
    bind(program, {**params, "input": "a"})
    check_bound(program, model.models)
    for flag in flags:
        if flag.partition("=")[0] in _MODEL_FLAGS:
            hint = "boolang's own --model and --device go before --, and it sizes its own batches"
            raise OptionError(f"lm_eval's {flag} has no effect on a program", hint=hint)
    registry = require("lm_eval.api.registry", "harness")
    from ..experiments.harness import ProgramModel

    def progress(items: Iterable[Any], total: int) -> Iterable[Any]:
        return progress_bar(total, "request", iterable=items, smoothing=0)

    class Model(ProgramModel):
        def __init__(self, **unused: Any) -> None:  # the harness checks its tasks before this
            name = model.name(program)
            super().__init__(model.load(program), program, params, options, name, progress)

    registry.register_model("boolang")(Model)
    # The harness names a run's folder and its results after this argument.
    file = Path(arguments[0]).stem if source.expression is None else "expression"
    digest = digest_of([program.dumps(), params, options, model.models, model.dtype])
    named = json.dumps({"model": f"{model.name(program)}+{file}-{digest}"})
    own = sys.argv
    sys.argv = ["lm_eval", "run", "--model", "boolang", "--model_args", named, *flags]
    try:
        require("lm_eval.__main__", "harness").cli_evaluate()
    finally:
        sys.argv = own
