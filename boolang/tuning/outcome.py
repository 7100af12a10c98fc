"""From rows' records to each contender's figures, and to a verdict on the chosen setting."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..batching.runner import Record
from ..bytecode.program import Program
from ..experiments.statistics import SIGNIFICANCE, PairedTest, mean_interval, paired_test
from .contenders import Contender
from .coverage import Confidences, Coverage
from .grid import Setting
from .metrics import folded
from .replies import Habit

_EXAMPLES = 3  # of the rows that were fixed, and of those that were broken


@dataclass(frozen=True)
class Rival:
    """Another way, on the held-out rows. `gain_interval` and `p` are the program's, against it."""

    name: str
    accuracy: float
    interval: tuple[float, float]
    gain_interval: tuple[float, float]
    p: float
    cost: float | None
    repetition: float | None
    length: float | None
    command: str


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
    cost: float | None = None
    """Nats a token under the plain prompt. None, like the next five, for a task with gold."""
    plain_cost: float | None = None
    repetition: float | None = field(default=None, repr=False)
    plain_repetition: float | None = field(default=None, repr=False)
    length: float | None = field(default=None, repr=False)
    plain_length: float | None = field(default=None, repr=False)
    rivals: list[Rival] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list, repr=False)
    """For scored answers: accuracy as fewer rows are kept."""
    target: Coverage | None = field(default=None, repr=False)
    """At the threshold that reached `target_accuracy` on the validation rows, if one did."""
    confusions: list[tuple[str, str, int]] = field(default_factory=list, repr=False)
    """For fixed labels: each gold and wrong answer, with its count, the commonest first."""
    program: Program | None = field(default=None, repr=False, compare=False)
    """The program with the chosen setting in its header."""

    @property
    def verdict(self) -> str:
        """A line on the plain prompt, and one on each rival."""
        gain = self.accuracy - self.plain_accuracy
        figures = _gain(gain, self.gain_interval, self.p)
        if self.p >= SIGNIFICANCE:
            line = f"No real gain is shown: {figures} could be chance."
        else:
            line = f"The gain is real: {figures}." if gain > 0 else f"It does harm: {figures}."
        if self.cost is not None and self.plain_cost is not None:
            line += f" It costs {self.cost - self.plain_cost:+.2f} nats a token."
        return "\n".join([line, *map(self._against, self.rivals)])

    def _against(self, rival: Rival) -> str:
        gain = self.accuracy - rival.accuracy
        figures = _gain(gain, rival.gain_interval, rival.p)
        if gain > 0 and rival.p < SIGNIFICANCE:
            return f"It beats {rival.name}: {figures}."
        if gain < 0 and rival.p < SIGNIFICANCE:
            line = f"But {rival.name} is better: the program has {figures}."
        elif gain > 0:
            line = f"But {rival.name} may be as good: {figures} could be chance."
        else:
            line = f"But {rival.name} is as good, at {rival.accuracy:.1%}"
            if rival.cost is not None and self.plain_cost is not None:
                line += f" and {rival.cost - self.plain_cost:+.2f} nats a token"
            line += "."
        if rival.name == "banned":
            line += " A ban wins on these words by construction, so read its replies."
        return f"{line} To use it:\n  {rival.command}"


def _gain(gain: float, interval: tuple[float, float], p: float) -> str:
    low, high = (100 * end for end in interval)
    # Rounding must not carry p up to the threshold.
    shown = f"{p:.2g}" if not 0.049 < p < SIGNIFICANCE else "0.049"
    return f"{100 * gain:+.1f} points (95% interval {low:+.1f} to {high:+.1f}, p = {shown})"


class Figures:
    """One contender's means over the rows that it ran."""

    def __init__(self) -> None:
        self.rows = 0
        self.faults: Counter[str] = Counter()
        self.confidences = Confidences()
        self._sums: dict[str, float] = defaultdict(float)

    def count(self, outcome: Record, plain: Record) -> None:
        self.rows += 1
        self._sums["score"] += outcome["score"]
        if "cost" in outcome:
            for name in "cost", "repetition", "length":
                self._sums[name] += outcome[name]
            self._sums["added"] += outcome["cost"] - plain["cost"]
            self.faults.update([outcome["fault"]] if outcome["fault"] else ())

    def _mean(self, name: str) -> float | None:
        return self._sums[name] / self.rows if name in self._sums else None

    @property
    def accuracy(self) -> float:
        return self._mean("score") or 0.0

    @property
    def added_cost(self) -> float:
        """Over the plain prompt's, on the same rows."""
        return self._mean("added") or 0.0

    @property
    def costs(self) -> dict[str, Any]:
        return {name: self._mean(name) for name in ("cost", "repetition", "length")}

    def rank(self, max_cost: float | None) -> tuple[float, ...]:
        """Higher is better. Rounding keeps the order of a sum from breaking a tie."""
        excess = 0 if max_cost is None else max(0, self.added_cost - max_cost)
        return -round(excess, 9), round(self.accuracy, 9), -round(self.added_cost, 9)


class Validation:
    """Each setting's figures on the validation rows."""

    def __init__(self, habit: Habit, keeps_confidences: bool = False) -> None:
        self._habit, self._keeps_confidences = habit, keeps_confidences
        self.plain = Figures()
        self.words: Counter[str] = Counter()
        """How the plain replies spell the habit."""
        self.openings: Counter[str] = Counter()
        """The first words of those that start with it."""
        self._tried: dict[str, tuple[Setting, Figures]] = {}

    def count(self, record: Record, settings: Sequence[Setting]) -> None:
        self.plain.count(record["plain"], record["plain"])
        if record["plain"].get("found"):
            reply = record["plain"]["answer"]
            self.words.update(
                {" ".join(each.lower().split()) for each in self._habit.found_in(reply)}
            )
            self.openings.update(self._habit.opening(reply))
        for setting, outcome in zip(settings, record["tried"], strict=True):
            entry = self._tried.setdefault(json.dumps(setting), (setting, Figures()))
            entry[1].count(outcome, record["plain"])
            if self._keeps_confidences:
                entry[1].confidences.count(outcome)

    def __getitem__(self, setting: Setting) -> Figures:
        return self._tried.get(json.dumps(setting), (setting, Figures()))[1]

    @property
    def tried(self) -> list[tuple[Setting, Figures]]:
        return list(self._tried.values())


class Comparison:
    """The held-out rows: of the plain prompt, the chosen setting, and then each rival."""

    def __init__(self, rivals: Sequence[Contender], labels: Sequence[str] = ()) -> None:
        self._rivals, self._labels = rivals, {folded(label): label.strip() for label in labels}
        self._confusions: Counter[tuple[str, str]] = Counter()
        self.figures = [Figures() for _ in range(2 + len(rivals))]
        self._scores = [array("d") for _ in self.figures]
        self._examples: dict[bool, list[Record]] = {True: [], False: []}
        self.plain_failures: list[Record] = []
        """A few rows where the plain prompt's answer is a poor one."""

    def count(self, record: Record) -> None:
        outcomes = [record["plain"], *record["tried"], *record.get("rivals", ())]
        for figures, scores, outcome in zip(self.figures, self._scores, outcomes, strict=True):
            figures.count(outcome, record["plain"])
            scores.append(outcome["score"])
        plain, chosen = outcomes[0]["score"], outcomes[1]["score"]
        self.figures[1].confidences.count(outcomes[1])
        if self._labels and not chosen:
            gold = record["gold"][0] if isinstance(record["gold"], list) else record["gold"]
            self._confusions[self._label(gold), self._label(outcomes[1]["answer"])] += 1
        if chosen != plain and len(kept := self._examples[chosen > plain]) < _EXAMPLES:
            kept.append(record)
        if plain < 0.5 and len(self.plain_failures) < _EXAMPLES:
            self.plain_failures.append(record)

    def _label(self, text: object) -> str:
        return self._labels.get(folded(str(text)), "(other)")

    def _gains(self, other: Sequence[float]) -> "array[float]":
        return array("d", (b - a for a, b in zip(other, self._scores[1], strict=True)))

    def _test(self, other: Sequence[float]) -> PairedTest:
        return paired_test(self._gains(other))

    def outcome(self, best: Setting, validation: Validation, program: Program) -> Tuning:
        plain, chosen, *others = self.figures
        gains, test = self._gains(self._scores[0]), self._test(self._scores[0])
        confusions = [(*pair, count) for pair, count in self._confusions.items()]
        rivals = []
        for rival, figures, scores in zip(self._rivals, others, self._scores[2:], strict=True):
            p, gain_interval = self._test(scores)
            measured = figures.accuracy, mean_interval(scores), gain_interval, p
            cost, repetition, length = figures.costs.values()
            rivals.append(Rival(rival.name, *measured, cost, repetition, length, rival.command))
        return Tuning(
            best=best,
            rows=plain.rows,
            accuracy=chosen.accuracy,
            plain_accuracy=plain.accuracy,
            p=test.p,
            interval=mean_interval(self._scores[1]),
            plain_interval=mean_interval(self._scores[0]),
            gain_interval=test.interval,
            fixed=sum(gain > 0 for gain in gains),
            broken=sum(gain < 0 for gain in gains),
            examples=self._examples[True] + self._examples[False],
            choosing_rows=validation.plain.rows,
            choosing_plain_accuracy=validation.plain.accuracy if validation.plain.rows else None,
            trials=[(setting, figures.accuracy) for setting, figures in validation.tried],
            **chosen.costs,
            **{f"plain_{name}": value for name, value in plain.costs.items()},
            rivals=rivals,
            coverage=chosen.confidences.curve(),
            confusions=sorted(confusions, key=lambda each: (-each[2], each)),
            program=program,
        )
