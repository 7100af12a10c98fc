"""From a partly labelled spreadsheet to a labelled one."""

import csv
import json
import math
from pathlib import Path

import pytest

import boolang
from boolang import BoolangWarning
from boolang.cli.common import ModelChoice
from boolang.tuning.coverage import Confidences

from ..models import toy_backend
from ..paths import GOLDEN

LABELS = ["--continuation", "yes", "--continuation", "no", "--continuation", "maybe"]
COLUMN = ["--column", "q=Customer message"]
ROWS = [["Customer message", "gold"], *([f"t{n}", ["yes", "no"][n % 2]] for n in range(20))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, toy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelChoice, "load", lambda choice: toy)
    Path("f.bool").write_text(r"{\(q)~\:\(w)}:")
    Path("rows.csv").write_text("".join(";".join(row) + "\n" for row in ROWS))


@pytest.fixture
def tune(cli):
    flags = [*LABELS, *COLUMN, "--set", "w=1", "--per", "token"]
    return lambda *more: cli("tune", "f.bool", "rows.csv", *flags, *more)


def records(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda record: record["row"])


def test_the_saved_program_gives_tunes_answers(cli, tune):
    summary = json.loads(tune("--save", "f.bool", "-o", "t.jsonl", "--json").stdout)
    tuned = [record["tried"][0] for record in records(Path("t.jsonl").read_text())]
    result = cli("batch", "f.bool", "rows.csv", *COLUMN)
    assert not result.stderr
    for outcome, record in zip(tuned, records(result.stdout), strict=True):
        odds = [math.exp(each["logprob"]) for each in record["scores"]]
        assert record["winner"] == outcome["answer"]
        assert record["confidence"] == outcome["confidence"] == pytest.approx(max(odds) / sum(odds))
    assert json.loads(cli("tune", "f.bool", "rows.csv", *COLUMN, "--json").stdout) == summary
    wrong = [
        (row[1], each["answer"])
        for row, each in zip(ROWS[1:], tuned, strict=True)
        if not each["score"]
    ]
    assert {(a, b): count for a, b, count in summary["confusions"]} == {
        p: wrong.count(p) for p in wrong
    }


def test_an_export_opens_where_its_input_did(cli, tune):
    tune("--save", "f.bool")
    cli("batch", "f.bool", "rows.csv", *COLUMN, "--export", "out.csv")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    assert all(row["confidence"].startswith("0,") for row in rows)

    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.save("rows.xlsx")
    cli("batch", "f.bool", "rows.xlsx", *COLUMN, "--export", "out.xlsx")
    _, *cells = openpyxl.load_workbook("out.xlsx").active.values
    assert [(row[0], row[2]) for row in cells] == [
        (r["Customer message"], r["winner"]) for r in rows
    ]
    assert cells[0][-1] == pytest.approx(float(rows[0]["confidence"].replace(",", ".")))


def test_a_threshold_is_chosen_on_some_rows_and_checked_on_others(tune):
    summary = json.loads(
        tune("--target-accuracy", 0.3, "-o", "t.jsonl", "--json").stdout.splitlines()[-1]
    )
    parts = {True: [], False: []}
    for record in records(Path("t.jsonl").read_text()):
        if record["tried"][0]["confidence"] >= summary["target"]["threshold"]:
            parts[record["held_out"]].append(record["tried"][0]["score"])
    assert sum(parts[False]) / len(parts[False]) >= 0.3
    assert summary["target"]["kept"] == len(parts[True]) / 10
    assert summary["target"]["accuracy"] == sum(parts[True]) / len(parts[True])
    assert "of the held-out rows, at" in tune("--target-accuracy", 0.3).stdout


def test_the_lowest_threshold_keeps_equal_rows_together():
    rows = Confidences()
    for confidence, score in (0.9, 1), (0.8, 1), (0.8, 0), (0.7, 1), (0.6, 0):
        rows.count({"confidence": confidence, "score": score})
    assert [rows.threshold_for(share) for share in (1, 0.75, 0.6)] == [0.9, 0.7, 0.6]
    assert [(each.kept, each.accuracy) for each in rows.curve()] == [
        (1, 0.6),
        (0.8, 0.75),
        (0.6, 2 / 3),
    ]


def test_at_least_counts_rows_that_failed(cli, monkeypatch):
    vm = boolang.VM(toy_backend(context_length=12))
    monkeypatch.setattr(ModelChoice, "load", lambda choice: vm)
    Path("rows.csv").write_text("q,gold\na,y\na,n\n" + f"{'long' * 9},y\n" * 2)
    flags = ["-e", r"\(q):", "rows.csv", "--continuation", "y", "--continuation", "n", "--at-least"]
    assert [cli("tune", *flags, share).exit_code for share in (0.25, 0.5)] == [0, 1]


def test_a_label_may_be_white_space(toy):
    rows = [{"q": "a", "gold": "no"}]
    result = boolang.tune(toy, boolang.compile(r"\(q)"), rows, continuation=["\n", "no"])
    assert result.program.header.labels == ("\n", "no")


def test_at_least_sets_the_exit_status(tune):
    accuracy = json.loads(tune("--json").stdout)["accuracy"]
    assert [tune("--at-least", share).exit_code for share in (accuracy, accuracy + 0.01, 80)] == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--column q=COLUMN"),
        (["--column", "q=Customer mesage"], "did you mean"),
        (["--column", "z=gold"], "no parameter z"),
        ([*COLUMN, "--sheet", "May"], "has no sheets"),
    ],
)
def test_a_column_that_is_not_found(cli, flags, message):
    result = cli("batch", "f.bool", "rows.csv", "--set", "w=1", *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize("name", ["labels.bool", "labels.boolc"])
def test_stored_labels(toy, name):
    program = boolang.load(GOLDEN / name)
    (record,) = boolang.batch(toy, program, [{"Text": "a"}], column={"q": "text"})
    assert [each["continuation"] for each in record["scores"]] == [" yes", " no"]
    with pytest.warns(BoolangWarning, match="this writes free text"):
        toy.generate(program, {"q": "a"}, max_tokens=1)
