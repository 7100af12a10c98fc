"""Accuracy on the rows that a program is most sure of, if the rest go to a person."""

import math
from array import array
from dataclasses import dataclass
from itertools import accumulate

from ..batching.runner import Record
from ..experiments.statistics import mean_interval

_SHARES = (1, 0.9, 0.75, 0.5, 0.25)
_DIGITS = 4  # of a threshold: it is used as it is printed


@dataclass(frozen=True)
class Coverage:
    """The held-out rows whose confidence is `threshold` or more: their share, and accuracy."""

    threshold: float
    kept: float
    accuracy: float | None
    interval: tuple[float, float] | None


class Confidences:
    def __init__(self) -> None:
        self._confidences, self._scores = array("d"), array("d")

    def __len__(self) -> int:
        return len(self._scores)

    def count(self, outcome: Record) -> None:
        if "confidence" in outcome:
            self._confidences.append(_rounded(outcome["confidence"] or 0))
            self._scores.append(outcome["score"])

    def at(self, threshold: float) -> Coverage:
        pairs = zip(self._confidences, self._scores, strict=True)
        if not (kept := [score for confidence, score in pairs if confidence >= threshold]):
            return Coverage(threshold, 0.0, None, None)
        return Coverage(
            threshold, len(kept) / len(self), sum(kept) / len(kept), mean_interval(kept)
        )

    def curve(self) -> list[Coverage]:
        falling = sorted(self._confidences, reverse=True)
        ends = (falling[math.ceil(share * len(self)) - 1] for share in _SHARES if falling)
        return [self.at(threshold) for threshold in dict.fromkeys(ends)]

    def threshold_for(self, accuracy: float) -> float | None:
        """The lowest at which the rows that are kept reach this accuracy."""
        falling = sorted(zip(self._confidences, self._scores, strict=True), reverse=True)
        totals = accumulate(score for _, score in falling)
        # Rows of one confidence are kept together, so the last of them counts.
        means = {
            row[0]: total / n for n, (row, total) in enumerate(zip(falling, totals, strict=True), 1)
        }
        return min((each for each, mean in means.items() if mean >= accuracy - 1e-9), default=None)


def _rounded(confidence: float) -> float:
    return math.floor(confidence * 10**_DIGITS) / 10**_DIGITS
