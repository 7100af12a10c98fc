"""Every stored format still opens, from a file that the release which introduced it wrote.

A golden file is never rewritten: a new version gets a new file.
"""

import json
import shutil

import pytest

import boolang

from .paths import GOLDEN

PROGRAMS = {"v1": 1, "v1-promptarray": 1, "v2": 2, "v2-bans": 2, "v3-tuned": 3}
CONVERSATION = GOLDEN / "conversation-v1.json"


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
    assert "1 of 3 rows failed" in result.stderr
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
    assert json.loads(same.read_bytes()) == json.loads(CONVERSATION.read_bytes())
    assert json.loads(longer.read_bytes()) == [
        *json.loads(CONVERSATION.read_bytes()),
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "Bye"},
    ]


def test_a_stored_seed_gives_the_same_tokens(toy):
    program = boolang.compile("a{b|c\\:2}{d~e}&f")
    settings = [{}, {"temperature": 1.5, "top_k": 0}, {"cutoff": 0.05, "repetition_penalty": 1.3}]
    samples = [
        completion.token_ids
        for options in settings
        for completion in toy.generate(program, n=2, max_tokens=5, seed=7, **options)
    ]
    assert samples == [
        [24, 6, 223, 158, 198],
        [10, 190, 170, 219, 123],
        [24, 67, 28, 230, 163],
        [10, 190, 170, 13, 123],
        [103, 226, 233, 217, 193],
        [10, 62, 103, 86, 34],
    ]
