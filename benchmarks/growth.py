"""How time and memory grow with variants, prompts, outputs and samples.

python -m benchmarks.growth [--model NAME] [--chart FILE]
"""

from typing import Any

import click
from transformers import AutoModelForCausalLM

import boolang
from boolang.common.limits import MIB
from boolang.common.options import DEFAULT_MODEL

from . import stock
from .timing import endless_vm, seconds
from .workloads import TOKENS, WORKLOADS, document, variant_tokens

CHOICES = (
    "old|new big|small red|blue hot|cold wet|dry wild|tame fast|slow dark|pale thin|fat cat|dog"
)
SHARED_TOKENS, STEPS = 100, 8
MOST_PADDED = 64  # variants; past this the padded batch takes minutes


def _measure(vm: boolang.VM, label: str, source: str, **options: Any) -> float:
    runner, program = vm.backend._runner, boolang.compile(source)
    runner.forget()  # so that the slots count this run alone
    elapsed = seconds(lambda: vm.generate(program, seed=0, speculate=False, **options))
    job = vm.prepare(program)
    written = options["max_tokens"] * options.get("n", 1) * len(program.loads)
    distinct = job.prompt_tokens + written
    print(
        f"{label:22} {distinct:7,} tokens {elapsed:7.2f} s {1000 * elapsed / distinct:6.1f} ms "
        f"{runner.cache.nbytes / MIB:6,.0f} MiB of KV",
        flush=True,
    )
    return elapsed


def _variants(vm: boolang.VM, groups: int) -> tuple[str, float]:
    choices = "".join(f" {{{choice}}}" for choice in CHOICES.split()[:groups])
    source = document(vm, SHARED_TOKENS) + choices
    return source, _measure(vm, f"{2**groups:,} variants", source, max_tokens=STEPS)


def _against_padding(vm: boolang.VM, name: str) -> dict[str, dict[int, float]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    program = boolang.compile(WORKLOADS["pair"])
    stock.padded_batch(model, program, variant_tokens(vm, program), 2)  # to warm it up
    times: dict[str, dict[int, float]] = {"boolang": {}, "transformers, padded batch": {}}
    for groups in range(11):
        count = 2**groups
        source, times["boolang"][count] = _variants(vm, groups)
        if count <= MOST_PADDED:
            program = boolang.compile(source)
            work = (model, program, variant_tokens(vm, program), STEPS)
            padded = seconds(lambda work=work: stock.padded_batch(*work))
            times["transformers, padded batch"][count] = padded
            print(f"{'  padded batch':37} {padded:7.2f} s")
    return times


def _draw(times: dict[str, dict[int, float]], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), dpi=140, layout="constrained")
    axes = figure.subplots()
    for label, line in times.items():
        axes.loglog(list(line), list(line.values()), "o-", label=label)
    counts = list(times["boolang"])
    ticks = [
        t for t in (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if t < 2 * max(times["boolang"].values())
    ]
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set(xlabel="variants", ylabel="seconds", title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--chart", help="Also time a padded batch, and draw both into this image.")
def main(model: str, chart: str | None) -> None:
    vm, pair = endless_vm(model), WORKLOADS["pair"]
    vm.generate(boolang.compile(pair), max_tokens=2)
    if chart:
        title = f"{model}: {SHARED_TOKENS} shared tokens, {STEPS} generated"
        _draw(_against_padding(vm, model), title, chart)
    else:
        for groups in 1, 5, 10:
            _variants(vm, groups)
    for size in 1, 10:
        _measure(vm, f"prompt of {90 * size}", document(vm, 90 * size) + pair, max_tokens=1)
    for size in 1, 10:
        _measure(vm, f"output of {TOKENS * size}", pair, max_tokens=TOKENS * size)
    for size in 1, 10:
        _measure(vm, f"{64 * size} samples", pair, n=64 * size, max_tokens=STEPS)


if __name__ == "__main__":
    main()
