"""The figures of docs/labelling.md: `tune --classify` on a few labelled rows, over random splits.

The model scores each row once, and a run that is stopped carries on. The sets are not part of the
project: see docs/experiments.md.
"""

import json
import random
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

import click

import boolang
from boolang.common.options import DEFAULT_MODEL
from boolang.runs.replies import Reply, replies_in
from boolang.scoring.coverage import Confidences, calibration_error
from boolang.tuning.fitting import Fitter

TASKS = Path(__file__).parent.parent / "examples" / "tasks"
SETS = {"trec": "question", "sst2": "text"}  # each with the column of its text
# The method was chosen on each set's first 500 rows. TREC has no others.
FIRST_ROW = {"trec": 0, "sst2": 500}
EXPONENTS = [0, 0.5, 0.75, 1, 1.25, 1.5, 2]
TARGETS = (0.7, 0.8, 0.9)


class Scored(NamedTuple):
    labels: list[str]
    texts: list[str]
    golds: list[str]
    settings: list[dict[int, Reply]]
    """By exponent, and then by row."""


class Way(NamedTuple):
    """Outcomes on the rows that a threshold is taken from, and on new ones."""

    known: list[dict]
    new: list[dict]


def scored(load, name: str, data: Path, path: Path) -> Scored:
    lines = (data / f"{name}.jsonl").read_bytes().splitlines()
    rows = list(map(json.loads, lines[FIRST_ROW[name] :]))
    texts, golds = [row[SETS[name]] for row in rows], [row["gold"] for row in rows]
    labels = sorted(set(golds))
    if not path.exists():
        # Only validation rows get every setting, so a made-up row is the held-out one.
        test, unfinished = [{SETS[name]: "Is this the end?", "gold": labels[0]}], f"{path}.part"
        task = {"continuation": labels, "grid": {"p": EXPONENTS}, "test": test}
        boolang.tune(load(), boolang.load(TASKS / f"{name}.bool"), rows, output=unfinished, **task)
        Path(unfinished).rename(path)
    settings = {f"p={each}": {} for each in EXPONENTS}
    for record in map(json.loads, path.read_bytes().splitlines()):
        if record["candidate"] in settings and record["row"] < len(rows):
            settings[record["candidate"]][record["row"]] = replies_in(record)[0]
    return Scored(labels, texts, golds, list(settings.values()))


def one_split(table: Scored, count: int, seed: int) -> dict[str, Way]:
    labels, texts, golds, settings = table
    order = random.Random(seed).sample(sorted(settings[0]), len(settings[0]))
    known, new = order[:count], order[count:]

    def outcome(row: int, winner: str, confidence: float, doubtful: bool = False) -> dict:
        return {"score": float(winner == golds[row]), "confidence": confidence}

    def unfitted(replies: dict, rows: list[int]) -> list[dict]:
        return [outcome(row, replies[row].text, replies[row].confidence) for row in rows]

    def fitted(classifier, replies: dict) -> list[dict]:
        return [outcome(row, **classifier.answer(replies[row].logprobs, texts[row])) for row in new]

    def fitter_of(rows: list[int]) -> Fitter:
        return Fitter(labels, [texts[r] for r in rows], [labels.index(golds[r]) for r in rows], 0)

    best = max(settings, key=lambda each: sum(o["score"] for o in unfitted(each, known)))
    # As on one sheet: half of the labelled rows choose the exponent, and all fit what is saved.
    half, fitter = fitter_of(known[::2]), fitter_of(known)
    fits = [(half.fit([each[row].logprobs for row in known[::2]]), each) for each in settings]
    first, chosen = min(fits, key=lambda pair: pair[0].loss)
    fit = fitter.fit([chosen[row].logprobs for row in known])
    return {
        "program": Way(unfitted(best, known), unfitted(best, new)),
        "trained": Way([], fitted(fitter.trained, chosen)),
        "half": Way(first.outcomes, fitted(first.classifier, chosen)),  # what the report tests
        "classify": Way(fit.outcomes, fitted(fit.classifier, chosen)),
    }


def accuracy(outcomes: list[dict]) -> float:
    return 100 * fmean(each["score"] for each in outcomes)


def surest_half(outcomes: list[dict]) -> float:
    return accuracy(sorted(outcomes, key=lambda each: -each["confidence"])[: len(outcomes) // 2])


def figures_of(splits: list[Way]) -> str:
    news = [new for _, new in splits]
    near = [each for new in news for each in new if 0.75 <= each["confidence"] < 0.85]
    cells = [
        f"accuracy {fmean(map(accuracy, news)):.1f}",
        f"surest half {fmean(map(surest_half, news)):.1f}",
        f"calibration error {100 * fmean(map(calibration_error, news)):.1f}",
        f"right at 0.8: {accuracy(near):.0f}" if near else "none at 0.8",
    ]
    return ", ".join(cells)


def at_target(splits: list[Way], target: float) -> str:
    """Where the labelled rows prove no threshold, the one that is saved is the target itself."""
    kept = defaultdict(list)
    for known, new in splits:
        threshold = Confidences(known).threshold_for(target)
        kind = "unproved" if threshold is None else "proved"
        kept[kind].append(Confidences(new).at(target if threshold is None else threshold))
    return "; ".join(
        f"{kind}: holds in {sum((each.accuracy or 0) >= target for each in found)} of "
        f"{len(found)}, keeps {100 * fmean(each.kept for each in found):.0f}%"
        for kind, found in sorted(kept.items())
    )


def gain(ours: list[Way], theirs: list[Way], figure) -> str:
    gains = [figure(a.new) - figure(b.new) for a, b in zip(ours, theirs, strict=True)]
    return f"{figure.__name__} {fmean(gains):+.1f} ± {stdev(gains) / len(gains) ** 0.5:.1f}"


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--dtype", default="float32", show_default=True)
@click.option("--labelled", default=100, show_default=True)
@click.option("--splits", default=20, show_default=True)
@click.option("--first-seed", default=0, help="The method was chosen on seeds from 1000.")
@click.option("--results", default="labels", type=Path, help="A folder for the replies.")
def main(
    data: Path, model: str, dtype: str, labelled: int, splits: int, first_seed: int, results: Path
) -> None:
    warnings.simplefilter("ignore", boolang.BoolangWarning)
    results.mkdir(exist_ok=True)
    load = cache(lambda: boolang.VM(model, dtype=dtype))
    for name in SETS:
        table = scored(load, name, data, results / f"{Path(model).name}-{dtype}-{name}.jsonl")
        ways = defaultdict(list)
        for seed in range(first_seed, first_seed + splits):
            for way, outcomes in one_split(table, labelled, seed).items():
                ways[way].append(outcomes)
        for way, outcomes in ways.items():
            print(f"{name:5} {way:9} {figures_of(outcomes)}")
        for way in "program", "trained":
            gains = (gain(ways["classify"], ways[way], each) for each in (accuracy, surest_half))
            print(f"{name:5} over {way}, with standard errors: {', '.join(gains)}")
        for target in TARGETS:
            print(f"{name:5} target {target}: {at_target(ways['classify'], target)}", flush=True)


if __name__ == "__main__":
    main()
