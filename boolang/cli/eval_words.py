import secrets
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..bytecode.binding import Params
from ..bytecode.program import bind, unused_parameters
from ..common.display import to_json
from ..common.errors import BoolangError, OptionError
from ..common.options import resolve_options
from ..experiments import words
from ..experiments.words_plot import check_plot_path, plot_counts
from .common import (
    ModelChoice,
    ProgramSource,
    json_option,
    model_options,
    param_options,
    program_options,
    run_options,
)
from .output import check_output_path, echo_json, echo_table, progress_bar, report
from .windows import expand_patterns

_DEFAULT_SAMPLES = 200
_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.command("words")
@click.argument("files", nargs=-1, metavar="A B...", callback=expand_patterns)
@program_options
@click.option(
    "--words",
    "groups",
    multiple=True,
    required=True,
    metavar="WORD,WORD...",
    help="A group of words, counted as one. Repeatable.",
)
@click.option("-n", type=int, help=f"Samples of each program.  [default: {_DEFAULT_SAMPLES}]")
@click.option(
    "--alternative",
    type=click.Choice(words.ALTERNATIVES),
    default="two-sided",
    show_default=True,
    help="What to test: that B's rate differs from A's, is less, or is greater.",
)
@click.option("--save", type=_OUTPUT, help="Write the samples to this new JSONL file.")
@click.option("--plot", type=_OUTPUT, help="Draw the result into this .png, .svg or .pdf.")
@param_options
@model_options
@run_options(without=["n", "greedy"])
@json_option
def command(
    files: Sequence[str],
    source: ProgramSource,
    groups: Sequence[str],
    n: int | None,
    alternative: str,
    save: Path | None,
    plot: Path | None,
    params: Params,
    model: ModelChoice,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Test whether programs differ in how often they write some words.

    The programs are the files and then each -e. Each is compared with the first, A, and all are
    judged for fluency by A's first variant.
    """
    programs = source.load_each(files)
    if len(programs) < 2:
        raise click.UsageError("Give two different programs, or more.")
    word_groups = [[word.strip() for word in group.split(",") if word.strip()] for group in groups]
    if not all(word_groups):
        raise OptionError("--words needs at least one word")
    judge = next(iter(programs.values()))
    first = resolve_options({"n": _DEFAULT_SAMPLES}, judge.header.options, options, {"n": n})
    words.check_sample_count(first.n)
    found = []
    for program in programs.values():
        own = resolve_options(program.header.options, options)
        binding = bind(program, params, bool(own.balance))
        found += binding.warnings(own.chat, balance=own.balance)
    unused = {
        name: "" for name in params if all(name not in p.parameters for p in programs.values())
    }
    for warning in found + unused_parameters(judge, unused):
        warnings.warn(warning, stacklevel=1)
    if plot:
        check_output_path(plot, *files)
        check_plot_path(plot)
    if save:
        check_output_path(save)
        if save.exists():
            raise BoolangError(f"{save} already exists", hint="remove it, or name another file")
    vm = model.load_for_all(list(programs.values()))

    seed = secrets.randbits(32) if first.seed is None else first.seed
    samples: dict[str, list[words.Sample]] = {name: [] for name in programs}
    with ExitStack() as stack:
        bar = stack.enter_context(progress_bar(first.n * len(programs), "sample", smoothing=0))
        saved = save and stack.enter_context(save.open("x", encoding="utf-8", newline=""))
        for side, (name, program) in enumerate(programs.items()):
            # The test assumes independent sides, so each has a seed of its own.
            settings = {**options, "n": first.n, "seed": seed + side, "greedy": False}
            for sample in words.draw_samples(vm, program, judge, params, **settings):
                samples[name].append(sample)
                bar.update()
                if saved:
                    print(to_json({"program": name, **asdict(sample)}), file=saved, flush=True)

    counts = [words.count_words(samples, group, alternative) for group in word_groups]
    _print_counts([count for group in counts for count in group], alternative, as_json)
    if first.seed is None:
        report("note", f"--seed {seed} repeats this run")
    if plot:
        plot_counts(counts, plot)


def _print_counts(counts: Sequence[words.Count], alternative: str, as_json: bool) -> None:
    if as_json:
        for count in counts:
            echo_json({**asdict(count), "alternative": alternative})
        return
    rows = [
        [
            ",".join(count.words),
            count.program,
            f"{count.count}/{count.total}",
            f"{count.count / count.total:.1%}",
            "{:.1%} to {:.1%}".format(*count.interval),
            "" if count.p is None else f"{count.p:.2g}",
            "" if count.nll is None else f"{count.nll:.2f}",
        ]
        for count in counts
    ]
    headings = ["words", "program", "samples", "rate", "95% interval", f"p ({alternative})", "NLL"]
    echo_table(headings, rows, text_columns=2)
