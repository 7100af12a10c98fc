"""Accuracy on the rows that a program is most sure of, if the rest go to a person."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from .scorer import Outcome
from .statistics import least_rate, mean_interval

_SHARES = (1, 0.9, 0.75, 0.5, 0.25)
_BINS = 5
_DIGITS = 4  # of a threshold: it is used as it is printed
# The chance that one threshold passes by luck. It is small because many are tried, and because new
# rows have luck of their own.
_RISK = 0.02


@dataclass(frozen=True)
class Coverage:
    """The held-out rows whose confidence is `threshold` or more: their share, and accuracy."""

    threshold: float
    kept: float
    accuracy: float | None
    interval: tuple[float, float] | None


class Confidences:
    def __init__(self, outcomes: Iterable[Outcome]) -> None:
        pairs = (
            (_rounded(o["confidence"] or 0), o["score"]) for o in outcomes if "confidence" in o
        )
        self._falling = sorted(pairs, reverse=True)

    def at(self, threshold: float) -> Coverage:
        kept = [score for confidence, score in self._falling if confidence >= threshold]
        if not kept:
            return Coverage(threshold, 0.0, None, None)
        share = len(kept) / len(self._falling)
        return Coverage(threshold, share, sum(kept) / len(kept), mean_interval(kept))

    def curve(self) -> list[Coverage]:
        rows = self._falling
        ends = (rows[math.ceil(share * len(rows)) - 1][0] for share in _SHARES if rows)
        return [self.at(threshold) for threshold in dict.fromkeys(ends)]

    def threshold_for(self, accuracy: float) -> float | None:
        """The lowest at which the rows that are kept show this accuracy, beyond luck."""
        totals = accumulate(score for _, score in self._falling)
        # Rows of one confidence are kept together, so the last of them counts.
        kept = {
            confidence: (total, count)
            for count, ((confidence, _), total) in enumerate(
                zip(self._falling, totals, strict=True), 1
            )
        }
        passing = (each for each in reversed(kept) if least_rate(*kept[each], _RISK) >= accuracy)
        return next(passing, None)


def calibration_error(outcomes: Iterable[Outcome]) -> float:
    """The mean gap between confidence and accuracy, in bins of equally many rows."""
    pairs = sorted(((o["confidence"], o["score"]) for o in outcomes), key=lambda pair: pair[0])
    gaps = [0.0] * _BINS
    for place, (confidence, score) in enumerate(pairs):
        gaps[place * _BINS // len(pairs)] += confidence - score
    return sum(map(abs, gaps)) / len(pairs)


def rows_to_show(accuracy: float) -> float:
    """The fewest rows, all answered rightly, that can show this accuracy."""
    return math.ceil(math.log(_RISK) / math.log(accuracy)) if accuracy < 1 else math.inf


def _rounded(confidence: float) -> float:
    return math.floor(confidence * 10**_DIGITS) / 10**_DIGITS
