"""What a lower precision costs: LAMBADA's `sentence` formula, and the KL from float32.

python -m benchmarks.precision [--model NAME] [--data FILE]
"""

from functools import partial
from itertools import islice

import click
import torch
from tqdm import trange

import boolang
from boolang.common.options import DEFAULT_MODEL
from boolang.experiments import lambada, lambada_data

NARROW = ("bfloat16", "int8")
PROGRAM = lambada.FORMULAS["sentence"].program
CHUNK = 25


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--data", help="The test set; downloaded if left out.")
@click.option("--limit", default=1000, show_default=True)
@click.option("--dtype", "narrow", multiple=True, default=NARROW, show_default=True)
def main(model: str, data: str | None, limit: int, narrow: tuple[str, ...]) -> None:
    passages = lambada_data.read_passages(data or lambada_data.download())[:limit]
    exact = None
    for dtype in "float32", *narrow:
        backend = boolang.TransformersBackend.from_pretrained(
            model, device="cpu", dtype=dtype, cache_tokens=200 * CHUNK
        )
        vm, correct, logprobs = boolang.VM(backend), 0, []
        outcomes = lambada.evaluate(vm, passages, [lambada.Condition(PROGRAM, "token")])
        for start in trange(0, len(passages), CHUNK, desc=dtype, disable=None):
            correct += sum(is_right for (is_right,) in islice(outcomes, CHUNK))
            logprobs += _calibrated(vm, passages[start : start + CHUNK])
        got = torch.stack(logprobs)
        exact = got if exact is None else exact
        divergence = (exact.exp() * (exact - got)).sum(-1).mean()
        print(f"{dtype:9} {correct} of {len(passages)}, KL {divergence:.2g}", flush=True)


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
