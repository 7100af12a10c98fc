"""Intervals and tests. scipy is imported on first use, since that takes a second."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

SIGNIFICANCE = 0.05
_TAIL = SIGNIFICANCE / 2
_RATE_POINTS = 2000  # of a numerical integral; enough for a bound to a hundredth of a point


def wilson_interval(count: int, total: int) -> tuple[float, float]:
    """The 95% interval of a rate."""
    from scipy.stats import binomtest

    interval = binomtest(count, total).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def least_rate(count: float, total: int, risk: float) -> float:
    """Clopper and Pearson's lower bound on a rate."""
    from scipy.special import betaincinv

    return float(betaincinv(count, total - count + 1, risk)) if count else 0.0


def mean_interval(scores: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of a mean of scores from 0 to 1: Wilson's if each is one or the other."""
    from scipy.stats import t

    if set(scores) <= {0, 1}:
        return wilson_interval(round(sum(scores)), len(scores))
    if len(scores) < 2:
        return 0, 1
    margin = float(t.isf(_TAIL, len(scores) - 1)) * stdev(scores) / math.sqrt(len(scores))
    return max(0, fmean(scores) - margin), min(1, fmean(scores) + margin)


class PairedTest(NamedTuple):
    """A two-sided test and its inversion: `interval` leaves out 0 just when `p` < SIGNIFICANCE."""

    p: float
    interval: tuple[float, float]


def paired_test(differences: Sequence[float]) -> PairedTest:
    """Test the mean difference between pairs of scores from 0 to 1.

    The test is McNemar's exact one if all wins and losses are of one size, or else Student's.
    """
    from scipy.stats import ttest_1samp

    changes = [difference for difference in differences if difference]
    sizes = set(map(abs, changes)) or {1.0}
    if not math.isclose(min(sizes), max(sizes)):
        test = ttest_1samp(differences, 0)
        low, high = map(float, test.confidence_interval(1 - SIGNIFICANCE))
        return PairedTest(float(test.pvalue), (max(-1, low), min(1, high)))
    wins = sum(change > 0 for change in changes)
    losses = len(changes) - wins
    p_gain, low = _one_sided_mcnemar(wins, losses, len(differences))
    p_loss, high = _one_sided_mcnemar(losses, wins, len(differences))
    return PairedTest(min(1.0, 2 * p_gain, 2 * p_loss), (low * max(sizes), -high * max(sizes)))


def _one_sided_mcnemar(wins: int, losses: int, pairs: int) -> tuple[float, float]:
    """The exact p of a gain, and the lowest gain that the same test does not reject.

    The gain is `rate * (2 * share - 1)`, for the rate of pairs that differ and the share of those
    that are wins. The bound melds the exact bounds of the two (Fay and Lumbard, 2021).
    """
    import numpy as np
    from scipy.optimize import brentq
    from scipy.special import betainc, betaincinv

    changed, ties = wins + losses, pairs - wins - losses
    if not wins:
        return 1.0, -float(betaincinv(changed + 1, ties, 1 - _TAIL)) if ties else -1.0
    p = float(betainc(wins, losses + 1, 0.5))
    # A positive gain is least at a low rate, and a negative one at a high rate.
    quantiles = (np.arange(_RATE_POINTS) + 0.5) / _RATE_POINTS
    if p < _TAIL:
        rates = betaincinv(changed, ties + 1, quantiles)
    else:
        rates = betaincinv(changed + 1, ties, quantiles) if ties else np.ones(1)

    def excess(gain: float) -> float:
        shares = np.clip((1 + gain / rates) / 2, 0, 1)
        return betainc(wins, losses + 1, shares).mean() - _TAIL

    return p, brentq(excess, 0, 1 if p < _TAIL else -1)


def fisher_p(first: tuple[int, int], second: tuple[int, int]) -> float:
    """Fisher's exact test that the first (count, total) has the lower rate."""
    from scipy.stats import fisher_exact

    table = [[count, total - count] for count, total in (first, second)]
    return float(fisher_exact(table, "less").pvalue)


def barnard_p(first: tuple[int, int], second: tuple[int, int], alternative: str) -> float:
    """Barnard's exact test on two (count, total) pairs.

    `alternative` is "less", "greater" or "two-sided", said of the second rate against the first.
    """
    from scipy.stats import barnard_exact

    (a, a_total), (b, b_total) = first, second
    return float(barnard_exact([[b, a], [b_total - b, a_total - a]], alternative).pvalue)
