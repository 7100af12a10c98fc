"""boolang against stock transformers and llama.cpp, on the CPU, with no speculation.

python -m benchmarks.speed [--model NAME] [--dtype TYPE]... [--gguf TYPE FILE]... [PART...]

The parts are agreement, decoding, llama, variants, step, samples and memory.
See docs/performance.md.
"""

import multiprocessing
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, cached_property, partial
from itertools import islice, pairwise, product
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
from boolang.common.options import DEFAULT_MODEL, DTYPES

from . import stock
from .timing import cold_seconds, endless_vm, forget, in_turn, print_ratio, seconds
from .workloads import MESSAGES, TOKENS, WORKLOADS, document, long8, support_bot, variant_tokens

PARTS = ("agreement", "decoding", "llama", "variants", "step", "samples", "memory")
GREEDY = {"max_tokens": TOKENS, "greedy": True, "speculate": False}
SAMPLES = 64
PROMPT_TOKENS = 512

warnings.filterwarnings("ignore", ".*not an even mix")  # of `seven`, where only time matters


class Bench:
    def __init__(
        self, name: str, rounds: int, dtypes: Sequence[str], workloads: Sequence[str]
    ) -> None:
        """The parts that take one precision take the first."""
        self.name, self.rounds, self.dtypes, self._workloads = name, rounds, dtypes, workloads
        self.vm_in = cache(lambda dtype: endless_vm(name, dtype=dtype))
        self.vm = self.vm_in(dtypes[0])
        sources = {**WORKLOADS, "long8": long8(self.vm)}
        self.programs = {name: boolang.compile(source) for name, source in sources.items()}
        self.variants = {name: variant_tokens(self.vm, p) for name, p in self.programs.items()}

    @cached_property
    def model(self) -> Any:
        return _stock_model(self.name)

    def _chosen(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in (self._workloads or names)]

    def agreement(self) -> None:
        errors = []
        for name, program in self.programs.items():
            tokens = self.vm.generate(program, **GREEDY)[0].token_ids
            errors += [self._error(variant, tokens) for variant in self.variants[name]]
            if tokens != _stock_tokens(self.model, program, self.variants[name]):
                raise click.ClickException(f"{name}: the tokens differ from stock code's")
        print(f"all {len(self.programs)} workloads give the same {TOKENS} tokens as stock code")
        print(f"log-probabilities are at most {max(errors):.5f} from separate float32 passes")

    def decoding(self) -> None:
        stock.generate(self.model, self.variants["pair"], 2)  # to warm it up
        for name in self._chosen(self.programs):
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

    def llama(self, files: Sequence[tuple[str, str]]) -> None:
        """Each file against boolang in the precision that it is paired with."""
        jobs = {name: (self.programs[name], [{}], TOKENS) for name in ("pair", "seven")}
        jobs["prompt"] = boolang.compile(document(self.vm, PROMPT_TOKENS)), [{}], 1
        rows = [{"message": message} for message in MESSAGES]
        jobs["table"] = boolang.compile(support_bot(self.vm)), rows, TOKENS
        for name in self._chosen(jobs):
            program, rows, tokens = jobs[name]
            prompts = [each for row in rows for each in variant_tokens(self.vm, program, row)]
            contenders = {}
            for dtype, path in files:
                contenders[dtype] = partial(_rows_seconds, self.vm_in(dtype), program, rows, tokens)
                _llama(path).prepare(prompts, tokens)
                contenders[path] = partial(seconds, partial(_llama(path).decode, prompts, tokens))
            times = in_turn(contenders, self.rounds)
            for dtype, path in files:
                print_ratio(f"{name}: {Path(path).name} / {dtype}", times, path, dtype)

    def against_plain(self) -> None:
        for dtype in self.dtypes:
            vm = self.vm_in(dtype)
            runs = {n: partial(cold_seconds, vm, self.programs[n], **GREEDY) for n in WORKLOADS}
            times = in_turn(runs, self.rounds)
            for name in "pair", "seven":
                print_ratio(f"{name} / plain, {dtype}", times, name, "plain")

    def step(self) -> None:
        contenders = {}
        for dtype in self.dtypes:
            vm = self.vm_in(dtype)
            layers = [m for m in vm.backend._model.modules() if isinstance(m, KernelLinear)]
            arrays = (
                a for m in layers for a in (m.matrix.panels, m.matrix.scales) if a is not None
            )
            contenders[f"{dtype} read"] = _quickest_read(sum(each.nbytes for each in arrays))
            for name in "pair", "seven":
                contenders[f"{dtype} {name}"] = partial(_step_seconds, vm, self.programs[name])
        times = in_turn(contenders, self.rounds)
        for dtype, name in product(self.dtypes, ("pair", "seven")):
            label = f"a {name} step / a read of the weights, {dtype}"
            print_ratio(label, times, f"{dtype} {name}", f"{dtype} read")
        for wide, narrow in pairwise(self.dtypes):
            print_ratio(f"a pair step, {wide} / {narrow}", times, f"{wide} pair", f"{narrow} pair")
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

    def memory(self) -> None:
        work = [(n, self.programs[n], self.variants[n]) for n in self._chosen(self.programs)]
        spawn = multiprocessing.get_context("forkserver")  # a child of ours would inherit our peak
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            for side in (*self.dtypes, *["transformers"] * ("float32" in self.dtypes)):
                sizes = pool.submit(_peaks, self.name, work, side).result()
                print(f"{side}, MiB:", *(f"{name} {size:,.0f}" for name, size in sizes.items()))


def _rows_seconds(
    vm: boolang.VM, program: boolang.Program, rows: list[dict[str, str]], tokens: int
) -> float:
    forget(vm)
    options = GREEDY | {"max_tokens": tokens}
    return seconds(lambda: list(vm.run(vm.prepare(program, row, **options) for row in rows)))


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
    is_ours = side != "transformers"
    loaded = endless_vm(name, dtype=side) if is_ours else _stock_model(name)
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
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    type=click.Choice(DTYPES),
    help="Else those of --gguf, or float32, int8 and int4.",
)
@click.option(
    "--gguf",
    "files",
    multiple=True,
    type=(click.Choice(DTYPES), click.Path(exists=True)),
    metavar="TYPE FILE",
    help="For `llama`: a precision, and the same model's file to run against it.",
)
@click.option(
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice([*WORKLOADS, "long8", "prompt", "table"]),
    help="Only this one, in `decoding`, `llama` and `memory`.",
)
@click.option("--sample-tokens", default=128, show_default=True)
def main(
    parts: list[str],
    model: str,
    rounds: int,
    dtypes: list[str],
    files: list[tuple[str, str]],
    workloads: list[str],
    sample_tokens: int,
) -> None:
    dtypes = dtypes or list(dict(files)) or ["float32", "int8", "int4"]
    bench = Bench(model, rounds, dtypes, workloads)
    print(f"{model}, {torch.get_num_threads()} threads, {native.describe()}")
    print(f"medians of {rounds} rounds, with the range")
    special = {
        "llama": partial(bench.llama, files),
        "variants": bench.against_plain,
        "samples": partial(bench.samples, sample_tokens),
    }
    for part in parts or PARTS:
        (special.get(part) or getattr(bench, part))()


if __name__ == "__main__":
    main()
