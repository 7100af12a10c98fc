"""Candidates' scores on the same rows, and the paired tests between them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from ..common.display import excerpt, listed
from .evaluation import Outcomes
from .scorer import Outcome
from .statistics import SIGNIFICANCE, mean_interval, paired_test

PLAIN = "plain"


@dataclass(frozen=True)
class Figures:
    """One candidate's means over some rows. What no scorer measured is None."""

    rows: int = 0
    accuracy: float = 0.0
    cost: float | None = None
    """Nats a token under the plain prompt. It is unknown if that is so for any reply."""
    added_cost: float | None = None
    """Over the plain prompt's, on the same rows."""
    repetition: float | None = None
    length: float | None = None
    sound: float | None = None
    cut: float | None = None
    has_words: float | None = None
    answering: float | None = None
    habits: Mapping[str, float] = field(default_factory=dict)
    faults: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, outcomes: Outcomes, plain: Outcomes) -> "Figures":
        if not (rows := [row for row in outcomes if row in plain]):
            return cls()
        own = [outcomes[row] for row in rows]
        names = ("cost", "repetition", "length", "sound", "cut", "has_words", "answering")
        means: dict[str, Any] = {name: _mean(own, name) for name in names}
        costs = means["cost"], _mean([plain[row] for row in rows], "cost")
        habits = own[0].get("habits", ())
        return cls(
            len(rows),
            fmean(each["score"] for each in own),
            added_cost=None if costs[0] is None or costs[1] is None else costs[0] - costs[1],
            habits={name: fmean(each["habits"][name] for each in own) for name in habits},
            faults=Counter(each["fault"] for each in own if each.get("fault")),
            **means,
        )

    @property
    def habit_share(self) -> float:
        """The mean over the habits, of which the avoided words are one."""
        shares = [each for each in (self.has_words, *self.habits.values()) if each is not None]
        return fmean(shares or [0])

    def rank(self, max_cost: float | None) -> tuple[float, ...]:
        """Higher is better. Rounding keeps the order of a sum from breaking a tie.

        A habit counts twice. The check on answers fails some good replies, and on a few rows its
        luck would outweigh the habit.
        """
        added = self.added_cost or 0
        excess = 0 if max_cost is None else max(0, added - max_cost)
        return -round(excess, 9), round(self.accuracy - self.habit_share, 9), -round(added, 9)


def _mean(outcomes: Sequence[Outcome], name: str) -> float | None:
    values: list[Any] = [each.get(name) for each in outcomes]
    return None if None in values else fmean(values)


class Gain(NamedTuple):
    size: float
    interval: tuple[float, float]
    p: float

    @property
    def is_real(self) -> bool:
        return self.p < SIGNIFICANCE

    def __str__(self) -> str:
        low, high = (100 * end for end in self.interval)
        # Rounding must not carry p up to the threshold.
        p = f"{self.p:.2g}" if not 0.049 < self.p < SIGNIFICANCE else "0.049"
        return f"{100 * self.size:+.1f} points (95% interval {low:+.1f} to {high:+.1f}, p = {p})"


class Comparison:
    """On the rows that every candidate answered. One of them is called `plain`."""

    def __init__(
        self, outcomes: Mapping[str, Outcomes], questions: Mapping[int, Any], measure: str
    ) -> None:
        """`questions` has each row's `input`, and any `gold`. `measure` is the score's name."""
        self.rows = [row for row in outcomes[PLAIN] if all(row in o for o in outcomes.values())]
        self.outcomes = {name: {row: o[row] for row in self.rows} for name, o in outcomes.items()}
        self.questions, self.measure = questions, measure
        plain = self.outcomes[PLAIN]
        self.figures = {name: Figures.of(each, plain) for name, each in self.outcomes.items()}
        self.titles = {name: name for name in outcomes}
        self.notes: list[str] = []
        """What the table cannot say."""

    def scores(self, name: str, key: str = "score") -> list[float]:
        return [each[key] for each in self.outcomes[name].values()]

    def interval(self, name: str) -> tuple[float, float]:
        return mean_interval(self.scores(name))

    def gains(self, name: str, other: str = PLAIN, key: str = "score") -> list[float]:
        return [a - b for a, b in zip(self.scores(name, key), self.scores(other, key), strict=True)]

    def gain(self, name: str, other: str = PLAIN, key: str = "score") -> Gain:
        gains = self.gains(name, other, key)
        p, interval = paired_test(gains)
        return Gain(fmean(gains), interval, p)

    def question(self, row: int) -> str:
        given = self.questions[row]["input"]
        said = [each["content"] for each in given.get("messages", ()) if each["role"] == "user"]
        return said[-1] if said else ", ".join(v for v in given.values() if isinstance(v, str))

    def telling_rows(self, name: str, count: int = 3) -> list[int]:
        """The first where the plain prompt fails, and one that this candidate makes worse."""
        failing = [row for row in self.rows if self.outcomes[PLAIN][row]["score"] < 0.5]
        worse = [row for row, gain in zip(self.rows, self.gains(name), strict=True) if gain < 0]
        return list(dict.fromkeys([*failing[:count], *worse[:1]]))

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings and rows, for people."""
        columns = figure_columns(list(self.figures.values()))
        intervals = ["{:.1%} to {:.1%}".format(*self.interval(name)) for name in self.figures]
        accuracies = [f"{each.accuracy:.1%}" for each in self.figures.values()]
        columns = {
            "": list(self.titles.values()),
            self.measure: accuracies,
            "95% interval": intervals,
        } | columns
        return list(columns), list(map(list, zip(*columns.values(), strict=True)))

    def legend(self) -> list[str]:
        """What the table's columns mean."""
        plain = self.figures[PLAIN]
        lines = [
            f"{heading.capitalize()}, found by meaning: {excerpt(habit, 200)}"
            for habit, heading in _habit_headings(plain).items()
        ]
        if plain.answering is not None:
            lines.append("A good reply is free of the habit, sound, and still answers its message.")
        if plain.length is not None:
            lines.append(
                "Cost is nats a token under the plain prompt: lower reads more like the model."
            )
            if any(each.cost is None for each in self.figures.values()):
                lines.append(
                    "A cost is unknown where a reply has a token to which the plain prompt gives "
                    "no probability, as when a backend has only its top logits."
                )
        faults = [
            f"{name} has {listed(f'{n} {fault}' for fault, n in sorted(each.faults.items()))}"
            for name, each in self.figures.items()
            if each.faults
        ]
        if faults:
            lines.append(f"Unsound replies count as failures: {'; '.join(faults)}.")
        return [*lines, *self.notes]


def figure_columns(figures: Sequence[Figures], is_added: bool = False) -> dict[str, list[str]]:
    """The cells under each heading but the score's. With `is_added`, a cost is over plain's."""
    first = next((each for each in figures if each.rows), figures[0])

    def cells(values: Any, form: str) -> list[str]:
        return [cell(value, form) for value in values]

    columns = {
        heading: cells((each.habits.get(habit) for each in figures), ".0%")
        for habit, heading in _habit_headings(first).items()
    }
    for heading, name in ("has the words", "has_words"), ("answers", "answering"):
        if getattr(first, name) is not None:
            columns[heading] = cells((getattr(each, name) for each in figures), ".0%")
    if first.length is not None:
        costs = (each.added_cost if is_added else each.cost for each in figures)
        columns["cost"] = cells(costs, "+.2f" if is_added else ".2f")
        columns["repetition"] = cells((each.repetition for each in figures), ".0%")
        columns["tokens"] = cells((each.length for each in figures), ".0f")
    return columns


def cell(figure: float | None, form: str) -> str:
    return "unknown" if figure is None else format(figure, form)


def _habit_headings(figures: Figures) -> dict[str, str]:
    is_one = len(figures.habits) == 1
    return {habit: "habit" + f" {n}" * (not is_one) for n, habit in enumerate(figures.habits, 1)}
