"""This checkout against itself without the native kernel, and against another checkout.

python -m benchmarks.release [CHECKOUT] [--model NAME]
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

import boolang
from boolang.backends.hf import native
from boolang.common.options import DEFAULT_MODEL

from .timing import in_turn, print_ratio
from .workloads import TOKENS, WORKLOADS, document

# Runs in each checkout, with that checkout's own helpers.
WORKER = """
import json, sys
import boolang
from benchmarks.timing import cold_seconds, endless_vm
vm = endless_vm(sys.argv[1])
for line in sys.stdin:
    source, options = json.loads(line)
    print(cold_seconds(vm, boolang.compile(source), **options), flush=True)
"""


def _worker(checkout: Path, model: str, **settings: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", WORKER, model],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout)} | settings,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _time(worker: subprocess.Popen[str], source: str, options: dict[str, int]) -> float:
    print(json.dumps([source, options]), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


@click.command(help=__doc__)
@click.argument(
    "checkout", required=False, type=click.Path(exists=True, resolve_path=True, path_type=Path)
)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--prompt-tokens", default=900, show_default=True)
def main(checkout: Path | None, model: str, rounds: int, prompt_tokens: int) -> None:
    here = Path(__file__).parent.parent
    for folder in filter(None, [here, checkout]):
        # Without its kernel a checkout falls back to torch, and the ratios would mislead.
        if not any(folder.glob("boolang/**/*generic.*")):
            raise click.UsageError(
                f"{folder} has no kernel: run `python setup.py build_ext -i` there"
            )
    with ExitStack() as stack:
        workers = {
            "now": stack.enter_context(_worker(here, model)),
            "no kernel": stack.enter_context(_worker(here, model, **{native.SETTING: "off"})),
        }
        if checkout:
            workers["earlier"] = stack.enter_context(_worker(checkout, model))
        prompt = document(boolang.VM(model, device="cpu"), prompt_tokens)
        pair, greedy = WORKLOADS["pair"], {"max_tokens": TOKENS, "greedy": True}
        for worker in workers.values():
            _time(worker, pair, {"max_tokens": 2})

        def compare(label: str, source: str, options: dict[str, int]) -> None:
            contenders = {name: partial(_time, w, source, options) for name, w in workers.items()}
            times = in_turn(contenders, rounds)
            for other in list(workers)[1:]:
                print_ratio(f"{label}: {other} / now", times, other, "now")

        compare("pair", pair, greedy)
        compare(f"a prompt of {prompt_tokens}", prompt, {"max_tokens": 1})
        if checkout:  # the scheduler and the sampler weigh more in these
            del workers["no kernel"]
            compare("seven", WORKLOADS["seven"], greedy)
            compare("32 samples of pair", pair, {"n": 32, "max_tokens": 4, "seed": 0})


if __name__ == "__main__":
    main()
