import csv
import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

import boolang
from boolang.cli.common import ModelChoice
from boolang.runs.file import open_run_file
from boolang.vm import engine_of

from ..models import tiny_folder, toy_backend, toy_logits
from ..paths import EXAMPLES, GOLDEN

SOURCE = r"A \(animal){~ with legs} is"


def parse(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda record: record["row"])


def read(path):
    return parse(path.read_text(encoding="utf-8"))


def write_animals(path, count):
    path.write_text("animal\n" + "".join(f"snake {number}\n" for number in range(count)))
    return path


def wait_for_records(process, path):
    while not (path.exists() and b"\n" in path.read_bytes()):
        assert process.poll() is None, "the job ended before it wrote anything"
        time.sleep(0.01)


@pytest.fixture
def loads(monkeypatch, toy):
    """Every model name gives the toy VM. The list holds the names that were loaded."""
    names = []
    monkeypatch.setattr(ModelChoice, "load", lambda choice: names.append(choice.model) or toy)
    return names


@pytest.fixture
def table(tmp_path):
    return write_animals(tmp_path / "rows.csv", 8)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(cli, loads, table, out):
    def invoke(*flags, source=SOURCE):
        return cli("batch", "-e", source, table, "-o", out, "--max-tokens", 3, *flags)

    return invoke


def test_the_example_on_a_real_model(cli, gpt2, monkeypatch):
    monkeypatch.setattr(ModelChoice, "load", lambda choice: gpt2)
    files = EXAMPLES / "batch.bool", EXAMPLES / "batch.csv"
    result = cli("batch", *files, "--continuation", " It has", "--continuation", " has It")
    assert (result.exit_code, result.stderr) == (0, "")
    records = parse(result.stdout)
    assert len(records) == 6
    assert all(
        record["scores"][0]["logprob"] > record["scores"][1]["logprob"] for record in records
    )


def test_a_file_a_pipe_and_standard_output_agree(cli, run, table, out, tmp_path):
    assert run("--seed", 1).stdout == ""
    flags = ["batch", "-e", SOURCE, "-", "--max-tokens", 3, "--seed", 1]
    cli(*flags, "-o", tmp_path / "piped.jsonl", stdin=table.read_text())
    assert read(tmp_path / "piped.jsonl") == read(out)
    printed = parse(cli(*flags, stdin=table.read_text()).stdout)
    assert [record | {"job": read(out)[0]["job"]} for record in printed] == read(out)
    assert sorted(os.listdir(tmp_path)) == ["out.jsonl", "piped.jsonl", "rows.csv"]


def test_bad_rows_are_counted_at_the_end_even_those_of_an_earlier_run(run, table, out):
    table.write_text("id,animal\n1,snake\n2,\n3,a,b\n4,owl\n")
    for result in run(), run():
        assert result.exit_code == 1
        assert "2 of 4 rows failed; the first is row 1: no value for animal" in result.stderr
    assert ["error" in record for record in read(out)] == [False, True, True, False]


def test_a_file_cut_anywhere_is_completed_even_with_no_seed(run, out):
    run()
    whole, expected = out.read_bytes(), read(out)
    first = whole.index(b"\n")
    for size in [first, first + 1, first + 3, first + 60, len(whole) // 2, len(whole) - 1]:
        out.write_bytes(whole[:size])
        assert run().exit_code == 0
        assert read(out) == expected
    for torn in whole[:3], whole[:40]:
        out.write_bytes(torn)
        assert run().exit_code == 0
        assert [record["row"] for record in read(out)] == list(range(8))


def test_a_finished_job_loads_no_model_and_loses_a_torn_tail(run, out, loads):
    run()
    whole = out.read_bytes()
    out.write_bytes(whole + b"\0\0\xc3")
    assert "already has all 8 rows" in run().stderr
    assert (out.read_bytes(), len(loads)) == (whole, 1)


def test_a_deleted_line_is_run_again_and_a_damaged_one_is_refused(run, out):
    run()
    expected, lines = read(out), out.read_text().splitlines(keepends=True)
    damaged = "".join([*lines[:2], lines[2][:30] + "\n", *lines[3:]])
    out.write_text(damaged)
    assert "line 3 of" in run().stderr
    assert out.read_text() == damaged
    out.write_text("".join(lines[:2] + lines[3:]))
    assert "has 7 of 8 rows" in run().stderr
    assert read(out) == expected


@pytest.mark.parametrize(
    "flags, source, part",
    [
        ([], SOURCE + " a", "program"),
        (["--top-k", 5], SOURCE, "choice of settings"),
        (["--set", "animal=owl"], SOURCE, "choice of settings"),
        (["--seed", 2], SOURCE, "seed"),
        (["--model", "other/model"], SOURCE, "model"),
        (["--dtype", "int8"], SOURCE, "model"),
    ],
)
def test_another_job_is_refused(run, out, loads, flags, source, part):
    run("--seed", 1)
    cut = out.read_bytes()[:-20]
    out.write_bytes(cut)
    result = run("--seed", 1, *flags, source=source)
    assert result.exit_code == 2
    assert f"another job, with a different {part}\n" in result.stderr
    assert (out.read_bytes(), len(loads)) == (cut, 1)
    assert run("--seed", 1, *flags, "--overwrite", source=source).exit_code == 0
    assert len(read(out)) == 8


def test_the_input_is_its_rows_however_they_are_saved(run, table):
    run()
    text = table.read_text()
    table.write_bytes(("\ufeffA title\n\n" + text).replace("\n", "\r\n").encode())
    assert run("--temperature", 0.7, "--device", "cpu").exit_code == 0
    for changed in text.replace("snake 7", "snake 9"), text + "owl\n", text[: -len("snake 7\n")]:
        table.write_text(changed)
        assert "a different input" in run().stderr


def test_a_local_model_goes_by_its_weights(run, tiny, tmp_path):
    run("--model", tiny)
    moved = shutil.copytree(tiny, tmp_path / "moved")
    assert run("--model", moved).exit_code == 0
    weights = tiny_folder(tmp_path / "later", initializer_range=0.1) / "model.safetensors"
    shutil.copy(weights, moved)
    assert "a different model" in run("--model", moved).stderr


def test_an_adapter_goes_by_its_settings_and_its_base(run, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    files = [base / "model.safetensors", adapter / "adapter_config.json"]
    for file in files:
        file.parent.mkdir()
        file.write_text(json.dumps({"base_model_name_or_path": str(base)}))
    for file in files:
        run("--model", adapter, "--overwrite")
        file.write_text(file.read_text() + " ")
        assert "a different model" in run("--model", adapter).stderr


@pytest.mark.parametrize("text", ["notes", "notes\n", '{"row": 0}', '{"row": 0, "job": 1}\n'])
def test_any_other_file_is_left_alone(run, out, text):
    out.write_text(text)
    result = run()
    assert (result.exit_code, out.read_text()) == (2, text)
    assert "not the output of a run" in result.stderr


def test_the_input_is_never_the_output(run, table):
    assert "is the input" in run("-o", table, "--overwrite").stderr
    assert "is the input" in run("--export", table).stderr
    assert table.read_text().startswith("animal\n")


def test_a_job_that_cannot_start_changes_nothing(run, out):
    assert run("--start-token", "two").exit_code == 2
    assert not out.exists()
    out.write_text("earlier results")
    assert run("--start-token", "two", "--overwrite").exit_code == 2
    assert out.read_text() == "earlier results"


def test_two_jobs_cannot_write_one_file(run, out, tmp_path):
    with open_run_file(out, 1) as file:
        file.append("key", {"row": 0})
        os.symlink(out, tmp_path / "alias.jsonl")
        for flags in [], ["--overwrite"], ["-o", tmp_path / "alias.jsonl"]:
            assert "another job is writing" in run(*flags).stderr
    assert len(read(out)) == 1


@pytest.mark.parametrize(
    "text, flags, message",
    [
        ("name\nsnake\n", [], "no column animal"),
        ("animal\n", [], "has no rows"),
        ("id,animal\n1,\n", [], "no row of"),
        ("animal,id\n" + "a,1\n" * 500 + '"open,1\nb,2\n', [], "opens on line 502"),
        ("animal\na\n", ["--workers", 2], "needs --ray"),
        ("animal\na\n", ["--ray", "ray://127.0.0.1:10001"], "with --ray auto"),
        ("animal\na\n", ["--export", "out.ods"], "a .csv, .tsv or .xlsx"),
        ("animal\na\n", ["-o", "both.csv", "--export", "./both.csv"], "two outputs"),
        ("animal\na\n", ["--regex", "("], "regex"),
        ("animal\na\n", ["another.csv"], "one table"),
        ("animal\na\n", ["-o", "no/such/folder.jsonl"], "no folder"),
        ("animal\na\n", ["-o", "."], "not a file"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(run, table, out, loads, text, flags, message):
    table.write_text(text)
    result = run(*flags)
    assert (result.exit_code, loads, out.exists()) == (2, [], False)
    assert message in result.stderr


def without_jobs(records):
    """A score's last digits depend on the processor, so they go too."""
    rounded = json.loads(json.dumps(records), parse_float=lambda text: round(float(text), 3))
    return [{name: v for name, v in record.items() if name != "job"} for record in rounded]


@pytest.mark.parametrize("name", ["batch-v1.jsonl", "batch-v2.jsonl"])
def test_a_stored_job_ends_as_it_would_have(cli, loads, out, name):
    golden = (GOLDEN / name).read_bytes()
    out.write_bytes(begun := golden.splitlines(keepends=True)[0])
    flags = ["batch", "-e", SOURCE, GOLDEN / "batch.csv", "-o", out, "--max-tokens", 3]
    assert "a different choice of settings" in cli(*flags, "--top-k", 5).stderr
    assert "has 1 of 3 rows" in cli(*flags).stderr
    assert "already has all 3 rows" in cli(*flags).stderr
    assert out.read_bytes().startswith(begun)
    assert without_jobs(read(out)) == without_jobs(read(GOLDEN / name))
    out.write_bytes(re.sub(rb'"version": \d', b'"version": 3', golden))
    assert "format version 3" in cli(*flags).stderr


OLD_RULES = {
    "bans": (
        "+++\nban = ['b']\ngreedy = true\n+++\n" + r"\(animal):",
        ["--ban", "cat", "--temperature", 2, "--max-tokens", 9],
    ),
    "labels": (r"\(animal):", ["--continuation", "a", "--continuation", "b"]),
}


def cats(tokens):
    """It writes `b category`, unless it is stopped."""
    logits, written = toy_logits(tokens) / 10, bytes(tokens[1:]).partition(b":")[2]
    if b"b category".startswith(written):
        logits[b"b category."[len(written)]] += 9
    return logits


@pytest.mark.parametrize("name", OLD_RULES)
def test_a_job_of_version_1_keeps_the_rules_that_have_changed(cli, table, out, monkeypatch, name):
    monkeypatch.setattr(ModelChoice, "load", lambda choice: boolang.VM(toy_backend(cats)))
    golden, (source, flags) = GOLDEN / f"batch-{name}-v1.jsonl", OLD_RULES[name]
    out.write_bytes(golden.read_bytes().splitlines(keepends=True)[0])
    assert cli("batch", "-e", source, table, "-o", out, *flags).exit_code == 0
    assert without_jobs(read(out)) == without_jobs(read(golden))
    assert parse(cli("batch", "-e", source, table, *flags).stdout) != without_jobs(read(golden))


def test_a_job_keeps_the_defaults_that_it_began_with(run, out, toy, monkeypatch):
    run("--seed", 1)
    expected = read(out)
    out.write_bytes(out.read_bytes().splitlines(keepends=True)[0])
    monkeypatch.setattr(engine_of(toy), "defaults", {"temperature": 9, "top_k": 0})
    assert run("--seed", 1).exit_code == 0
    assert read(out) == expected
    run("--seed", 1, "--overwrite")
    assert read(out)[0]["job"]["defaults"]["temperature"] == 9
    assert [each["text"] for each in read(out)] != [each["text"] for each in expected]


def read_export(path, separator=","):
    with path.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream, delimiter=separator))


def test_an_export_has_the_rows_in_order_beside_their_columns(run, table, out, tmp_path, loads):
    table.write_text('animal,text\nsnake,007\n,café\n"owl\nold",-1.5\n', encoding="utf-8")
    run("--seed", 1)
    out.write_text("".join(reversed(out.read_text().splitlines(keepends=True))))
    assert run("--seed", 1, "--export", tmp_path / "t.csv").exit_code == 1
    rows, records = read_export(tmp_path / "t.csv"), read(out)
    assert list(rows[0]) == ["animal", "text", "output_text", "finish_reason", "seed", "error"]
    assert [row["text"] for row in rows] == ["007", "café", "-1.5"]
    assert (rows[2]["animal"], rows[2]["output_text"]) == ("owl\nold", records[2]["text"])
    assert (rows[1]["error"], len(loads)) == ("no value for animal", 1)


def test_an_export_holds_no_formula(cli, loads, tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "＝1"]
    rows = "".join(json.dumps({"animal": text, "=x": [1]}) + "\n" for text in formulas)
    flags = ["--continuation", " a", "--continuation", " b", "--export", tmp_path / "t.tsv"]
    assert cli("batch", "-e", SOURCE, "-", *flags, stdin=rows).stdout == ""
    exported = read_export(tmp_path / "t.tsv", "\t")
    assert [row["animal"] for row in exported] == [f"'{text}" for text in formulas]
    for row in exported:
        is_first = float(row["logprob_1"]) > float(row["logprob_2"])
        assert (row["'=x"], row["winner"]) == ("[1]", " a" if is_first else " b")
    assert os.listdir(tmp_path) == ["t.tsv"]


def test_an_output_named_as_a_table_gets_a_warning(run, tmp_path):
    assert "--export" in run("-o", tmp_path / "out.CSV").stderr
    assert len(read(tmp_path / "out.CSV")) == 8


@pytest.mark.parametrize("room", [20, 1000])  # too little for the table's copy, or for the records
def test_a_full_disk_names_the_file_and_the_job_carries_on(run, out, room):
    resource = pytest.importorskip("resource")
    run("--seed", 1)
    expected, limits = read(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    out.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        result = run("--seed", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.exit_code == 1
    assert f"{out}: File too large" in result.stderr and "same command carries on" in result.stderr
    assert run("--seed", 1).exit_code == 0
    assert read(out) == expected


def test_a_job_is_known_by_every_model_that_it_uses(run, out, monkeypatch):
    vm = boolang.VM(toy_backend(), models={"small": toy_backend()})
    monkeypatch.setattr(ModelChoice, "load", lambda choice: vm)
    source = "+++\n[models]\nsmall = 'a/b'\n+++\n" + r"{~\[model small]}\(animal)"
    assert "no model is bound" in run(source=source.rpartition("\n")[2]).stderr
    assert run(source=source).exit_code == 0
    assert run("--with", "small=a/b", "--draft", "c/d", source=source).exit_code == 0
    assert "a different model" in run("--with", "small=c/d", source=source).stderr


def test_kill_9(cli, tiny, tmp_path, out):
    table = write_animals(tmp_path / "many.csv", 400)
    flags = ["batch", "-e", SOURCE, str(table), "--model", tiny, "--max-tokens", "8"]
    with subprocess.Popen([sys.executable, "-m", "boolang", *flags, "-o", out]) as process:
        wait_for_records(process, out)
        process.kill()
    assert 0 < out.read_bytes().count(b"\n") < 400
    assert cli(*flags, "-o", out).exit_code == 0
    job = read(out)[0]["job"]
    unbroken = parse(cli(*flags, "--seed", job["seed"]).stdout)
    assert read(out) == [record | {"job": job} for record in unbroken]


def test_a_table_is_checked_without_torch(table):
    code = "import sys; sys.modules['torch'] = None; from boolang.cli import main; main()"
    command = [sys.executable, "-c", code, "batch", "-e", r"\(name)", table]
    assert "no column name" in subprocess.run(command, capture_output=True, text=True).stderr
