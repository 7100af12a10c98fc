"""The llama.cpp backend: its time against llama.cpp alone, and its agreement with transformers.

python -m benchmarks.gguf speed FILE.gguf...
python -m benchmarks.gguf agreement HuggingFaceTB/SmolLM2-135M-Instruct FILE.gguf...
"""

import statistics
from pathlib import Path

import click
import torch

import boolang

from .llama_baseline import LlamaBaseline
from .timing import cold_seconds, seconds
from .workloads import TOKENS, WORKLOADS, variant_tokens

CHAT = "\\@user Describe a new species of {snake~mammal}."


@click.group(help=__doc__)
def main() -> None: ...


@main.command()
@click.argument("files", nargs=-1, required=True, type=Path)
@click.option("--workload", "names", multiple=True, default=["pair"], type=click.Choice(WORKLOADS))
@click.option("--rounds", default=5)
def speed(files: list[Path], names: list[str], rounds: int) -> None:
    """Medians over rounds that time the two in turn."""
    print(f"{'file':24} {'workload':8} {'llama.cpp':>10} {'boolang':>8} {'ratio':>6}  range")
    for path in files:
        baseline = LlamaBaseline(path)
        vm = boolang.VM(boolang.LlamaCppBackend(path, device="cpu", cache_tokens=0))
        vm.backend.eos_ids = frozenset()  # the baseline never stops early either
        for name in names:
            program = boolang.compile(WORKLOADS[name])
            _, *times = (_round(baseline, vm, program) for _ in range(rounds + 1))
            theirs, ours = map(statistics.median, zip(*times, strict=True))
            ratios = [whole / alone for alone, whole in times]
            print(
                f"{path.name:24} {name:8} {theirs:9.2f}s {ours:7.2f}s "
                f"{statistics.median(ratios):6.2f}  {min(ratios):.2f}-{max(ratios):.2f}",
                flush=True,
            )


def _round(
    baseline: LlamaBaseline, vm: boolang.VM, program: boolang.Program
) -> tuple[float, float]:
    prompts = variant_tokens(vm, program)
    alone = seconds(lambda: baseline.decode(prompts, TOKENS))
    return alone, cold_seconds(vm, program, max_tokens=TOKENS, greedy=True)


@main.command()
@click.argument("model")
@click.argument("files", nargs=-1, required=True, type=Path)
def agreement(model: str, files: list[Path]) -> None:
    """Each file's distribution at every token of the float32 model's own greedy text."""
    reference = boolang.VM(model, device="cpu")
    programs = {name: boolang.compile(text) for name, text in (WORKLOADS | {"chat": CHAT}).items()}
    expected = {name: _follow(reference, program) for name, program in programs.items()}
    print(f"{'file':24} {'workload':8} {'same top':>9} {'mean KL':>9}")
    for path in files:
        vm = boolang.VM(path, device="cpu")
        for name, program in programs.items():
            wanted = expected[name]
            got = _follow(vm, program, wanted.argmax(-1).tolist())
            same = f"{(got.argmax(-1) == wanted.argmax(-1)).sum()}/{len(wanted)}"
            divergence = (wanted.exp() * (wanted - got)).sum(-1).mean()
            print(f"{path.name:24} {name:8} {same:>9} {divergence:9.1e}", flush=True)


def _follow(
    vm: boolang.VM, program: boolang.Program, text: list[int] | None = None
) -> torch.Tensor:
    """The calibrated log-probabilities at each step, along this text or else the greedy one."""
    steps: list[torch.Tensor] = []

    def note(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(scores[0].double().log_softmax(-1))
        if text is None:
            return scores
        return torch.zeros_like(scores).index_fill(-1, torch.tensor(text[len(steps) - 1]), 1)

    vm.generate(program, max_tokens=TOKENS, greedy=True, logits_processors=[note])
    return torch.stack(steps)


if __name__ == "__main__":
    main()
