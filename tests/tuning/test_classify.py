"""`tune --classify`, and `batch` with what it saves."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import boolang
from boolang import BoolangError, BoolangWarning
from boolang.cli.common import ModelChoice
from boolang.common.classifier import terms_of
from boolang.scoring.coverage import calibration_error
from boolang.tuning.fitting import WAYS, Fitter

from ..paths import GOLDEN

SOURCE = r"{\(q)~\:\(w)}:"
WORDS = {"Billing": "refund", "Login": "password"}
# The toy model knows nothing, so only the words can tell these apart.
ROWS = [{"q": f"{word} {n}", "gold": label} for n in range(12) for label, word in WORDS.items()]
STORED = [("Login", 0.975, False), ("Billing", 0.662, True)]


@pytest.fixture
def sklearn():
    return pytest.importorskip("sklearn")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, toy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelChoice, "load", lambda choice, *program: toy)
    Path("f.bool").write_text(SOURCE)


def test_one_workbook_comes_back_with_labels_confidences_and_doubtful_rows(cli, sklearn):
    pytest.importorskip("xlsxwriter")
    openpyxl = pytest.importorskip("openpyxl")
    rows = [("q", "Team"), *(tuple(each.values()) for each in ROWS), ("a refund", " BILLING ")]
    rows += [("my password", None), ("hello", " ")]
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save("in.xlsx")
    flags = ["f.bool", "in.xlsx", "--gold", "Team", "--save", "f.bool"]
    result = cli("tune", *flags, "--classify", "--try", "w=0,0.5")
    assert 'the labels are "Billing" (13) and "Login" (12)' in result.stderr
    assert "2 of the 27 rows of in.xlsx have no Team" in result.stderr
    assert "But trained is as good" in result.stdout and "all 25 labelled rows" in result.stdout

    result = cli("batch", "f.bool", "in.xlsx", "--export", "out.xlsx")
    assert (result.exit_code, "warning" in result.stderr) == (0, False)
    header, *cells = openpyxl.load_workbook("out.xlsx").active.values
    assert header == ("q", "Team", "winner", "confidence", "doubtful")
    assert [row[:2] for row in cells] == rows[1:]
    assert (cells[-2][2], cells[-2][4], cells[-1][4]) == ("Login", False, True)

    # The saved program needs no flag to be fitted again.
    result = cli("tune", *flags, "--target-accuracy", 0.99)
    assert "below a confidence of 0.99, the target itself" in result.stdout
    assert "So none is tested here" in result.stdout and "Label more" not in result.stdout
    assert boolang.load("f.bool").header.classifier.threshold == 0.99


def test_batch_gives_the_answers_that_were_measured_and_notices_a_change(toy, sklearn):
    test = [{"q": f"{row['q']} now", "gold": row["gold"]} for row in ROWS[:6]]
    task = {"classify": True, "test": test, "target_accuracy": 0.5}
    result = boolang.tune(toy, boolang.compile(SOURCE), ROWS, {"w": 1}, **task)
    program = boolang.loads(result.program.dumps())
    assert program.header.classifier.threshold == result.target.threshold
    records = sorted(boolang.batch(toy, program, test), key=lambda record: record["row"])
    measured = result.comparison.outcomes["program"].values()
    assert [r["confidence"] for r in records] == pytest.approx([o["confidence"] for o in measured])
    assert [rival.name for rival in result.rivals] == ["trained"]
    with pytest.warns(BoolangWarning, match="fitted for another program"):
        boolang.batch(toy, program, test, {"w": 2})
    assert "doubtful" not in next(boolang.batch(toy, program, test, continuation=["a", "b"]))


def test_a_system_prompt_alone_is_a_classifier(cli, sklearn):
    Path("system.txt").write_text("Name the team {R&D}.")
    Path("rows.json").write_text(json.dumps([{"text": r["q"], "gold": r["gold"]} for r in ROWS]))
    cli("tune", "--system", "system.txt", "rows.json", "--classify", "--save", "f.bool")
    result = cli("batch", "f.bool", "-", stdin="text\nmy password\n")
    assert (json.loads(result.stdout)["winner"], result.stderr) == ("Login", "")


@pytest.mark.parametrize(
    ("golds", "more", "message"),
    [
        ("aaaa", {}, "1 different value in 4 rows"),
        ("abcd", {}, "4 different values in 4 rows"),
        ([None] * 4, {}, "no value for gold"),
        ("abab", {"metric": "f1"}, "one label of the gold column"),
        ("abac", {"continuation": ["a", "b"]}, "none of the choices"),
    ],
)
def test_golds_that_are_no_labels(toy, sklearn, golds, more, message):
    rows = [{"q": n, "gold": gold} for n, gold in enumerate(golds)]
    with pytest.raises(BoolangError, match=message):
        boolang.tune(toy, boolang.compile(r"\(q)"), rows, classify=True, **more)


def test_a_biased_and_timid_program_gets_true_probabilities(sklearn):
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(1200, 3))
    golds = (logits + random.gumbel(size=logits.shape)).argmax(1)
    scores = (logits / 5 + [3, 0, -1]).tolist()
    fit = Fitter("abc", [""] * 200, golds[:200].tolist(), 0).fit(scores[:200])
    answers = [fit.classifier.answer(each, "") for each in scores[200:]]
    right = [each["winner"] == "abc"[g] for each, g in zip(answers, golds[200:], strict=True)]
    assert fit.way != WAYS[0] and np.mean(right) > np.mean(logits.argmax(1) == golds) - 0.04
    assert calibration_error(a | {"score": r} for a, r in zip(answers, right, strict=True)) < 0.06


@pytest.mark.parametrize("labels", ["ab", "abc"])
def test_trained_is_scikit_learns_classifier(sklearn, labels):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = ["Red red fox", "blue owl", "退款 fox", "red owl", "a blue fox", "退款"]
    golds, new = [n % len(labels) for n in range(6)], "red red owl 退款 now"
    theirs = make_pipeline(TfidfVectorizer(analyzer=terms_of), LogisticRegression(C=10))
    ours = Fitter(labels, texts, golds, 0).trained.probabilities([None] * len(labels), new)
    assert ours == pytest.approx(theirs.fit(texts, golds).predict_proba([new])[0])


def test_a_label_of_one_row_or_of_none(sklearn):
    fit = Fitter("abc", ["x", "y", "x z"], [0, 1, 0], 0).fit([[0, None, -1]] * 3)
    assert fit.classifier.answer([0, None, -1], "x")["winner"] == "a"


@pytest.mark.parametrize("name", ["classify.bool", "classify.boolc"])
def test_a_stored_classifier(cli, name):
    rows = "q\nmy password\nhello\n"
    result = cli("batch", GOLDEN / name, "-", stdin=rows)
    records = sorted(map(json.loads, result.stdout.splitlines()), key=lambda record: record["row"])
    assert [(r["winner"], round(r["confidence"], 3), r["doubtful"]) for r in records] == STORED
    assert not result.stderr
    result = cli("run", GOLDEN / name, "--set", "q=hello")
    assert (result.stdout, "it is doubtful" in result.stderr) == (f"{STORED[1][0]}\n", True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, not 1"),
        ('"scale": ', '"scale": NaN, "x": ', "is damaged"),
        ('"terms": {', '"terms": {"x": [1], ', "is damaged"),
        ("{", "", "not a boolang classifier"),
        ('"Login"]', '"Other"]', "fitted to other labels"),
    ],
)
def test_a_classifier_that_cannot_be_used(old, new, message):
    text = (GOLDEN / "classify.classifier.json").read_text()
    Path("classify.classifier.json").write_text(text.replace(old, new))
    with pytest.raises(BoolangError, match=message):
        boolang.load(shutil.copy(GOLDEN / "classify.bool", "."))


def test_a_classifier_is_read_only_from_the_programs_folder():
    shutil.copy(GOLDEN / "classify.classifier.json", ".")
    source = (GOLDEN / "classify.bool").read_text()
    Path("below").mkdir()
    Path("below/f.bool").write_text(source.replace('"classify.', '"../classify.'))
    with pytest.raises(BoolangError, match="outside the program's folder"):
        boolang.load("below/f.bool")
    with pytest.raises(BoolangError, match="itself loaded from a file"):
        boolang.compile(source)
