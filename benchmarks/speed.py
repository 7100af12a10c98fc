"""boolang against stock transformers and llama.cpp, on the CPU, with no speculation.

python -m benchmarks.speed [--model NAME] [--gguf FILE]... [--gguf-quantised FILE]... [PART...]

The parts are agreement, decoding, llama, variants, step, precision, samples and memory.
See docs/performance.md.
"""

import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import boolang
from boolang.backends.hf import native
from boolang.backends.hf.layers import KernelLinear
from boolang.backends.hf.native.matrix import Arena, Matrix
from boolang.common.limits import MIB
from boolang.common.options import DEFAULT_MODEL

from . import stock
from .timing import cold_seconds, endless_vm, forget, in_turn, print_ratio, seconds
from .workloads import TOKENS, WORKLOADS, document, long8, variant_tokens

PARTS = ("agreement", "decoding", "llama", "variants", "step", "precision", "samples", "memory")
GREEDY = {"max_tokens": TOKENS, "greedy": True, "speculate": False}
SAMPLES = 64
PROMPT_TOKENS = 512

warnings.filterwarnings("ignore", ".*not an even mix")  # of `seven`, where only time matters


class Bench:
    def __init__(
        self, name: str, rounds: int, exact: Sequence[str], quantised: Sequence[str]
    ) -> None:
        self.name, self.rounds, self.exact, self.quantised = name, rounds, exact, quantised
        self.vm = endless_vm(name)
        sources = {**WORKLOADS, "long8": long8(self.vm)}
        self.programs = {name: boolang.compile(source) for name, source in sources.items()}
        self.variants = {name: variant_tokens(self.vm, p) for name, p in self.programs.items()}

    @cached_property
    def model(self) -> Any:
        return _stock_model(self.name)

    @cached_property
    def int8(self) -> boolang.VM:
        return endless_vm(self.name, dtype="int8")

    def agreement(self) -> None:
        errors = []
        for name, program in self.programs.items():
            tokens = self.vm.generate(program, **GREEDY)[0].token_ids
            errors += [self._error(variant, tokens) for variant in self.variants[name]]
            if tokens != _stock_tokens(self.model, program, self.variants[name]):
                raise click.ClickException(f"{name}: the tokens differ from stock code's")
        print(f"all {len(self.programs)} workloads give the same {TOKENS} tokens as stock code")
        print(f"log-probabilities are at most {max(errors):.5f} from separate float32 passes")

    def decoding(self, names: Sequence[str]) -> None:
        stock.generate(self.model, self.variants["pair"], 2)  # to warm it up
        for name in names or self.programs:
            program = self.programs[name]
            theirs = partial(
                seconds, partial(_stock_tokens, self.model, program, self.variants[name])
            )
            ours = partial(cold_seconds, self.vm, program, **GREEDY)
            times = in_turn({"theirs": theirs, "ours": ours}, self.rounds)
            print_ratio(f"{name}: transformers / boolang", times, "theirs", "ours")

    @torch.inference_mode()
    def _error(self, prompt: list[int], output: list[int]) -> float:
        row, count = boolang.Row(tuple(prompt), output), len(output) + 1
        ours = self.vm.backend.last_logits([row], [count])
        self.vm.backend.release([row])
        theirs = self.model(torch.tensor([row.tokens]), logits_to_keep=count).logits[0]
        return float((ours.log_softmax(-1) - theirs.log_softmax(-1)).abs().max())

    def llama(self) -> None:
        jobs = {name: (self.programs[name], TOKENS) for name in ("pair", "seven")}
        jobs[f"{PROMPT_TOKENS} tokens"] = boolang.compile(document(self.vm, PROMPT_TOKENS)), 1
        for label, files in ("boolang", self.exact), ("int8", self.quantised):
            for name, (program, tokens) in jobs.items() if files else ():
                vm, options = (
                    self.int8 if label == "int8" else self.vm,
                    GREEDY | {"max_tokens": tokens},
                )
                contenders = {label: partial(cold_seconds, vm, program, **options)}
                for path in files:
                    decode = partial(_llama(path).decode, variant_tokens(vm, program))
                    contenders[path] = partial(seconds, partial(decode, tokens))
                    decode(min(tokens, 2))
                times = in_turn(contenders, self.rounds)
                for path in files:
                    print_ratio(f"{name}: {Path(path).name} / {label}", times, path, label)

    def against_plain(self) -> None:
        for label, vm in ("as stored", self.vm), ("int8", self.int8):
            runs = {n: partial(cold_seconds, vm, self.programs[n], **GREEDY) for n in WORKLOADS}
            times = in_turn(runs, self.rounds)
            for name in "pair", "seven":
                print_ratio(f"{name} / plain, {label}", times, name, "plain")

    def step(self) -> None:
        for label, vm in ("as stored", self.vm), ("int8", self.int8):
            layers = [m for m in vm.backend._model.modules() if isinstance(m, KernelLinear)]
            read = _quickest_read(sum(layer.matrix.panels.nbytes for layer in layers))
            steps = {n: partial(_step_seconds, vm, self.programs[n]) for n in ("pair", "seven")}
            times = in_turn({**steps, "read": read}, self.rounds)
            for name in steps:
                print_ratio(f"a {name} step / a read of the weights, {label}", times, name, "read")
        shares = [self._share_outside_the_backend() for _ in range(self.rounds)]
        print(
            f"seven, sampled: the VM and the sampler take {statistics.median(shares):.1%} of a step"
        )

    def _share_outside_the_backend(self) -> float:
        logits, inside = self.vm.backend.logits, []

        def timed(rows: list[boolang.Row]) -> torch.Tensor:
            start, result = time.perf_counter(), logits(rows)
            inside.append(time.perf_counter() - start)
            return result

        with mock.patch.object(self.vm.backend, "logits", timed):
            pieces = self.vm.stream(self.programs["seven"], max_tokens=16, speculate=False)
            stamps = [time.perf_counter() for _ in pieces]
        return 1 - sum(inside[1:]) / (stamps[-1] - stamps[0])

    def precision(self) -> None:
        narrow = {"bfloat16": endless_vm(self.name, dtype="bfloat16"), "int8": self.int8}
        contenders = {
            dtype: partial(cold_seconds, vm, self.programs["pair"], **GREEDY)
            for dtype, vm in {"default": self.vm, **narrow}.items()
        }
        times = in_turn(contenders, self.rounds)
        for dtype in narrow:
            print_ratio(f"pair: default / {dtype}", times, "default", dtype)

    def samples(self, tokens: int) -> None:
        """One round, in which the two take turns at every step."""
        program, variants, ours = self.programs["pair"], self.variants["pair"], []
        forget(self.vm)
        pieces = self.vm.stream(program, n=SAMPLES, max_tokens=tokens, speculate=False)

        def our_step() -> None:
            ours.append(seconds(lambda: list(islice(pieces, SAMPLES))))

        work = (self.model, program, variants, tokens, SAMPLES, our_step)
        both = seconds(partial(stock.padded_batch, *work))
        times = {"theirs": [both - sum(ours)], "ours": [sum(ours)]}
        print_ratio(f"{SAMPLES} samples of pair: transformers / boolang", times, "theirs", "ours")

    def memory(self, names: Sequence[str]) -> None:
        work = [(name, self.programs[name], self.variants[name]) for name in names or self.programs]
        spawn = multiprocessing.get_context("forkserver")  # a child of ours would inherit our peak
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            for side in "transformers", "boolang", "int8":
                sizes = pool.submit(_peaks, self.name, work, side).result()
                print(f"{side}, MiB:", *(f"{name} {size:,.0f}" for name, size in sizes.items()))


def _quickest_read(size: int) -> Callable[[], float]:
    """Times a read of this many bytes, by whichever of torch and the kernel is the quicker."""
    weights = torch.from_numpy(np.ones((size // 4096, 1024), np.float32))  # in huge pages
    matrix = Matrix(native.kernel(), weights, torch.float32, Arena())
    ones = torch.ones(1024)
    readers = [weights.sum, partial(torch.mv, weights, ones), partial(matrix.multiply, ones)]

    def median_seconds(reader: Callable[[], Any]) -> float:
        return statistics.median(seconds(reader) for _ in range(5))

    return partial(median_seconds, min(readers, key=median_seconds))


def _step_seconds(vm: boolang.VM, program: boolang.Program) -> float:
    stamps = [time.perf_counter() for _ in vm.stream(program, **GREEDY | {"max_tokens": 16})]
    return float(np.median(np.diff(stamps)))


@cache
def _llama(path: str) -> Any:
    from .llama_baseline import LlamaBaseline

    return LlamaBaseline(path)


def _stock_model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _stock_tokens(model: Any, program: boolang.Program, variants: list[list[int]]) -> list[int]:
    if len(variants) <= 2:
        return stock.generate(model, variants, TOKENS)
    return stock.padded_batch(model, program, variants, TOKENS)[0]


def _peaks(name: str, work: list[Any], side: str) -> dict[str, float]:
    """In a fresh process: its peak resident memory after each workload, and the last's KV cache."""
    is_ours, dtype = side != "transformers", "int8" if side == "int8" else None
    loaded = endless_vm(name, dtype=dtype) if is_ours else _stock_model(name)
    sizes = {}
    for workload, program, variants in work:
        if is_ours:
            forget(loaded)
            loaded.generate(program, **GREEDY)
            sizes["KV"] = loaded.backend._runner.cache.nbytes / MIB
        elif len(variants) <= 2:
            stock.generate(loaded, variants, TOKENS)
        else:
            sizes["KV"] = stock.padded_batch(loaded, program, variants, TOKENS)[1] / MIB
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        sizes[workload] = peak / (MIB if sys.platform == "darwin" else 1024)
    return sizes


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS), metavar="[PART]...")
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--rounds", default=5, show_default=True)
@click.option("--gguf", multiple=True, help="The same model as a GGUF file of its stored width.")
@click.option("--gguf-quantised", multiple=True, help="The same, quantised. It runs against int8.")
@click.option(
    "--workload",
    multiple=True,
    type=click.Choice([*WORKLOADS, "long8"]),
    help="Only this one, in `decoding` and `memory`.",
)
@click.option("--sample-tokens", default=128, show_default=True)
def main(
    parts: list[str],
    model: str,
    rounds: int,
    gguf: list[str],
    gguf_quantised: list[str],
    workload: list[str],
    sample_tokens: int,
) -> None:
    bench = Bench(model, rounds, gguf, gguf_quantised)
    print(f"{model}, {torch.get_num_threads()} threads, {native.describe()}")
    print(f"medians of {rounds} rounds, with the range")
    for part in parts or PARTS:
        if part == "samples":
            bench.samples(sample_tokens)
        elif part == "variants":
            bench.against_plain()
        elif part in ("decoding", "memory"):
            getattr(bench, part)(workload)
        else:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
