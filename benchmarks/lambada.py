"""Both LAMBADA tables, and a search for a better expression on the first 1,000 passages alone.

python -m benchmarks.lambada [--data FILE] [--log FILE] [--cost PASSAGES]
"""

import argparse
import json
from pathlib import Path

from scipy.stats import binomtest
from tqdm import tqdm

import boolang
from boolang.common.options import DEFAULT_MODEL
from boolang.experiments import lambada, lambada_data
from boolang.scoring.statistics import wilson_interval

from .timing import endless_vm, forget, in_turn, print_ratio, seconds

TUNING_PASSAGES = 1000
NEGATIVES = [
    r"[...]\(sentence)",
    r"[...]{\(sentence)|\(word)}",
    r"[...]{\(sentence)|\(phrase)}",
    r"[...]{\(sentence)|\(phrase)|\(word)}",
    r"[...]{\(sentence)\:0.5&\(phrase)\:0.5}",
    r"[...]{\(sentence)\:0.75&\(word)\:0.25}",
]
CANDIDATES = [rf"\(context)~{negative}\:{w}" for negative in NEGATIVES for w in (1.5, 2, 3, 4)]


def run(vm, passages, extra, results, log):
    """Add the outcomes of the seven formulas and the extra conditions, for the passages left."""
    keys = [(f.source, mode) for mode in lambada.MODES for f in lambada.FORMULAS.values()] + extra
    conditions = [lambada.Condition(boolang.compile(source), mode) for source, mode in keys]
    todo = passages[len(results) :]
    for outcomes in tqdm(lambada.evaluate(vm, todo, conditions), total=len(todo), disable=None):
        results.append(
            {f"{m} {source}": ok for (source, m), ok in zip(keys, outcomes, strict=True)}
        )
        print(json.dumps(results[-1]), file=log, flush=True)


def accuracy(results, key):
    right = sum(result[key] for result in results)
    low, high = wilson_interval(right, len(results))
    return f"{100 * right / len(results):.2f} ({100 * low:.1f} to {100 * high:.1f})"


def print_cost(passages):
    vm = endless_vm(DEFAULT_MODEL)
    conditions = [
        lambada.Condition(formula.program, "token") for formula in lambada.FORMULAS.values()
    ]

    def cost(conditions):
        forget(vm)
        return seconds(lambda: list(lambada.evaluate(vm, passages, conditions)))

    times = in_turn({"one": lambda: cost(conditions[:1]), "all": lambda: cost(conditions)}, 1)
    print_ratio("all seven formulas / the baseline alone", times, "all", "one")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the test set; downloaded if left out")
    parser.add_argument("--log", type=Path, default=Path("lambada.log"), help="resumed if there")
    parser.add_argument("--cost", type=int, help="only time all seven against one, on this many")
    arguments = parser.parse_args()
    passages = lambada_data.read_passages(arguments.data or lambada_data.download())
    if arguments.cost:
        print_cost(passages[: arguments.cost])
        return
    vm = boolang.VM()
    with arguments.log.open("a+") as log:
        log.seek(0)
        results = [json.loads(line) for line in log]
        run(vm, passages[:TUNING_PASSAGES], [(c, "token") for c in CANDIDATES], results, log)
        tuning = results[:TUNING_PASSAGES]
        best = max(CANDIDATES, key=lambda c: sum(result[f"token {c}"] for result in tuning))
        run(vm, passages, [(best, mode) for mode in lambada.MODES], results, log)

    held_out = results[TUNING_PASSAGES:]
    print(f"chosen: {best}, {accuracy(tuning, f'token {best}')} on the tuning passages")
    for index, mode in enumerate(lambada.MODES):
        print(f"\n{mode}, all {len(results)} passages")
        for name, (source, published) in lambada.FORMULAS.items():
            print(
                f"  {name:20}{accuracy(results, f'{mode} {source}')}  published {published[index]}"
            )
        keys = {name: f"{mode} {formula.source}" for name, formula in lambada.FORMULAS.items()}
        rival = max(keys, key=lambda name: sum(result[keys[name]] for result in held_out))
        ours, theirs = f"{mode} {best}", keys[rival]
        wins = [result[ours] for result in held_out if result[ours] != result[theirs]]
        print(
            f"  held out: chosen {accuracy(held_out, ours)}, {rival} {accuracy(held_out, theirs)}"
        )
        p = binomtest(sum(wins), len(wins)).pvalue
        print(f"  chosen wins {sum(wins)} of the {len(wins)} where they differ, p = {p:.2g}")


if __name__ == "__main__":
    main()
