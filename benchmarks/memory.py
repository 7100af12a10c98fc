"""Resident memory over a long job, in which every row differs. It should level off.

python -m benchmarks.memory batch --rows 100000 --model tiny
python -m benchmarks.memory serve --seconds 3600

`--model tiny` is a small random GPT-2. Each line is printed as it is measured. The exit status is
1 if memory grew by more than 5% over the second half of the job.
"""

import itertools
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import click
import psutil

import boolang

from .serve_process import Served, serving

SOURCE = r"Ticket: {\(input)~} It is about"
MAX_TOKENS = 4
READINGS = 20
MOST_GROWTH = 0.05
WORDS = "my order card login parcel refund is was not never late broken lost wrong again today"

model_option = click.option("--model", default="distilbert/distilgpt2", show_default=True)
out_option = click.option(
    "--out", type=click.File("w", lazy=False), help="Also write each reading here, as JSON lines."
)


def ticket(number: int) -> str:
    draw = random.Random(number)
    return " ".join([f"#{number}", *draw.choices(WORDS.split(), k=draw.randint(2, 8))])


@contextmanager
def model_name(model: str) -> Iterator[str]:
    if model != "tiny":
        yield model
        return
    from tests.models import tiny_folder

    with tempfile.TemporaryDirectory() as folder:
        yield tiny_folder(folder)


class Readings:
    def __init__(self, process: psutil.Process, out: TextIO | None) -> None:
        self._process, self._out = process, out
        self._start = time.monotonic()
        self._sizes: list[float] = []

    def take(self, rows: int) -> None:
        seconds, mib = time.monotonic() - self._start, self._process.memory_info().rss / 2**20
        self._sizes.append(mib)
        print(f"{seconds:7,.0f} s {rows:9,} rows {mib:8,.0f} MiB", flush=True)
        if self._out:
            reading = {"seconds": round(seconds, 1), "rows": rows, "mib": round(mib, 1)}
            print(json.dumps(reading), file=self._out, flush=True)

    def finish(self, failures: int) -> None:
        growth = self._sizes[-1] / self._sizes[len(self._sizes) // 2] - 1
        print(f"growth over the second half: {growth:+.1%}; failed rows: {failures:,}")
        raise SystemExit(growth > MOST_GROWTH or failures > 0)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@model_option
@out_option
@click.option("--rows", type=click.IntRange(min=READINGS), default=10_000, show_default=True)
def batch(model: str, out: TextIO | None, rows: int) -> None:
    """`boolang.batch` in this process."""
    with model_name(model) as name:
        vm = boolang.VM(name)
    inputs = ({"input": ticket(number)} for number in range(rows))
    records = boolang.batch(vm, boolang.compile(SOURCE), inputs, max_tokens=MAX_TOKENS, seed=0)
    readings, failures = Readings(psutil.Process(), out), 0
    for done, record in enumerate(records, 1):
        failures += bool(record.get("error"))
        if done % (rows // READINGS) == 0:
            readings.take(done)
    readings.finish(failures)


def _client(
    server: Served, numbers: Iterator[int], stop: threading.Event, failed: list[int]
) -> None:
    while not stop.is_set():
        number = next(numbers)
        body = {"prompt": ticket(number), "max_tokens": MAX_TOKENS, "seed": number}
        try:
            status, _ = server.call("/v1/completions", body | {"model": "ticket"})
        except OSError:
            status = 0
        if status != 200:
            failed.append(number)


@main.command()
@model_option
@out_option
@click.option("--seconds", type=click.IntRange(min=1), default=300, show_default=True)
@click.option("--clients", default=32, show_default=True)
def serve(model: str, out: TextIO | None, seconds: int, clients: int) -> None:
    """`boolang serve` on a loopback port, with clients that each send one request at a time."""
    numbers, stop = itertools.count(), threading.Event()
    failed: list[int] = []
    with model_name(model) as name, tempfile.TemporaryDirectory() as folder:
        with open(program := f"{folder}/ticket.bool", "w") as file:
            file.write(SOURCE)
        with serving(program, "--model", name) as server:
            readings = Readings(psutil.Process(server.process.pid), out)
            arguments = (server, numbers, stop, failed)
            threads = [threading.Thread(target=_client, args=arguments) for _ in range(clients)]
            for thread in threads:
                thread.start()
            try:
                for taken in range(READINGS):
                    time.sleep(seconds / READINGS)
                    readings.take(next(numbers) - taken)  # each reading uses up one number
            finally:
                stop.set()
            for thread in threads:
                thread.join()
    readings.finish(len(failed))


if __name__ == "__main__":
    main()
