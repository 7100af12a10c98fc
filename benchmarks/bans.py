"""What a long list of bans costs, on stories that meet none of them and on stories that do.

python -m benchmarks.bans PROMPTS.jsonl PHRASES REGEXES [--model NAME] [--stories N] [--tokens N]

Each row of PROMPTS has a `prompt`. See docs/performance.md.
"""

import json
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import torch

import boolang
from boolang.cli.inputs import read_ban_regexes, read_bans
from boolang.common.bans import Matcher

STORY = "\\@user Write a short story. \\(prompt)"


@dataclass
class Story:
    pieces: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def speed(self) -> float:
        return len(self.pieces) / self.seconds


def in_lockstep(streams: Mapping[str, Iterator[str]]) -> dict[str, Story]:
    """The streams take turns, a token each. The process's CPU time leaves out other processes'."""
    stories, running = {name: Story() for name in streams}, dict(streams)
    while running:
        running = dict(reversed(running.items()))  # so that none always follows the same one
        for name, stream in list(running.items()):
            start = time.process_time()
            piece = next(stream, None)
            stories[name].seconds += time.process_time() - start
            if piece is None:
                del running[name]
            else:
                stories[name].pieces.append(piece)
    return stories


def report(title: str, rows: list[dict[str, Story]], matcher: Matcher) -> None:
    print(f"{title}: {len(rows)}")
    for name in rows[0] if rows else ():
        ratios = [row[name].speed / row["unbanned"].speed for row in rows]
        spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
        matches = sum(len(matcher.find_all(row[name].text)) for row in rows)
        same = sum(row[name].text == row["unbanned"].text for row in rows)
        speed = statistics.median(row[name].speed for row in rows)
        print(
            f"  {name:10} {speed:6.1f} tokens/s, {statistics.median(ratios):.2f} {spread} of "
            f"unbanned; {matches} matches; {same} stories unchanged"
        )


@click.command(help=__doc__)
@click.argument("prompts", type=Path)
@click.argument("phrases")
@click.argument("regexes")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--dtype")
@click.option("--stories", default=32)
@click.option("--tokens", default=128)
def main(
    prompts: Path, phrases: str, regexes: str, model: str, dtype: Any, stories: int, tokens: int
) -> None:
    torch.set_num_threads(1)
    bans: dict[str, Any] = {"ban": read_bans(phrases), "ban_regex": read_ban_regexes(regexes)}
    matcher = Matcher(bans["ban"], bans["ban_regex"])
    ways = {"unbanned": {}, "refusing": bans | {"backtrack": False}, "backtrack": bans}
    backend = boolang.TransformersBackend.from_pretrained(model, device="cpu", dtype=dtype)
    vms = {name: boolang.VM(backend) for name in ways}  # streams of one VM would share passes
    program, rows = boolang.compile(STORY), []
    for seed, line in enumerate(prompts.read_text(encoding="utf-8").splitlines()[:stories]):
        params = {"prompt": json.loads(line)["prompt"]}
        vms["unbanned"].generate(program, params, max_tokens=1, **bans)  # reads prompt and bans
        options: dict[str, Any] = {"seed": seed, "max_tokens": tokens, "speculate": False}
        streams = {
            name: vms[name].stream(program, params, **options, **ways[name]) for name in ways
        }
        rows.append(in_lockstep(streams))
    for title, is_met in (("stories that meet no ban", False), ("stories that do", True)):
        chosen = [row for row in rows if bool(matcher.search(row["unbanned"].text)) == is_met]
        report(title, chosen, matcher)


if __name__ == "__main__":
    main()
