"""The table of docs/cookbook.md: each program of examples/tasks/, tuned and tested on a public set.

The sets are not part of the project. docs/experiments.md says what each file holds.
"""

import json
import operator
import subprocess
import sys
from pathlib import Path

import click

import boolang
from boolang.experiments import lambada, lambada_data

from .lambada import TUNING_PASSAGES

TASKS = Path(__file__).parent.parent / "examples" / "tasks"


def labels(texts: str) -> list[str]:
    return [f"--continuation={text}" for text in texts.split()]


CHOICES = ["--choices=choices", "--try=rule=token,whole", "--try=per=none,token,char"]
FLAGS = {
    "memotrap": [*CHOICES, "--try=p=0,0.5,0.8,0.9,1,1.2,1.5,2,3"],
    "trec": [
        *labels("Abbreviation Description Entity Location Number Person"),
        *["--try=p=0,0.5,1,1.2,1.4,1.6,1.8,2", "--try=rule=token,whole", "--shots=4"],
    ],
    "openbookqa": [*CHOICES, "--try=p=0,0.5,1,1.5,2,3,4,6"],
    "sst2": [*labels("negative positive"), "--try=p=0,0.5,0.7,0.75,0.8,0.85,0.9,1", "--shots=4"],
    "arc_easy": [*CHOICES, "--try=p=0,0.2,0.33,0.5,0.67,0.8,1"],
    "nq_synth": ["--metric=contains", "--try=w=0.5,1,1.5"],
}


def tune_by_command(name: str, data: Path, results: Path, save: bool) -> dict:
    program = TASKS / f"{name}.bool"
    command = [sys.executable, "-m", "boolang", "tune", program, data / f"{name}.jsonl", "--json"]
    command += [*FLAGS[name], "-o", results / f"{name}.jsonl", *["--save", program] * save]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return json.loads(lines[-1])


def tune_lambada(data: Path, results: Path, count: int | None) -> dict:
    """The header's values were fitted on the first passages, so only the others are measured."""
    vm = boolang.VM()
    passages = lambada_data.read_passages(data / "lambada_test.jsonl")[TUNING_PASSAGES:][:count]
    questions = (lambada.ask(vm, passage, "token") for passage in passages)
    rows = (question.params | {"gold": question.answer} for question in questions)
    program = boolang.load(TASKS / "lambada_test.bool")
    # The protocol counts case and spaces, which none of the command's metrics does.
    protocol = {"regex": " ?[A-Za-z']+", "max_tokens": 1}
    output = results / "lambada_test.jsonl"
    found = boolang.tune(vm, program, rows, metric=operator.eq, output=output, **protocol)
    return found.summary() | {"best": program.header.params}


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("sets", nargs=-1, type=click.Choice([*FLAGS, "lambada_test"]))
@click.option("--results", default="evidence", type=Path, help="A folder for the rows' results.")
@click.option("--passages", type=int, help="Use only this many of LAMBADA's held-out passages.")
@click.option("--save", is_flag=True, help="Write the best values into the programs' headers.")
def main(data: Path, sets: list[str], results: Path, passages: int | None, save: bool) -> None:
    results.mkdir(exist_ok=True)
    for name in sets or [*FLAGS, "lambada_test"]:
        if name in FLAGS:
            found = tune_by_command(name, data, results, save)
        else:
            found = tune_lambada(data, results, passages)
        best = ", ".join(f"{key} {value}" for key, value in found["best"].items() if value)
        plain, tuned = found["plain_accuracy"], found["accuracy"]
        figures = [
            f"{100 * value:.1f} ({100 * found[key][0]:.1f} to {100 * found[key][1]:.1f})"
            for value, key in [
                (plain, "plain_interval"),
                (tuned, "interval"),
                (tuned - plain, "gain_interval"),
            ]
        ]
        cells = [name, best, f"{found['rows']:,}", *figures, f"{found['p']:.1g}"]
        cells += [f"{100 * each['accuracy']:.1f} (p = {each['p']:.1g})" for each in found["rivals"]]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
