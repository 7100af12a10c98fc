"""Bake with and without one part of the training, on the same replies. See docs/deploying.md.

    python -m benchmarks.bake elsewhere WORK PROGRAM ROWS [BAKE'S FLAGS]
    python -m benchmarks.bake phrases WORK PROGRAM ROWS [BAKE'S FLAGS]

WORK gets the folders `with` and `without`. A second run carries on.
"""

import argparse
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest import mock

from boolang.cli import main as boolang

LEFT_OUT = {
    "elsewhere": ("boolang.baking.elsewhere.TAUGHT", []),
    "phrases": ("boolang.baking.phrases.spellings", lambda *arguments: []),
}


class Written(BaseException):
    """The replies are there, and training would come next."""


def bake(folder, arguments):
    try:
        boolang(["bake", *arguments, "-o", str(folder)])
    except SystemExit as stop:
        if stop.code:
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=list(LEFT_OUT))
    parser.add_argument("work", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    with mock.patch("boolang.baking.student.Student.load", side_effect=Written), suppress(Written):
        bake(written := options.work / "written", options.arguments)
    for name, change in ("with", nullcontext()), ("without", mock.patch(*LEFT_OUT[options.part])):
        if not (folder := options.work / name).exists():
            shutil.copytree(written, folder)
        print(f"\n== {name} {options.part}\n", flush=True)
        with change:
            bake(folder, options.arguments)


if __name__ == "__main__":
    main()
