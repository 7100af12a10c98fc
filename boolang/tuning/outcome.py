"""From rows' records to a choice of setting, and to a verdict on it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..batching.runner import Record
from ..experiments.statistics import SIGNIFICANCE, mean_interval, paired_test
from .grid import Setting

_EXAMPLES = 3  # of the rows that were fixed, and of those that were broken


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Accuracies are mean scores from 0 to 1, and intervals are 95%."""

    best: Setting
    rows: int
    """The number of held-out rows. The figures that follow are theirs."""
    accuracy: float
    plain_accuracy: float
    p: float
    interval: tuple[float, float]
    plain_interval: tuple[float, float]
    gain_interval: tuple[float, float]
    fixed: int
    broken: int
    examples: list[Record] = field(repr=False)
    """The records of a few rows that were fixed, and of a few that were broken."""
    choosing_rows: int = field(repr=False)
    choosing_plain_accuracy: float | None = field(repr=False)
    trials: list[tuple[Setting, float]] = field(repr=False)
    """Each setting, with its accuracy on the validation rows."""

    @property
    def verdict(self) -> str:
        gain = 100 * (self.accuracy - self.plain_accuracy)
        low, high = (100 * end for end in self.gain_interval)
        # Rounding must not carry p up to the threshold.
        p = f"{self.p:.2g}" if not 0.049 < self.p < SIGNIFICANCE else "0.049"
        figures = f"{gain:+.1f} points (95% interval {low:+.1f} to {high:+.1f}, p = {p})"
        if self.p >= SIGNIFICANCE:
            return f"No real gain is shown: {figures} could be chance."
        return f"The gain is real: {figures}." if gain > 0 else f"It does harm: {figures}."


class Choice:
    """Each setting's total score on the validation rows."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self._settings = settings
        self._totals = [0.0] * (len(settings) + 1)
        self.rows = 0

    def count(self, record: Record) -> None:
        self.rows += 1
        for index, outcome in enumerate([record["plain"], *record["tried"]]):
            self._totals[index] += outcome["score"]

    @property
    def plain_accuracy(self) -> float | None:
        return self._totals[0] / self.rows if self.rows else None

    @property
    def trials(self) -> list[tuple[Setting, float]]:
        pairs = zip(self._settings, self._totals[1:], strict=True)
        return [(setting, total / self.rows) for setting, total in pairs] if self.rows else []

    @property
    def best(self) -> Setting:
        """The first of equals. Rounding keeps the order of a sum from breaking a tie."""
        totals = [round(total, 6) for total in self._totals[1:]]
        return self._settings[totals.index(max(totals))]


class Comparison:
    """The scores of the held-out rows: of the plain prompt, and of the chosen setting."""

    def __init__(self) -> None:
        self._plain, self._chosen = array("d"), array("d")
        self._examples: dict[bool, list[Record]] = {True: [], False: []}

    @property
    def rows(self) -> int:
        return len(self._plain)

    def count(self, record: Record) -> None:
        plain, chosen = record["plain"]["score"], record["tried"][0]["score"]
        self._plain.append(plain)
        self._chosen.append(chosen)
        if chosen != plain and len(kept := self._examples[chosen > plain]) < _EXAMPLES:
            kept.append(record)

    def outcome(self, choice: Choice) -> Tuning:
        gains = array("d", (b - a for a, b in zip(self._plain, self._chosen, strict=True)))
        test = paired_test(gains)
        return Tuning(
            best=choice.best,
            rows=self.rows,
            accuracy=sum(self._chosen) / self.rows,
            plain_accuracy=sum(self._plain) / self.rows,
            p=test.p,
            interval=mean_interval(self._chosen),
            plain_interval=mean_interval(self._plain),
            gain_interval=test.interval,
            fixed=sum(gain > 0 for gain in gains),
            broken=sum(gain < 0 for gain in gains),
            examples=self._examples[True] + self._examples[False],
            choosing_rows=choice.rows,
            choosing_plain_accuracy=choice.plain_accuracy,
            trials=choice.trials,
        )
