"""docs/architecture.md names the files that there are, and those that a token runs code in."""

import re
import sys
from pathlib import Path

import pytest

import boolang
from boolang.backends.hf import native

from .paths import ROOT

PACKAGE = Path(boolang.__file__).parent
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def named_files(text):
    return set(re.findall(r"`([\w/]+\.(?:py|c))`", text))


def test_every_file_that_it_names_exists():
    folders = (PACKAGE, PACKAGE / "backends", PACKAGE / "server")
    assert {
        name for name in named_files(PAGE) if not any((f / name).exists() for f in folders)
    } == set()


def test_a_step_runs_code_in_at_most_twenty_files_and_it_names_them(tiny):
    if not native.kernel():
        pytest.skip(native.describe())
    vm, files = boolang.VM(tiny, device="cpu"), set()
    pieces = vm.stream(boolang.compile("a{b~c}"), max_tokens=3, greedy=True)
    next(pieces)
    sys.setprofile(lambda frame, event, argument: files.add(Path(frame.f_code.co_filename)))
    try:
        next(pieces)
    finally:
        sys.setprofile(None)
    ours = {file.relative_to(PACKAGE).as_posix() for file in files if file.is_relative_to(PACKAGE)}
    walk = PAGE.partition("## From `generate`")[2].partition("\n## ")[0]
    assert "runtime/policy.py" in ours and len(ours) <= 20
    assert ours - named_files(walk) == set()
