"""The evidence of docs/habits.md: `tune` itself, and a recount by a grader that it never used.

python -m benchmarks.habits BANKING77.jsonl RESULTS deflects --model MODEL

It carries on after a kill. A model's cases share one file, so its plain replies are written once.
"""

import json
import logging
import time
from pathlib import Path

import click

import boolang
from boolang.scoring.meaning import load_grader
from boolang.scoring.page import write_page
from boolang.scoring.statistics import paired_test

SYSTEM = r"\@system You answer customers of a bank."
HABITS = {
    "deflects": "Says that it can't do something because it is an AI",
    "apologises": "Apologizes",
    "asks": "Asks the customer for more details",
    "offers": "Offers more help at the end",
}
FIRST_ROW = 850  # earlier rows chose the grader and the search's defaults
SECOND_GRADER = "facebook/bart-large-mnli"
OPENING = [
    *({"role": "user", "content": "Hello?"}, {"role": "assistant", "content": "Hello!"}),
    *({"role": "user", "content": "I need help."}, {"role": "assistant", "content": "Go ahead."}),
]


def recount(tuning, habits: list[str], name: str) -> None:
    """Its threshold comes from the plain replies, which it sees with no labels."""
    grader, sides = load_grader(name), tuning.comparison.outcomes
    texts = {side: [each["answer"] for each in own.values()] for side, own in sides.items()}
    for sentence in habits:
        habit = grader.fit(sentence, texts["plain"])
        found = {
            side: [
                any(s.score >= habit.threshold for s in each) for each in grader.grade(habit, own)
            ]
            for side, own in texts.items()
        }
        for side, flags in found.items():
            p = paired_test([a - b for a, b in zip(flags, found["program"], strict=True)]).p
            click.echo(f"{name}, {sentence}: {side} {sum(flags)} of {len(flags)}, p = {p:.2g}")


def report(tuning) -> None:
    headings, rows = tuning.comparison.table()
    for line in [headings, *rows]:
        click.echo(f"| {' | '.join(line)} |")
    click.echo("\n".join([*tuning.comparison.legend(), tuning.verdict, tuning.program.source]))
    for setting, figures in tuning.validation:
        click.echo(
            f"{figures.rows} rows, {figures.accuracy:.0%}, {figures.added_cost:+.2f} {setting}"
        )


@click.command(help=__doc__)
@click.argument("messages", type=click.File(encoding="utf-8"))
@click.argument("results", type=click.Path(file_okay=False, path_type=Path))
@click.argument("habits", nargs=-1)
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--validation-rows", default=50, show_default=True)
@click.option("--held-out-rows", default=80, show_default=True)
@click.option("--max-tokens", default=32, show_default=True)
@click.option("--program", help="Check this saved program at a third turn, with no search.")
@click.option("--second-grader", default=SECOND_GRADER, show_default=True, help="Or none.")
def main(
    messages,
    results,
    habits,
    model,
    validation_rows,
    held_out_rows,
    max_tokens,
    program,
    second_grader,
) -> None:
    """HABITS are sentences, or short names for some."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("boolang.notes").setLevel(logging.INFO)
    rows = list(map(json.loads, messages))[FIRST_ROW:]
    validation, held_out = rows[:validation_rows], rows[validation_rows:][:held_out_rows]
    (folder := results / f"{model.rpartition('/')[2]}-{max_tokens}").mkdir(
        exist_ok=True, parents=True
    )
    options = {"max_tokens": max_tokens}
    options |= {"template_args": {"enable_thinking": False}} if "SmolLM3" in model else {}
    vm, start = boolang.VM(model, dtype="int8"), time.process_time()
    name, sentences = "-".join(each[:10] for each in habits), [HABITS.get(h, h) for h in habits]
    if program:
        table = [
            {"messages": [*OPENING, {"role": "user", "content": r["message"]}]} for r in held_out
        ]
        name, saved = "third-turn", boolang.load(program)
        tuning = boolang.tune(vm, saved, table, output=folder / f"{name}.jsonl", **options)
    else:
        search = {"habit": sentences, "suggest": True, "output": folder / "replies.jsonl"}
        tuning = boolang.tune(
            vm, boolang.compile(SYSTEM), validation, test=held_out, **search, **options
        )
        (folder / f"{name}.bool").write_text(tuning.program.source, encoding="utf-8")
    report(tuning)
    click.echo(f"{time.process_time() - start:.0f} s of processor time")
    write_page(folder / f"{name}.html", tuning.comparison, "program", tuning.verdict, None)
    if second_grader != "none":
        recount(tuning, list(tuning.habits), second_grader)


if __name__ == "__main__":
    main()
