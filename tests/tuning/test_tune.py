import itertools
import weakref

import pytest
import torch

import boolang
from boolang import BoolangError, BoolangWarning, LimitError, OptionError, tune
from boolang.scoring.gold import grade
from boolang.scoring.split import is_held_out

from ..models import EOS, VOCABULARY, toy_backend

pytestmark = pytest.mark.filterwarnings("ignore:the best .* is at the edge")

PROGRAM = boolang.compile(r"{\(q)~\:\(w)}:")
LETTERS = {"continuation": ["a", "b"], "grid": {"w": [0, 0.25, 3, 9]}}


def biased(tokens):
    """Leans to `a`, and less so to the letter that the question starts with. Then it ends."""
    logits, text = torch.full((VOCABULARY,), -9.0), bytes(tokens[1:])
    if text.endswith((b":", b": ")):
        logits[[ord("a"), ord("b"), ord(" ")]] = torch.tensor([2.0, 0, -1])
        logits[text[0]] += text[:1] in b"ab"
    else:
        logits[EOS] = 9
    return logits


def questions(count):
    return ({"q": f"{gold}{n}", "gold": gold} for n in range(count) for gold in ["abb"[n % 3]])


@pytest.fixture(scope="module")
def vm():
    return boolang.VM(toy_backend(biased))


def test_the_figures_are_those_of_separate_calls(toy):
    program = boolang.compile("+++\nper = 'char'\nrule = 'whole'\n+++\n" + r"{\(q)~\^\(p)} \(cue)")
    choices = ["x", "yy", "zzz"]
    rows = [{"q": f"q{n}", "choices": choices, "gold": choices[n % 3].upper()} for n in range(24)]
    grid = {
        "p": [0, 0.5, 2],
        "cue": ["so", "thus"],
        "rule": ["token", "whole"],
        "per": [None, "char"],
    }
    result = tune(toy, program, rows, choices="choices", grid=grid, seed=5)
    bare = boolang.compile(r"{\(q)~\^\(p)} \(cue)")

    def accuracy(held_out, program, params, **options):
        right = []
        for row in (row for n, row in enumerate(rows) if is_held_out(5, n) == held_out):
            texts = [f" {choice}" for choice in choices]
            scores = toy.score(program, texts, {"q": row["q"], **params}, **options)
            right.append(choices[scores.index(max(scores))] == row["gold"].lower())
        return sum(right) / len(right)

    def under(held_out, p, cue, **options):
        return accuracy(held_out, bare, {"p": p, "cue": cue}, **options)

    settings = [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]
    assert result.trials == [(setting, under(False, **setting)) for setting in settings]
    assert result.best == max(result.trials, key=lambda trial: trial[1])[0]
    assert (result.rows, result.accuracy) == (12, under(True, **result.best))
    assert result.plain_accuracy == accuracy(True, boolang.compile(r"\(q) so"), {})


@pytest.mark.parametrize("task", [{"continuation": ["a", "b"]}, {}, {"choices": ["a", "b"]}])
def test_a_real_gain_is_found_by_scoring_and_by_generating(vm, task):
    result = tune(vm, PROGRAM, questions(60), grid=LETTERS["grid"], **task)
    assert (result.best, result.rows, result.accuracy) == ({"w": 3}, 30, 1)
    assert result.plain_accuracy == pytest.approx(1 - result.fixed / 30)
    assert (result.broken, result.p) == (0, pytest.approx(2 * 0.5**result.fixed))
    assert result.verdict.startswith("The gain is real")
    assert [record["plain"]["answer"] for record in result.examples] == ["a"] * 3


def test_the_held_out_rows_have_no_say_in_the_choice(vm):
    contrary = [{"q": f"b{n}.", "gold": "a"} for n in range(9)]
    result = tune(vm, PROGRAM, questions(4), test=contrary, **LETTERS)
    assert (result.best, result.choosing_rows, result.rows) == ({"w": 3}, 4, 9)
    assert result.verdict.startswith("It does harm")
    with pytest.raises(OptionError, match="needs rows that the other lacks"):
        tune(vm, PROGRAM, questions(4), test=questions(4), **LETTERS)


def test_with_nothing_to_try_every_row_measures_the_program(vm):
    result = tune(vm, PROGRAM, questions(3), {"w": 3}, continuation=["a", "b"])
    assert (result.best, result.rows, result.fixed, result.p) == ({}, 3, 2, 0.5)
    assert result.verdict.startswith("No real gain")


def test_the_seed_divides_the_rows_in_half():
    halves = [{n for n in range(100) if is_held_out(seed, n)} for seed in range(3)]
    assert [len(half) for half in halves] == [50] * 3
    assert 10 < len(halves[0] & halves[1]) < 40 and 10 < sum(n % 2 for n in halves[2]) < 40


@pytest.mark.parametrize("values, side", [([0, 3], "higher"), ([3, 9], "lower")])
def test_a_best_value_at_the_edge_gets_a_warning(vm, values, side):
    with pytest.warns(BoolangWarning, match=f"(?s)best w, 3, is at the edge.*a {side} w"):
        tune(vm, PROGRAM, questions(6), continuation=["a", "b"], grid={"w": values})


def test_more_weights_and_rules_cost_no_more_passes(vm):
    def rows_run(grid):
        vm.backend.calls.clear()
        tune(vm, PROGRAM, questions(6), continuation=["a", "b"], grid=grid)
        return sum(vm.backend.calls)

    assert rows_run({"w": range(10), "rule": ["token", "whole"]}) == rows_run({"w": [1]})


class Gold:
    living = weakref.WeakSet()

    def __new__(cls):
        cls.living.add(gold := super().__new__(cls))
        return gold


def test_only_the_rows_that_are_running_are_held():
    vm = boolang.VM(toy_backend(biased))
    vm.backend.max_rows = 8
    held = []

    def count_the_living(answer, gold):
        held.append(len(Gold.living))
        return 1

    rows = ({"q": f"a{n}", "gold": Gold()} for n in range(100))
    tune(vm, PROGRAM, rows, metric=count_the_living, grid={"w": [1]}, max_tokens=1)
    assert len(held) >= 100 and max(held) < 60


def test_a_metric_function_gets_the_answer_and_the_cell(vm):
    rows = [{"q": "b", "gold": {"a": 0.25, "b": 0.75}}] * 4
    result = tune(vm, PROGRAM, rows, {"w": 3}, metric=lambda answer, gold: gold[answer])
    assert (result.plain_accuracy, result.accuracy) == (0.25, 0.75)
    with pytest.raises(OptionError, match="from 0 to 1, not 7"):
        tune(vm, PROGRAM, rows, {"w": 3}, metric=lambda answer, gold: 7)


@pytest.mark.parametrize(
    "gold, accuracy", [(["c", "B"], 1), ('["c", "b"]', 1), ("['c', 'd']", 0), ("[b]", 0), (5, 0)]
)
def test_a_list_holds_several_right_answers(vm, gold, accuracy):
    assert tune(vm, PROGRAM, [{"q": "b", "gold": gold}], {"w": 3}).accuracy == accuracy


def test_sampled_answers_share_their_draws_and_repeat(toy):
    def run():
        rows, odd = questions(12), lambda answer, gold: sum(answer.encode()) % 2
        return tune(toy, PROGRAM, rows, {"w": 0}, metric=odd, temperature=1, max_tokens=3)

    result = run()
    assert result == run() and (result.fixed, result.broken) == (0, 0) and 0 < result.accuracy < 1


def test_a_row_that_the_model_refuses_counts_for_neither_side():
    vm = boolang.VM(toy_backend(biased, context_length=20))
    rows = [*questions(3), {"q": "a" * 30, "gold": "a"}]
    with pytest.warns(BoolangWarning, match="1 of 4 rows failed.*row 3: variant 0"):
        assert tune(vm, PROGRAM, rows, {"w": 3}).rows == 3
    with pytest.raises(BoolangError, match="can run; in row 0"):
        tune(vm, PROGRAM, rows[3:], {"w": 3})


def test_a_column_of_messages(toy):
    program = boolang.compile(r"\@system {Be kind~Be rude\:\(w)}")
    rows = [{"messages": [{"role": "user", "content": f"{n}"}], "gold": "a"} for n in range(8)]
    scores = [toy.score(program, ["a", "b"], {"w": 2}, messages=row["messages"]) for row in rows]
    result = tune(toy, program, rows, {"w": 2}, continuation=["a", "b"])
    assert result.accuracy == sum(a > b for a, b in scores) / 8


@pytest.mark.parametrize(
    "metric, answer, gold, score",
    [
        ("exact", " PARIS\n", ["paris "], 1),
        ("exact", "Paris.", ["Paris"], 0),
        ("contains", "in São Paulo", ["Sa\u0303o\xa0Paulo"], 1),
        ("contains", "It is in Straße 5", ["Rome", "STRASSE"], 1),
        ("f1", "The cat sat, sat.", ["a cat sat down"], 2 / 3),
        ("f1", "", ["cat"], 0),
        ("f1", "यह दिल है।", ["यह दाल है"], 2 / 3),
        ("f1", "ข้าว", ["ข่าว"], 0),
        ("f1", "(ข้าว)", ["ข้าว"], 1),
        ("f1", "كَتَبَ", ["كُتُب"], 0),
        ("f1", "Cafe\u0301!", ["café"], 1),
        ("f1", "❤\ufe0f", ["☀\ufe0f"], 0),
        ("exact", "दिल", ["दाल"], 0),
        ("contains", "กินข้าว", ["ข่าว"], 0),
    ],
)
def test_metrics(metric, answer, gold, score):
    assert grade(metric, answer, gold) == pytest.approx(score)


@pytest.mark.parametrize(
    "rows, arguments, message",
    [
        ([{"q": "a", "gold": "a"}, {"q": "a", "gold": "c"}], {}, 'row 1 .*"c" is none of the'),
        ([{"q": "a", "gold": " "}], {}, "row 0 .*no value for gold"),
        ([{"gold": "a"}], {}, "in the first, no value for q"),
        ([], {}, "no rows"),
        ([{"q": "a", "gold": "a"}], {}, "cannot be split"),
        ("rows.csv", {}, "many rows"),
        ([], {"grid": {"v": [1]}}, "neither a parameter"),
        ([], {"grid": {"w": 1}}, "list of values"),
        ([], {"grid": {"w": [1, "much"]}}, "is a weight"),
        ([], {"grid": {"w": [1], "rule": ["best"]}}, "rule must be"),
        ([], {"grid": {"w": [1], "temperature": [1]}}, "no effect on scores"),
        ([], {"grid": {"w": [1], "seed": [1]}}, "cannot be tuned"),
        ([], {"grid": {"w": range(2000)}}, "limit of 1,000"),
        ([], {"continuation": "a"}, "always wins"),
        ([], {"continuation": (), "n": 2}, "n must be 1"),
        ([], {"metric": "bleu"}, "metric must be"),
    ],
)
def test_bad_input_is_refused_before_any_pass(rows, arguments, message):
    vm = boolang.VM(toy_backend(biased))
    with pytest.raises((OptionError, LimitError), match=message):
        tune(vm, PROGRAM, rows, **(LETTERS | arguments))
    assert vm.backend.calls == []


def test_copies_count_once_and_fall_on_one_side(vm):
    assert tune(vm, PROGRAM, [{"q": "b", "gold": "b"}] * 40, {"w": 3}).p == 1
    rows = list(questions(12))
    copies = [{"q": f" {row['q'].upper()}", "gold": row["gold"], "id": 1} for row in rows]
    once, thrice = (tune(vm, PROGRAM, each, **LETTERS) for each in (rows, rows + copies + rows))
    assert once == thrice
    other_gold = [row | {"gold": "ab"[row["gold"] == "a"]} for row in rows]
    held_out = tune(vm, PROGRAM, rows + other_gold, **LETTERS).comparison.rows
    assert held_out == once.comparison.rows + [row + 12 for row in once.comparison.rows]
    assert tune(vm, PROGRAM, rows, test=rows[:3], **LETTERS).choosing_rows == 9


def test_a_bad_row_or_a_metric_that_raises_fails_alone(vm):
    rows = [*questions(5), {"gold": "a"}, "text"]
    with pytest.warns(BoolangWarning, match="2 of 7 rows failed.*row 5: no value for q"):
        assert tune(vm, PROGRAM, rows, {"w": 3}).rows == 5
    rows = [{"q": f"a{n}", "gold": n} for n in range(40)]
    with pytest.warns(BoolangWarning, match="1 of 40 rows failed.*row 0: ZeroDivisionError"):
        result = tune(vm, PROGRAM, rows, {"w": 3}, metric=lambda answer, gold: gold / gold)
    assert (result.rows, result.failed, result.accuracy) == (39, 1, 1)


def test_only_the_replies_that_a_file_lacks_are_written(tmp_path):
    vm, path = boolang.VM(toy_backend(biased)), tmp_path / "run.jsonl"

    def written(*values, **arguments):
        before = path.read_text().count("\n") if path.exists() else 0
        vm.backend.calls.clear()
        result = tune(vm, PROGRAM, questions(12), grid={"w": values}, output=path, **arguments)
        added = path.read_text().count("\n") - before
        assert bool(added) == bool(vm.backend.calls)
        assert result == tune(vm, PROGRAM, questions(12), grid={"w": values}, **arguments)
        return added

    assert written(0, 3) == 6 * 3 + 6 * 2
    assert written(0, 3, metric="f1") == written(3, metric=lambda answer, gold: 1) == 0
    assert written(0, 3, 9) == 6
