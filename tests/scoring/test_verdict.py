"""The verdict, `p` and the gain's interval are one test, so they agree."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import binomtest, multinomial

from boolang.scoring.comparison import Comparison
from boolang.scoring.statistics import paired_test
from boolang.scoring.verdict import against_plain


def tuning_of(pairs):
    sides = zip(["plain", "program"], zip(*pairs, strict=True), strict=True)
    outcomes = {name: {n: {"score": x} for n, x in enumerate(each)} for name, each in sides}
    comparison = Comparison(outcomes, {}, "accuracy")
    size, interval, p = comparison.gain("program")
    verdict = against_plain(comparison, "program")
    return SimpleNamespace(gain=size, gain_interval=interval, p=p, verdict=verdict)


def right_or_wrong(fixed, broken, same):
    return [(0, 1)] * fixed + [(1, 0)] * broken + [(1, 1)] * same


def check_agreement(tuning):
    low, high = tuning.gain_interval
    assert -1 <= low <= high <= 1
    assert low - 1e-9 <= tuning.gain <= high + 1e-9
    assert (tuning.p < 0.05) == (low > 0 or high < 0)
    opening = "The gain is real" if low > 0 else "It does harm" if high < 0 else "No real gain"
    assert tuning.verdict.startswith(opening)
    printed_p = float(re.search(r"p = (.*)\)", tuning.verdict)[1])
    assert (printed_p < 0.05) == (tuning.p < 0.05)


def test_eleven_fixed_and_three_broken_of_fifty():
    assert tuning_of(right_or_wrong(11, 3, 36)).verdict == (
        "No real gain is shown: +16.0 points (95% interval -0.4 to +31.9, p = 0.057) "
        "could be chance."
    )


@given(st.integers(0, 40), st.integers(0, 40), st.integers(0, 2000))
@example(0, 0, 1)
@example(6, 0, 0)
@example(0, 6, 0)
@example(700, 65, 2435)
def test_they_agree_for_any_counts(fixed, broken, same):
    tuning = tuning_of(right_or_wrong(fixed, broken, same) or [(0, 0)])
    check_agreement(tuning)
    exact = binomtest(fixed, fixed + broken).pvalue if fixed + broken else 1
    assert tuning.p == pytest.approx(exact, abs=0, rel=1e-6)


SCORES = st.integers(0, 100).map(lambda percent: percent / 100)


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=20), st.integers(1, 8))
@example([(0.1, 0.3), (0.0, 0.2)], 1)  # one size of gain, but for rounding
@example([(0.25, 0.75)], 6)
def test_they_agree_for_any_scores(pairs, copies):
    check_agreement(tuning_of(pairs * copies))


def test_the_interval_covers_every_true_gain_at_least_95_times_in_100():
    rows = 12
    counts = [(w, b, rows - w - b) for w in range(rows + 1) for b in range(rows + 1 - w)]
    tests = [paired_test([1] * w + [-1] * b + [0] * same) for w, b, same in counts]
    low, high = np.array([test.interval for test in tests]).T
    for wins, losses, same in np.random.default_rng(0).dirichlet([0.5] * 3, 300):
        covers = (low <= wins - losses) & (wins - losses <= high)
        assert multinomial.pmf(counts, rows, [wins, losses, same])[covers].sum() >= 0.95


def test_the_interval_is_that_of_its_definition_by_sampling():
    draw, size = np.random.default_rng(0).beta, 400_000
    low = np.quantile(draw(22, 29, size) * (2 * draw(18, 5, size) - 1), 0.025)
    high = np.quantile(draw(23, 28, size) * (2 * draw(19, 4, size) - 1), 0.975)
    found = paired_test([1] * 18 + [-1] * 4 + [0] * 28).interval
    assert found == pytest.approx((low, high), abs=2e-3)


def test_students_sleep_data():
    tenths = [each / 10 for each in (1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4)]
    test = paired_test(tenths)
    assert test.p == pytest.approx(0.002833, abs=1e-6)
    assert test.interval == pytest.approx((0.0700, 0.2460), abs=1e-4)
