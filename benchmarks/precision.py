"""What a lower precision costs: LAMBADA's `sentence` formula, and the KL from float32.

python -m benchmarks.precision [--model NAME] [--data FILE] [--dtype TYPE]... [--gguf FILE]...
"""

import gc
from functools import partial
from pathlib import Path

import click
import torch
from tqdm import trange

import boolang
from boolang.common.options import DEFAULT_MODEL
from boolang.experiments import lambada, lambada_data

NARROW = ("bfloat16", "int8", "int4")
PROGRAM = lambada.FORMULAS["sentence"].program
CHUNK = 5


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--data", help="The test set; downloaded if left out.")
@click.option("--limit", default=1000, show_default=True)
@click.option("--dtype", "narrow", multiple=True, default=NARROW, show_default=True)
@click.option("--gguf", "files", multiple=True, help="The same model, to run on llama.cpp.")
def main(
    model: str, data: str | None, limit: int, narrow: tuple[str, ...], files: tuple[str, ...]
) -> None:
    passages = lambada_data.read_passages(data or lambada_data.download())[:limit]
    load = partial(boolang.TransformersBackend.from_pretrained, model)
    loaders = {dtype: partial(load, dtype=dtype) for dtype in ("float32", *narrow)}
    loaders |= {Path(path).name: partial(boolang.LlamaCppBackend, path) for path in files}
    exact = None
    for label, loader in loaders.items():
        correct, got = _run(boolang.VM(loader(device="cpu", cache_tokens=200 * CHUNK)), passages)
        gc.collect()  # or the models would all be in memory together
        exact = got if exact is None else exact
        each = (exact.exp() * (exact - got)).sum(-1)
        kl = f"{each.mean():.2g} ± {each.std() / len(each) ** 0.5:.1g}, median {each.median():.2g}"
        print(f"{label:24} {correct} of {len(passages)}, KL {kl}", flush=True)


def _run(vm: boolang.VM, passages: list[str]) -> tuple[int, torch.Tensor]:
    """How many it gets right, and its distribution on each."""
    correct, logprobs = 0, []
    for start in trange(0, len(passages), CHUNK, disable=None):
        chunk = passages[start : start + CHUNK]
        outcomes = lambada.evaluate(vm, chunk, [lambada.Condition(PROGRAM, "token")])
        correct += sum(is_right for (is_right,) in outcomes)
        logprobs += _calibrated(vm, chunk)
    return correct, torch.stack(logprobs)


def _calibrated(vm: boolang.VM, passages: list[str]) -> list[torch.Tensor]:
    """The distribution at each passage's end. The passages are still in the prefix cache."""
    seen = {}

    def note(index: int, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        seen[index] = scores[0]
        return scores

    questions = (lambada.ask(vm, passage, "token") for passage in passages)
    jobs = (
        vm.prepare(PROGRAM, params, max_tokens=1, logits_processors=[partial(note, index)])
        for index, (params, _) in enumerate(questions)
    )
    return [seen[index] for index in range(len(list(vm.run(jobs))))]


if __name__ == "__main__":
    main()
