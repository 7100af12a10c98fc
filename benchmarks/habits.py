"""Three habits, each measured by `tune` beside asking and banning. It carries on after a kill.

python -m benchmarks.habits DATA RESULTS apologies --rows 80 --suggest
python -m benchmarks.habits DATA RESULTS apologies --model BIGGER --skip 80 --against SAVED.bool

DATA has banking77.jsonl, exclusion.jsonl, story_prompts.jsonl, slop_phrases.json and
slop_regexes.txt. After tune's own report come the figures that it cannot know.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import click

import boolang
from boolang.common.ban_files import parse_ban_regexes
from boolang.tuning.replies import WORD, Habit, cost

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# A table, a plain prompt and the most tokens in a reply.
HABITS = {
    "apologies": ("banking77", r"\@system You answer customers of a bank.", 24),
    "exclusion": ("exclusion", "\\@system Answer briefly.\n\\@user \\(question)", 32),
    "cliches": ("story_prompts", "\\@system Write a short story.\n\\@user \\(prompt)", 96),
}
PARAPHRASES = re.compile("sorry|apolog|regret|unfortunate|afraid|forgive|pardon|my mistake", re.I)


def avoid_flags(habit: str, data: Path) -> list[str]:
    if habit == "apologies":
        return ["--avoid", "sorry", "--avoid", "apolog*"]
    if habit == "exclusion":
        return ["--avoid-column", "words"]
    patterns = parse_ban_regexes((data / "slop_regexes.txt").read_text(), "the regexes")
    flags = [word for pattern in patterns for word in ("--avoid-regex", pattern)]
    return ["--avoid-file", str(data / "slop_phrases.json"), *flags]


def replies_by_side(records: list[dict]) -> dict[str, list[dict]]:
    sides: dict[str, list[dict]] = {}
    for record in records:
        named = {"plain": record["plain"], "program": record["tried"][0]}
        for name, outcome in (named | {each["name"]: each for each in record["rivals"]}).items():
            sides.setdefault(name, []).append(outcome)
    return sides


def refusing_ban(model: str, source: str, records: list[dict], tokens: int) -> list[dict]:
    """The same rows under bans that do not backtrack."""
    vm, plain = boolang.VM(model), boolang.compile(source)
    options = {"greedy": True, "max_tokens": tokens, "logprobs": 0}
    jobs = [vm.prepare(plain, each["input"], ban=each["avoid"], **options) for each in records]
    list(vm.run(jobs))
    outcomes = []
    for job in jobs:
        logprobs = [piece.plain_logprob for piece in job.take_pieces()]
        outcomes.append(
            {"answer": job.completions[0].text, "cost": cost(sum(logprobs), len(logprobs))}
        )
    return outcomes


def near_misses(reply: str, words: list[str]) -> list[str]:
    """Words that start as a banned one does: its other forms, its fragments and misspellings."""
    starts = {part[:4] for word in words for part in word.lower().split() if len(part) > 3}
    return [word for word in WORD.findall(reply) if word.lower()[:4] in starts]


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("results", type=click.Path(file_okay=False, path_type=Path))
@click.argument("habit", type=click.Choice(list(HABITS)))
@click.option("--model", default=MODEL, show_default=True)
@click.option("--rows", default=80, show_default=True)
@click.option("--skip", default=0, help="Leave out the rows that chose the program of --against.")
@click.option("--suggest", is_flag=True)
@click.option("--against", help="A program that was saved for another model.")
def main(
    data: Path,
    results: Path,
    habit: str,
    model: str,
    rows: int,
    skip: int,
    suggest: bool,
    against: str | None,
) -> None:
    name, source, tokens = HABITS[habit]
    (folder := results / f"{habit}-{model.rpartition('/')[2]}").mkdir(parents=True, exist_ok=True)
    table, output = folder / "rows.jsonl", folder / "tuned.jsonl"
    lines = (data / f"{name}.jsonl").read_text().splitlines(keepends=True)
    table.write_text("".join(lines[skip : skip + rows]))
    flags = ["--model", model, "--max-tokens", str(tokens), "-o", output, *avoid_flags(habit, data)]
    flags += ["--suggest", "--save", folder / "saved.bool"] * suggest
    flags += ["--against", against] * bool(against)
    subprocess.run(
        [sys.executable, "-m", "boolang", "tune", "-e", source, table, *flags], check=True
    )

    records = [each for each in map(json.loads, output.open()) if each["held_out"]]
    sides = replies_by_side(records)
    if habit == "exclusion":
        if not (kept := folder / "refusing.json").exists():
            kept.write_text(json.dumps(refusing_ban(model, source, records, tokens)))
        sides["banned, not backtracking"] = json.loads(kept.read_text())
    for side, outcomes in sides.items():
        pairs = [
            (each["answer"], row.get("avoid")) for each, row in zip(outcomes, records, strict=True)
        ]
        line = f"{side}: cost {fmean(each['cost'] for each in outcomes):.3f}, of {len(pairs)} rows"
        if habit == "apologies":
            line += f", {sum(bool(PARAPHRASES.search(text)) for text, _ in pairs)} apologise"
        elif habit == "exclusion":
            line += (
                f", {sum(bool(Habit.of(words).matches(text)) for text, words in pairs)} have a word"
            )
            line += f"; near misses {sorted({w for pair in pairs for w in near_misses(*pair)})}"
        else:
            line += f", {sum(bool(each['found']) for each in outcomes)} have a cliché"
        click.echo(line)


if __name__ == "__main__":
    main()
