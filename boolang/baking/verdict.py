"""Plain, steered and baked on the held-out rows, and what that says of the adapter."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from ..runs.replies import Record
from ..scoring.comparison import Comparison, cell
from ..scoring.statistics import SIGNIFICANCE

SIDES = ("plain", "steered", "baked")

_OPTIONAL = ("measured_on", "elsewhere")  # a folder of version 1 has neither
_EXAMPLES = 3
_LITTLE_KEPT = 0.5  # of the program's effect on the habit
_MUCH_LEFT = 0.5  # of the plain replies' habit
_LITTLE_LEARNT = 0.2  # of the KL; much of it is in tokens that are seldom drawn, and stays
_NO_DIVERGENCE = 1e-3  # nats a token
_MORE_UNSOUND = 0.1


@dataclass(frozen=True)
class Side:
    habit: float | None
    """The share of replies that show the habit, if one was named."""
    sound: float
    """The share that are not empty, cut off or looping."""
    cost: float | None
    """Nats a token, under the base model with the student's prompt."""
    divergence: float
    """KL from the program, in nats a token of the program's replies."""
    accuracy: float | None = None
    """As `tune` scores: the share that are free of the habit, sound, and answer their message."""
    answering: float | None = None

    @property
    def good(self) -> float | None:
        """A folder of version 1 has only the share with the habit."""
        return 1 - self.habit if self.accuracy is None and self.habit is not None else self.accuracy


@dataclass(frozen=True)
class Baking:
    """What `bake` measured on the held-out rows."""

    rows: int
    replies: int
    training_rows: int
    plain: Side
    steered: Side
    baked: Side
    p: float | None
    """Of the difference in accuracy between plain and baked."""
    measured_on: str | None = None
    """The file that wrote the baked replies."""
    elsewhere: float | None = None
    """Its KL from the base model on messages unlike the table's, in nats a token."""
    examples: list[Record] = field(default_factory=list, repr=False)
    """A few rows with their three replies. The folder does not keep them."""
    comparison: Comparison | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(
        cls, comparison: Comparison, divergences: Mapping[str, float], samples: int, trained: int
    ) -> "Baking":
        sides, plain = {}, comparison.figures["plain"]
        has_habit = plain.has_words is not None or bool(plain.habits)
        has_goal = has_habit or comparison.measure == "score"
        for name in SIDES:
            figures, outcomes = comparison.figures[name], comparison.outcomes[name].values()
            shown = (max(o.get("has_words", 0), *o.get("habits", {}).values(), 0) for o in outcomes)
            sides[name] = Side(
                fmean(shown) if has_habit else None,
                figures.sound or 0.0,
                figures.cost,
                divergences.get(name, 0.0),
                figures.accuracy if has_goal else None,
                figures.answering,
            )
        # The first rows that had the habit, whether or not the adapter cured them.
        shown_rows = dict.fromkeys([*comparison.telling_rows("baked"), *comparison.rows])
        examples = [
            {"row": row, "input": comparison.question(row)}
            | {name: comparison.outcomes[name][row]["answer"] for name in SIDES}
            for row in list(shown_rows)[:_EXAMPLES]
        ]
        rows, p = len(comparison.rows), comparison.gain("baked").p if has_goal else None
        more: dict[str, Any] = {"p": p, "examples": examples, "comparison": comparison, **sides}
        return cls(rows, rows * samples, trained, **more)

    @property
    def kept(self) -> float | None:
        """The share of the program's effect on the habit that the adapter has too."""
        plain, steered, baked = self.plain.good, self.steered.good, self.baked.good
        if plain is None or steered is None or baked is None:
            return None
        habits = self.plain.habit, self.steered.habit
        if steered <= plain or (habits[0] is not None and (habits[1] or 0) >= habits[0]):
            return None
        return (baked - plain) / (steered - plain)

    @property
    def learnt(self) -> float | None:
        """The share of the plain model's KL from the program that is gone."""
        before = self.plain.divergence
        return 1 - self.baked.divergence / before if before >= _NO_DIVERGENCE else None

    @property
    def verdict(self) -> str:
        kept, learnt = self.kept, self.learnt
        if kept is not None and self.p is not None:
            is_little = kept < _LITTLE_KEPT
            text = f"keeps {max(kept, 0):.0%} of the program's effect"
            if self.plain.habit is not None:
                text += " on the habit" if self.plain.accuracy is None else " on good replies"
            if self.p >= SIGNIFICANCE and kept > 0:
                text += f", which on so few rows could be chance (p = {self.p:.2g})"
        elif learnt is not None:
            is_little = learnt < _LITTLE_LEARNT
            text = f"closes {max(learnt, 0):.0%} of the distance to the program"
        else:
            return "There was little to learn: on these rows the program is the plain prompt."
        sentences = [f"The adapter {'learnt little: it ' * is_little}{text}."]
        before, left = self.plain.habit or 0, self.steered.habit or 0
        if kept is not None and self.plain.accuracy is not None and left >= _MUCH_LEFT * before > 0:
            sentences.append(f"The program itself leaves the habit in {left:.0%}: tune it further.")
        elif is_little:
            sentences.append("Try more rows or epochs, or serve the program.")
        if self.plain.habit == 0 and self.plain.accuracy is not None:
            sentences.append(
                "No plain reply to these rows has the habit, so they cannot show it go."
            )
        elif kept is None and self.plain.habit is not None:
            is_less = (self.steered.habit or 0) < self.plain.habit
            fault = "gives no more good replies" if is_less else "does not lessen the habit"
            sentences.append(f"The program itself {fault} on these rows.")
        if self.baked.sound < min(self.plain.sound, self.steered.sound) - _MORE_UNSOUND:
            unsound = f"{1 - self.baked.sound:.0%} of its replies are empty, cut off or looping"
            sentences.append(f"It does harm: {unsound}. Try a lower learning rate.")
        plain, steered, baked = (getattr(self, name).answering for name in SIDES)
        if baked is not None and baked < min(plain, steered) - _MORE_UNSOUND:
            astray = f"{1 - baked:.0%} of its replies do not answer their message"
            sentences.append(f"It does harm: {astray}. Try more rows.")
        return " ".join(sentences)

    @property
    def damage(self) -> str | None:
        if self.elsewhere is None:
            return None
        figure = f"{self.elsewhere:.3f} nats a token"
        return f"On messages unlike the table's, its KL from the base model is {figure}."

    def figures(self) -> dict[str, Any]:
        """As the folder keeps it."""
        stored = {name: getattr(self, name) for name in ("rows", "replies", "training_rows", "p")}
        for name in SIDES:
            side = asdict(getattr(self, name)).items()
            stored[name] = {key: v for key, v in side if v is not None or key in ("habit", "cost")}
        stored |= {name: value for name in _OPTIONAL if (value := getattr(self, name)) is not None}
        return stored | {"kept": self.kept, "learnt": self.learnt, "verdict": self.verdict}

    @classmethod
    def from_figures(cls, figures: Mapping[str, Any]) -> "Baking":
        values = {name: figures[name] for name in ("rows", "replies", "training_rows", "p")}
        values |= {name: figures.get(name) for name in _OPTIONAL}
        values |= {name: Side(**figures[name]) for name in SIDES}
        return cls(**values)

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings and rows, for people."""
        columns = {
            "good": ("accuracy", ".1%"),
            "habit": ("habit", ".1%"),
            "answers": ("answering", ".1%"),
            "sound": ("sound", ".1%"),
            "cost": ("cost", ".2f"),
            "KL from steered": ("divergence", ".3f"),
        }
        columns = {k: v for k, v in columns.items() if getattr(self.plain, v[0]) is not None}
        rows = [
            [
                name,
                *(cell(getattr(getattr(self, name), key), form) for key, form in columns.values()),
            ]
            for name in SIDES
        ]
        return ["", *columns], rows
