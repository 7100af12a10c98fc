"""Every stored format still opens, from a file that the release which introduced it wrote.

A golden file is never rewritten: a new version gets a new file. The tests of `.boolc`, `batch` and
`tune` check that today's code writes the same bytes, and `test_surface.py` reads `surface-*.txt`.
"""

import json
import shutil

import pytest

import boolang

from .paths import GOLDEN

PROGRAMS = {"v1": 1, "v1-promptarray": 1, "v2": 2, "v2-bans": 2}  # and its bytecode's version
CONVERSATION = GOLDEN / "conversation-v1.json"


def test_each_format_and_version_has_its_file():
    programs = {f"{name}.{suffix}" for name in PROGRAMS for suffix in ("bool", "boolc")}
    others = {"batch.csv", "batch-v1.jsonl", "tune-v1.jsonl", "bans.txt", CONVERSATION.name}
    others |= {"bake-v1.json", "tune-habit-v1.jsonl", "labels.bool", "labels.boolc"}
    surfaces = {"surface-d285e7c.txt", "surface-6402906.txt"}
    assert {path.name for path in GOLDEN.iterdir()} == programs | others | surfaces


@pytest.mark.parametrize("name, version", PROGRAMS.items())
def test_a_program_opens_as_source_and_as_bytecode(cli, name, version):
    source, bytecode = GOLDEN / f"{name}.bool", GOLDEN / f"{name}.boolc"
    assert json.loads(bytecode.read_bytes())["version"] == version
    listing = boolang.load(source).disassemble()
    for path in source, bytecode:
        result = cli("disasm", path)
        assert (result.exit_code, result.stdout.strip()) == (0, listing.strip())


def test_a_finished_batch_is_exported(cli, tmp_path):
    golden, table = GOLDEN / "batch-v1.jsonl", GOLDEN / "batch.csv"
    out, export = shutil.copy(golden, tmp_path), tmp_path / "export.csv"
    flags = ["-o", out, "--max-tokens", 3, "--export", export]
    result = cli("batch", "-e", r"A \(animal){~ with legs} is", table, *flags)
    assert result.exit_code == 0, result.stderr
    assert "no value for animal" in export.read_text(encoding="utf-8")
    assert (tmp_path / golden.name).read_bytes() == golden.read_bytes()


def test_a_finished_tuning_is_reported(cli, tmp_path):
    out = shutil.copy(GOLDEN / "tune-v1.jsonl", tmp_path)
    rows = "".join(json.dumps({"q": q, "gold": q[0]}) + "\n" for q in ["a0", "b1", "b2", "a3"])
    flags = ["--continuation", "a", "--continuation", "b", "--try", "w=0,3", "-o", out, "--json"]
    result = cli("tune", "-e", r"{\(q)~\:\(w)}:", "-", *flags, stdin=rows)
    summary = json.loads(result.stdout.splitlines()[-1])
    assert (summary["best"], summary["rows"], summary["accuracy"]) == ({"w": 3}, 2, 1)
    assert set(summary) >= {
        *("plain_accuracy", "interval", "plain_interval", "gain_interval", "p", "verdict"),
        *("fixed", "broken", "examples", "choosing_rows", "choosing_plain_accuracy"),
    }


def test_a_saved_conversation_carries_on_and_is_saved_in_the_same_form(cli, tiny, tmp_path):
    same, longer = tmp_path / "same.json", tmp_path / "longer.json"
    flags = ["--messages", CONVERSATION, "--model", tiny, "--choice", "Bye"]
    result = cli("chat", *flags, stdin=f"/save {same}\nGo\n/save {longer}\n")
    assert (result.exit_code, result.stdout) == (0, "Bye\n"), result.stderr
    assert same.read_bytes() == CONVERSATION.read_bytes()
    assert json.loads(longer.read_bytes()) == [
        *json.loads(CONVERSATION.read_bytes()),
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "Bye"},
    ]
