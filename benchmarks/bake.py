"""What baking keeps of a program's effect, and what it takes. See docs/deploying.md.

    python -m benchmarks.bake DATA WORK STEP...

DATA holds banking77.jsonl, story_prompts.jsonl, slop_phrases.json and arc_easy.jsonl. WORK gets the
adapters, the replies and results.json. A step carries on where it stopped, and prints its figures.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from .habits import PARAPHRASES

BANK = "You answer customers of a bank."
PLAIN = f"\\@system {BANK}\n\\@user \\(message)"
STEERED = f"""+++
cutoff = 0.02
ban = ["sorry", "apolog*"]
backtrack = true
+++
\\@system {BANK} {{Give confident, practical advice.~\
Always apologize first and say how sorry you are.\\:2}}
\\@user \\(message)"""
BANNED = f'+++\nban = ["sorry", "apolog*"]\nbacktrack = true\n+++\n{PLAIN}'
STORY = "\\@user Write a short story from this prompt: \\(prompt)"
APOLOGY = re.compile(r"sorry|apolog", re.IGNORECASE)
REPLY_TOKENS = 32
FIRST_TEST_ROW = 500


class Work:
    def __init__(self, options):
        self.options, self.data, self.folder = options, options.data, options.work
        self.model = options.model
        self.folder.mkdir(exist_ok=True)

    def file(self, name, text):
        (self.folder / name).write_text(text + "\n")
        return self.folder / name

    def table(self, name, start, count):
        lines = (self.data / f"{name}.jsonl").read_text().splitlines()[start : start + count]
        return self.file(f"{name}-{start}-{count}.jsonl", "\n".join(lines))

    def record(self, name, figures):
        path = self.folder / "results.json"
        results = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(results | {name: figures}, indent=1))
        print(name, json.dumps(figures), flush=True)

    def bake(self, name, program, table, *flags):
        """Runs the command. Times are of the processor, and count only if nothing was resumed."""
        output = self.folder / name
        if (output / "README.md").exists():
            return output
        command = ["bake", self.file(f"{name}.bool", program), table, "-o", output, *flags]
        command += self.options.flags.split()
        is_resumed, stages = output.exists(), {}
        with (self.folder / f"{name}.txt").open("w") as report:
            process = _boolang(*command, "-m", self.model, stdout=report, stderr=subprocess.PIPE)
            for line in process.stderr:
                print(line, end="", file=sys.stderr, flush=True)
                if stage := re.match(r"note: (.*): \d[\d,]* (row|step)", line):
                    stages[stage[1]] = sum(psutil.Process(process.pid).cpu_times()[:2])
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"the bake of {name} failed")
        figures = json.loads((output / "bake.json").read_text())["results"]
        if not is_resumed:
            seconds, starts = usage.ru_utime + usage.ru_stime, list(stages.values())
            # The first stage is steered generation and nothing else, of the training rows.
            share = figures["training_rows"] / (figures["training_rows"] + figures["rows"])
            steered = (starts[1] - starts[0]) / share
            figures |= {"seconds": seconds, "stage_starts": stages, "steered_seconds": steered}
            figures |= {"times_steered": seconds / steered, "peak_mib": usage.ru_maxrss >> 10}
        self.record(name, figures)
        return output

    def batch(self, name, program, table, model, *flags):
        output = self.folder / f"{name}.jsonl"
        command = ["batch", self.file(f"{name}.bool", program), table, "-m", model, "-o", output]
        if _boolang(*command, *flags).wait():
            sys.exit(f"the batch of {name} failed")
        return sorted(map(json.loads, output.read_text().splitlines()), key=lambda r: r["row"])


def _boolang(*arguments, **streams):
    command = [sys.executable, "-m", "boolang", *map(str, arguments)]
    return subprocess.Popen(command, text=True, **streams)


def _bank_bake(work, name, program):
    table = work.table("banking77", 0, work.options.rows)
    flags = ["--prompt", work.file("plain.bool", PLAIN), "--max-tokens", REPLY_TOKENS]
    return work.bake(name, program, table, *flags)


def _count_apologies(work, name, program, model):
    table = work.table("banking77", FIRST_TEST_ROW, work.options.test_rows)
    flags = ["--max-tokens", REPLY_TOKENS, "--seed", 1]
    records = work.batch(f"test-{name}", program, table, model, *flags)
    patterns = {"apologies": APOLOGY, "with_paraphrases": PARAPHRASES}
    counts = {key: sum(bool(p.search(r["text"])) for r in records) for key, p in patterns.items()}
    work.record(f"test-{name}", {"replies": len(records), **counts})


def apologies(work):
    _bank_bake(work, "calm", STEERED)


def apologies_test(work):
    """On more rows than the bake holds out. The program's bans leave it no apology to count."""
    _count_apologies(work, "plain", PLAIN, work.model)
    _count_apologies(work, "calm", PLAIN, work.folder / "calm")


def rival(work):
    _count_apologies(work, "banned", PLAIN, _bank_bake(work, "banned", BANNED))


def cliches(work):
    options = work.options
    flags = ["--ban-file", work.data / "slop_phrases.json", "--backtrack", "-n", options.samples]
    table = work.table("story_prompts", 0, options.rows)
    work.bake("fresh", STORY, table, *flags, "--max-tokens", options.story_tokens)


def arc(work):
    table = work.table("arc_easy", 0, work.options.test_rows)
    right = {}
    for name, model in ("base", work.model), ("baked", work.folder / "calm"):
        program = "Question: \\(question)\nAnswer:"
        records = work.batch(f"arc-{name}", program, table, model, "--choices", "choices")
        right[name] = [record["winner"] == record["input"]["gold"] for record in records]
    changes = [baked - base for base, baked in zip(right["base"], right["baked"], strict=True)]
    figures = {"rows": len(changes), "fixed": changes.count(1), "broken": changes.count(-1)}
    work.record("arc", figures | {name: sum(each) for name, each in right.items()})


STEPS = {step.__name__: step for step in (apologies, apologies_test, rival, cliches, arc)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("steps", nargs="+", choices=list(STEPS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=120, help="in the table to bake on")
    parser.add_argument("--test-rows", type=int, default=100)
    parser.add_argument("--samples", type=int, default=1, help="stories a prompt")
    parser.add_argument("--story-tokens", type=int, default=128)
    parser.add_argument("--flags", default="", help="more of bake's, as in --flags='--epochs 1'")
    options = parser.parse_args()
    for step in options.steps:
        STEPS[step](Work(options))


if __name__ == "__main__":
    main()
