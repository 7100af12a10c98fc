import pytest

from boolang.baking.verdict import Baking, Side
from boolang.scoring.comparison import Comparison


def test_an_empty_reply_is_not_cured():
    has, free, empty = (1, 0, 1), (0, 1, 1), (0, 0, 0)
    sides = {
        "plain": [has, free, has, has],
        "steered": [free, free, free, has],
        "baked": [empty, free, free, has],
    }
    keys = "has_words", "score", "sound"
    outcomes = {
        side: {n: dict(zip(keys, o, strict=True), answer="", cost=n) for n, o in enumerate(each)}
        for side, each in sides.items()
    }
    comparison = Comparison(outcomes, dict.fromkeys(range(4), {"input": {}}), "good")
    baking = Baking.of(comparison, {"plain": 0.4, "baked": 0.1}, 1, 9)
    assert baking.plain == Side(0.75, 1, 1.5, 0.4, 0.25)
    assert baking.baked == Side(0.25, 0.75, 1.5, 0.1, 0.5)
    assert (baking.steered.habit, baking.kept, baking.p) == (0.25, 0.5, 1)
    assert baking.learnt == pytest.approx(0.75)
    assert [example["row"] for example in baking.examples] == [0, 2, 3]
    assert Baking.from_figures(baking.figures()).figures() == baking.figures()


def test_a_weak_program_is_not_blamed_on_the_training():
    plain, steered = Side(0.3, 1, 1, 0.03, 0.6), Side(0.15, 1, 1, 0, 0.7)
    verdict = Baking(20, 20, 80, plain, steered, Side(0.2, 1, 1, 0.02, 0.55), 1).verdict
    assert "effect on good replies. The program itself leaves the habit in 15%" in verdict
    assert "epochs" not in verdict


def test_a_wanted_quality_is_scored_as_tune_scores_it():
    scores = {"plain": 0.2, "steered": 1.0, "baked": 0.8}
    outcomes = {
        side: {row: {"score": score, "sound": 1, "answer": ""} for row in range(9)}
        for side, score in scores.items()
    }
    comparison = Comparison(outcomes, dict.fromkeys(range(9), {"input": {}}), "score")
    baking = Baking.of(comparison, {}, 1, 40)
    assert baking.verdict == "The adapter keeps 75% of the program's effect."


@pytest.mark.parametrize(
    "habit, accuracy, said",
    [(0.5, 0.4, "does not lessen the habit"), (0, 0.2, "gives no more good replies")],
)
def test_only_a_program_that_lessens_the_habit_with_good_replies_has_an_effect(
    habit, accuracy, said
):
    plain, steered = Side(0.5, 1, 1, 0.4, 0.3), Side(habit, 1, 1, 0, accuracy)
    baking = Baking(20, 20, 80, plain, steered, steered, 1)
    assert baking.kept is None and said in baking.verdict


@pytest.mark.parametrize(
    "habits, divergences, sound, p, said",
    [
        ((0.5, 0, 0.05), (0.4, 0.1), 1, 0.001, "The adapter keeps 90% of the program's effect"),
        ((0.5, 0, 0.05), (0.4, 0.1), 1, 0.25, "could be chance (p = 0.25)"),
        ((0.5, 0, 0.4), (0.4, 0.1), 1, 0.01, "learnt little: it keeps 20%"),
        ((0.5, 0, 0.6), (0.4, 0.1), 1, 1, "learnt little: it keeps 0%"),
        ((0.5, 0, 0), (0.4, 0.1), 0.5, 0.001, "It does harm: 50% of its replies"),
        ((0.1, 0.1, 0), (0.4, 0.1), 1, 1, "The program itself does not lessen the habit"),
        ((None,) * 3, (0.4, 0.1), 1, None, "The adapter closes 75%"),
        ((None,) * 3, (0.4, 0.38), 1, None, "learnt little: it closes 5%"),
        ((None,) * 3, (0, 0.01), 1, None, "There was little to learn"),
    ],
)
def test_the_verdict_says_what_the_figures_show(habits, divergences, sound, p, said):
    plain, steered = Side(habits[0], 1, 1, divergences[0]), Side(habits[1], 1, 1, 0)
    baked = Side(habits[2], sound, 1, divergences[1])
    assert said in Baking(20, 20, 80, plain, steered, baked, p).verdict
