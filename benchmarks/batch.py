"""`batch` against single rows and against transformers, and its memory as the rows grow."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import torch
from transformers import AutoModelForCausalLM

import boolang
from boolang.common.options import DEFAULT_MODEL

from .timing import endless_vm, forget, in_turn, print_ratio, seconds
from .workloads import variant_tokens

SOURCE = r"Scientists recently discovered a new species of {\(animal)~mammal} in \(place). It"
ANIMALS = "snake owl frog beetle shark moth crab lizard spider eel wasp snail squid toad gull ant"
PLACES = "Peru Kenya Iraq Norway Chile India Japan Egypt Chad Brazil Nepal Fiji Mali Cuba Laos Iran"
ROWS = [
    {"animal": animal, "place": place} for place in PLACES.split() for animal in ANIMALS.split()
]

model_option = click.option("--model", default=DEFAULT_MODEL, show_default=True)


def peak_mib(command: list[str]) -> float:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException("the job failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@click.group()
def main() -> None:
    pass


@main.command()
@model_option
@click.option("--max-tokens", default=12, show_default=True)
def speed(model: str, max_tokens: int) -> None:
    """256 rows, sampled. The batch runs before and after the single rows, since machines drift."""
    vm, program = boolang.VM(model), boolang.compile(SOURCE)
    vm.generate(program, ROWS[0], n=2, max_tokens=2)

    def batched(vm: boolang.VM) -> tuple[float, list[dict]]:
        start = time.perf_counter()
        records = list(boolang.batch(vm, program, ROWS, max_tokens=max_tokens, seed=0))
        return time.perf_counter() - start, records

    before, records = batched(vm)
    vm = boolang.VM(model)  # each side starts with no row in the prefix cache
    start, same = time.perf_counter(), 0
    for record in records:
        (alone,) = vm.generate(program, record["input"], max_tokens=max_tokens, seed=record["seed"])
        same += alone.token_ids == record["token_ids"]
    single = time.perf_counter() - start
    after, _ = batched(boolang.VM(model))

    print(f"one at a time  {single:6.1f} s  {len(ROWS) / single:6.2f} rows/s")
    for label, taken in ("batch, before", before), ("batch, after", after):
        rate = len(ROWS) / taken
        print(f"{label:13}  {taken:6.1f} s  {rate:6.2f} rows/s  {single / taken:.2f}x")
    print(f"{same} of {len(ROWS)} rows have the same tokens both ways")


@main.command()
@model_option
@click.option("--max-tokens", default=12, show_default=True)
@click.option("--rows", "count", default=32, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def padded(model: str, max_tokens: int, count: int, rounds: int) -> None:
    """Against transformers in float32, with both variants of every row in one padded batch."""
    vm, program, rows = endless_vm(model), boolang.compile(SOURCE), ROWS[:count]
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    variants = [tokens for row in rows for tokens in variant_tokens(vm, program, row)]
    width = max(map(len, variants))
    ids = torch.tensor([[0] * (width - len(each)) + each for each in variants])
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in variants])
    length = {"min_new_tokens": max_tokens, "max_new_tokens": max_tokens}

    def ours() -> float:
        forget(vm)
        options = {"max_tokens": max_tokens, "greedy": True, "speculate": False}
        return seconds(lambda: list(boolang.batch(vm, program, rows, **options)))

    # It is spared the combining: each variant carries on by itself.
    generate = partial(theirs.generate, ids, attention_mask=mask, do_sample=False, **length)
    times = in_turn({"theirs": partial(seconds, generate), "ours": ours}, rounds)
    print_ratio(f"{count} rows: transformers / boolang", times, "theirs", "ours")


@main.command()
@model_option
def memory(model: str) -> None:
    """The command's peak resident memory on 1,000 and 10,000 rows, no two alike."""
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        for count in 1_000, 10_000:
            table = Path(folder, f"{count}.csv")
            rows = zip(range(count), itertools.cycle(ROWS))
            lines = (f"{row['animal']} {number},{row['place']}\n" for number, row in rows)
            table.write_text("animal,place\n" + "".join(lines))
            command = [sys.executable, "-m", "boolang", "batch", "-e", SOURCE, str(table)]
            command += ["-o", f"{table}.jsonl", "--model", model, "--max-tokens", "2"]
            peaks.append(peak_mib(command))
            print(f"{count:6,} rows  {peaks[-1]:7.1f} MiB  {peaks[-1] / peaks[0]:.3f}x")


if __name__ == "__main__":
    main()
