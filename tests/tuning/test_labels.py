"""From a partly labelled spreadsheet to a labelled one."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest

import boolang
from boolang import BoolangWarning
from boolang.cli.common import ModelChoice
from boolang.scoring.coverage import Confidences
from boolang.scoring.split import is_held_out

from ..models import toy_backend
from ..paths import GOLDEN

LABELS = ["--continuation", "yes", "--continuation", "no", "--continuation", "maybe"]
COLUMN = ["--column", "q=Customer message"]
ROWS = [["Customer message", "gold"], *([f"t{n}", ["yes", "no"][n % 2]] for n in range(20))]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, toy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelChoice, "load", lambda choice, *program: toy)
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
    tuned = [r for r in records(Path("t.jsonl").read_text()) if r["candidate"] == "program"]
    result = cli("batch", "f.bool", "rows.csv", *COLUMN)
    assert not result.stderr
    for outcome, record in zip(tuned, records(result.stdout), strict=True):
        odds = [math.exp(each["logprob"]) for each in record["scores"]]
        assert record["winner"] == outcome["winner"]
        assert record["confidence"] == outcome["confidence"] == pytest.approx(max(odds) / sum(odds))
    assert json.loads(cli("tune", "f.bool", "rows.csv", *COLUMN, "--json").stdout) == summary
    wrong = [
        (row[1], each["winner"])
        for row, each in zip(ROWS[1:], tuned, strict=True)
        if each["winner"] != row[1]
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


def test_the_same_flag_scores_the_same_in_batch(cli, tune):
    tune("-o", "t.jsonl")
    tuned = [r for r in records(Path("t.jsonl").read_text()) if r["candidate"] == "program"]
    result = cli("batch", "f.bool", "rows.csv", *LABELS, *COLUMN, "--set", "w=1", "--per", "token")
    assert [each["scores"] for each in records(result.stdout)] == [r["scores"] for r in tuned]
    assert tuned[0]["scores"][0]["continuation"] == " yes"


def test_a_threshold_is_chosen_on_some_rows_and_checked_on_others(tune):
    flags = ["--target-accuracy", 0.02, "-o", "t.jsonl"]
    target = json.loads(tune(*flags, "--json").stdout.splitlines()[-1])["target"]
    kept = [
        record["winner"] == record["input"]["gold"]
        for record in records(Path("t.jsonl").read_text())
        if record["candidate"] == "program" and is_held_out(0, record["row"])
        if record["confidence"] >= target["threshold"]
    ]
    assert (target["kept"], target["accuracy"]) == (len(kept) / 10, sum(kept) / len(kept))
    assert "of the held-out rows, at" in tune(*flags).stdout
    assert "too few to show 90.0% at any" in tune("--target-accuracy", 0.9).stdout


def confidences(pairs):
    return Confidences({"confidence": confidence, "score": score} for confidence, score in pairs)


def test_the_lowest_threshold_keeps_equal_rows_together():
    pairs = [(0.9, 1), (0.8, 1), (0.8, 0), (0.7, 1), (0.6, 0)]
    rows = confidences(pairs * 1000)
    assert [rows.threshold_for(share) for share in (1, 0.99, 0.7, 0.5)] == [None, 0.9, 0.7, 0.6]
    curve = [(each.kept, each.accuracy) for each in confidences(pairs).curve()]
    assert curve == [(1, 0.6), (0.8, 0.75), (0.6, 2 / 3)]


@pytest.mark.parametrize("rows, target", [(100, 0.7), (400, 0.8), (400, 0.9), (2000, 0.9)])
def test_a_threshold_holds_on_new_rows_nine_times_in_ten(rows, target):
    random, holds = np.random.default_rng(0), []
    for _ in range(150):
        sure = random.beta(3, 1, rows) / 2 + 0.5
        pairs = list(zip(sure.tolist(), (random.random(rows) < sure).tolist(), strict=True))
        if (threshold := confidences(pairs[::2]).threshold_for(target)) is not None:
            holds.append(confidences(pairs[1::2]).at(threshold).accuracy >= target)
    assert len(holds) > 50 and np.mean(holds) >= 0.9


def test_at_least_counts_rows_that_failed(cli, monkeypatch):
    vm = boolang.VM(toy_backend(context_length=12))
    monkeypatch.setattr(ModelChoice, "load", lambda choice: vm)
    Path("rows.csv").write_text("q,gold\na,y\na,n\n" + f"{'long' * 9},y\n{'wide' * 9},y\n")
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


def test_run_gives_the_label_that_batch_does(cli):
    program = GOLDEN / "labels.bool"
    (record,) = records(cli("batch", program, "-", stdin="q\na\n").stdout)
    result = cli("run", program, "--set", "q=a")
    assert (result.stdout, result.stderr) == (f"{record['winner']}\n", "")
    printed = json.loads(cli("run", program, "--set", "q=a", "--json").stdout)
    assert printed == {name: record[name] for name in ("scores", "winner", "confidence")}
    assert "this writes free text" in cli("run", program, "--set", "q=a", "--max-tokens", 1).stderr
