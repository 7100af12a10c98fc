"""Count the stories that have a listed phrase, from a base model and from its bakes.

    python -m benchmarks.bake_phrases PROGRAM ROWS PHRASES WORK BASE BAKED...

ROWS are prompts that no bake saw. WORK gets each model's stories, and a second run carries on.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

from boolang.common.ban_files import parse_bans
from boolang.common.bans import Matcher
from boolang.scoring.statistics import paired_test


def stories(options, model):
    """For each prompt."""
    output = options.work / f"{model.replace('/', '-')}.jsonl"
    flags = ["-n", options.samples, "--max-tokens", options.tokens, "--seed", 1]
    command = ["batch", options.program, options.rows, "-m", model, "-o", output, *flags]
    subprocess.run([sys.executable, "-m", "boolang", *map(str, command)], check=True)
    records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda r: r["row"])
    return [[sample["text"] for sample in record["samples"]] for record in records]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in "program", "rows", "phrases", "work":
        parser.add_argument(name, type=Path)
    parser.add_argument("models", nargs="+", help="the base, and then the baked ones")
    parser.add_argument("--samples", type=int, default=8, help="stories a prompt")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    matcher = Matcher(parse_bans(options.phrases.read_text(), options.phrases.name))
    shares = {}
    for model in options.models:
        written = stories(options, model)
        own = [fmean(bool(matcher.search(text)) for text in texts) for texts in written]
        texts = [text for each in written for text in each]
        found = Counter(match.ban for text in texts for match in matcher.find_all(text))
        print(f"{model}: {round(fmean(own) * len(texts))} of {len(texts)} stories have one")
        print(f"  {found.total()} in {sum(len(text.split()) for text in texts):,} words")
        print(f"  commonest: {found.most_common(4)}")
        for other, theirs in shares.items():  # paired by prompt, since its stories are alike
            p = paired_test([a - b for a, b in zip(theirs, own, strict=True)]).p
            print(f"  {1 - sum(own) / sum(theirs):.0%} fewer than {other}, p = {p:.2g}", flush=True)
        shares[model] = own


if __name__ == "__main__":
    main()
