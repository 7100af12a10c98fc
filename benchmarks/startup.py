"""What takes time besides decoding: starting up, compiling, and a prompt that was seen before.

python -m benchmarks.startup [--model NAME] [--dtype int8]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from unittest import mock

import click
from transformers import AutoConfig

import boolang
from boolang.common.options import DEFAULT_MODEL

from .timing import in_turn, print_ratio, seconds
from .workloads import WORKLOADS, document

BARE_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
output = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(output[0, -1:]), flush=True)
"""
IMPORTS = """
import sys, transformers, boolang.cli, boolang.vm, boolang.backends.hf.backend
transformers.AutoTokenizer, getattr(transformers, sys.argv[1])
print(flush=True)
"""
SOURCES = {
    "4,096 variants": "{a|b}{c&d}{e~f}" * 4,
    "4,096 variants in one chain": "|".join(map(str, range(4096))),
    "a megabyte of escaped text": boolang.escape('{"key": "a|b & c~"}\\\n' * 50_000),
}


def _to_first_byte(*arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not process.stdout.read(1):
            raise click.ClickException(f"{command} printed nothing")
        elapsed = time.perf_counter() - start
        process.kill()
    return elapsed


def _second_question(model: str, rounds: int) -> None:
    vm = boolang.VM(model, device="cpu")
    text, times = document(vm, 800), {"first": [], "second": []}
    for number in range(rounds):
        for turn, question in ("first", "Who is speaking"), ("second", "Where does it happen"):
            program = boolang.compile(f"{number}. {{{text}~}}\nQuestion: {question}?\nAnswer:")
            times[turn].append(seconds(partial(vm.generate, program, max_tokens=1)))
    print_ratio("first token, 800 tokens: first / second question", times, "first", "second")


def _stored_weights(run: list[str], model: str, rounds: int) -> None:
    """A start that converts the weights, one that finds them stored, and the imports alone."""
    architecture = AutoConfig.from_pretrained(model).architectures[0]
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, BOOLANG_CACHE=cache):
        print(f"a first start: {_to_first_byte(*run):.1f} s", flush=True)
        contenders = {
            "second": partial(_to_first_byte, *run),
            "imports": partial(_to_first_byte, "-c", IMPORTS, architecture),
        }
        print_ratio("a later start / the imports", in_turn(contenders, rounds), *contenders)


def _compiling(rounds: int) -> None:
    for label, source in SOURCES.items():
        times = [seconds(partial(boolang.compile, source)) for _ in range(rounds)]
        print(f"compiling {label}: {statistics.median(times):.3f} s")
    disasm = ["-m", "boolang", "disasm", "-e", WORKLOADS["seven"]]
    print(f"disasm: {statistics.median(_to_first_byte(*disasm) for _ in range(9)):.3f} s")


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--start-only", is_flag=True, help="Leave out compiling and the second question.")
@click.option("--dtype", type=click.Choice(["int8", "int4"]), help="Time only its stored weights.")
def main(model: str, rounds: int, start_only: bool, dtype: str | None) -> None:
    run = ["-m", "boolang", "run", "-m", model, "--device", "cpu", "--greedy", "-e"]
    if dtype:
        _stored_weights([*run, WORKLOADS["pair"], "--dtype", dtype], model, rounds)
        return
    if not start_only:
        _compiling(rounds)
        _second_question(model, rounds)
    contenders = {
        "run": partial(_to_first_byte, *run, WORKLOADS["pair"]),
        "bare": partial(_to_first_byte, "-c", BARE_SCRIPT, model, WORKLOADS["plain"]),
    }
    print_ratio(
        "start to first token: run / bare script", in_turn(contenders, rounds), "run", "bare"
    )


if __name__ == "__main__":
    main()
