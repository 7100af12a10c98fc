"""On a GPU, with random weights: 8 variants against one, and a pair against transformers' guidance.

python -m benchmarks.gpu [SIZE...]

The sizes are xl (3 GB of weights, held twice), 8b (16 GB, held twice) and tiny, which checks the
script on any device.
"""

from functools import partial

import click
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import boolang
from boolang.backends.devices import choose_device, half_dtype
from boolang.common.options import DEFAULT_MODEL

from . import stock
from .timing import cold_seconds, in_turn, print_ratio, seconds
from .workloads import SNAKE, TOKENS, WORKLOADS, variant_tokens

SIZES = {
    "xl": {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
    "8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4},
}
SOURCES = {**WORKLOADS, "eight": SNAKE.format("{old|young} {red&blue} {snake~mammal}")}


def _measure(size: str, rounds: int) -> None:
    device = choose_device(None)
    with device:
        config = AutoConfig.for_model(**SIZES[size])
        model = AutoModelForCausalLM.from_config(config, dtype=half_dtype(device)).eval()
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    vm = boolang.VM(boolang.TransformersBackend(model, tokenizer, pack=True, cache_tokens=0))
    vm.backend.eos_ids = frozenset()
    programs = {name: boolang.compile(SOURCES[name]) for name in ("plain", "pair", "eight")}
    # Both sides end by reading a token, which waits for the device.
    contenders = {
        name: partial(cold_seconds, vm, program, max_tokens=TOKENS, greedy=True)
        for name, program in programs.items()
    }
    guided = partial(stock.generate, model, variant_tokens(vm, programs["pair"]), TOKENS)
    contenders["guidance"] = partial(seconds, guided)
    in_turn(contenders, 1)
    times = in_turn(contenders, rounds)
    place = torch.cuda.get_device_name() if device.type == "cuda" else device
    print(f"{size}, {model.dtype} on {place}")
    print_ratio("8 variants / one", times, "eight", "plain")
    print_ratio("pair: transformers / boolang", times, "guidance", "pair")


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1, type=click.Choice(SIZES), metavar="[SIZE]...")
@click.option("--rounds", default=5, show_default=True)
def main(sizes: list[str], rounds: int) -> None:
    if not torch.accelerator.is_available() and set(sizes) != {"tiny"}:
        raise click.ClickException("there is no GPU here, so only the size tiny can run")
    for size in sizes or ("xl", "8b"):
        _measure(size, rounds)


if __name__ == "__main__":
    main()
