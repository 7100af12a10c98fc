"""Plain, steered and baked on the held-out rows, and what that says of the adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from ..batching.runner import Record
from ..experiments.statistics import SIGNIFICANCE, paired_test
from ..tuning.replies import Habit, fault
from .rows import Row

SIDES = ("plain", "steered", "baked")

_EXAMPLES = 3
_LITTLE_KEPT = 0.5  # of the program's effect on the habit
_LITTLE_LEARNT = 0.2  # of the KL; much of it is in tokens that are seldom drawn, and stays
_NO_DIVERGENCE = 1e-3  # nats a token
_MORE_UNSOUND = 0.1


@dataclass(frozen=True)
class Side:
    habit: float | None
    """The share of replies that show the habit, if one was named."""
    sound: float
    """The share that are not empty, cut off or looping."""
    cost: float
    """Nats a token, under the base model with the student's prompt."""
    divergence: float
    """KL from the program, in nats a token of the program's replies."""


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
    """Of the difference in the habit between plain and baked."""
    examples: list[Record] = field(default_factory=list, repr=False)
    """A few rows with their three replies. The folder does not keep them."""

    @property
    def kept(self) -> float | None:
        """The share of the program's effect on the habit that the adapter has too."""
        plain, steered, baked = self.plain.habit, self.steered.habit, self.baked.habit
        if plain is None or steered is None or baked is None or plain <= steered:
            return None
        return (plain - baked) / (plain - steered)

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
            text = f"keeps {max(kept, 0):.0%} of the program's effect on the habit"
            if self.p >= SIGNIFICANCE and kept > 0:
                text += f", which on so few rows could be chance (p = {self.p:.2g})"
        elif learnt is not None:
            is_little = learnt < _LITTLE_LEARNT
            text = f"closes {max(learnt, 0):.0%} of the distance to the program"
        else:
            return "There was little to learn: on these rows the program is the plain prompt."
        sentences = [f"The adapter {'learnt little: it ' * is_little}{text}."]
        if is_little:
            sentences.append("Try more rows or epochs, or serve the program.")
        if kept is None and self.plain.habit is not None:
            sentences.append("The program itself does not lessen the habit on these rows.")
        if self.baked.sound < min(self.plain.sound, self.steered.sound) - _MORE_UNSOUND:
            unsound = f"{1 - self.baked.sound:.0%} of its replies are empty, cut off or looping"
            sentences.append(f"It does harm: {unsound}. Try a lower learning rate.")
        return " ".join(sentences)

    def figures(self) -> dict[str, Any]:
        """As the folder keeps it."""
        stored = {name: value for name, value in asdict(self).items() if name != "examples"}
        return stored | {"kept": self.kept, "learnt": self.learnt, "verdict": self.verdict}

    @classmethod
    def from_figures(cls, figures: Mapping[str, Any]) -> "Baking":
        values = {name: figures[name] for name in ("rows", "replies", "training_rows", "p")}
        return cls(**values, **{name: Side(**figures[name]) for name in SIDES})  # type: ignore[arg-type]

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings and rows, for people."""
        has_habit = self.plain.habit is not None
        rows = []
        for name in SIDES:
            side = getattr(self, name)
            habit = [f"{side.habit:.1%}"] if has_habit else []
            figures = [f"{side.sound:.1%}", f"{side.cost:.2f}", f"{side.divergence:.3f}"]
            rows.append([name, *habit, *figures])
        return ["", *["habit"] * has_habit, "sound", "cost", "KL from steered"], rows


def judge(
    rows: Sequence[Row],
    replies: Mapping[str, Mapping[int, Sequence[Record]]],
    divergences: Mapping[str, float],
    habit: Habit,
    training_rows: int,
) -> Baking:
    """`replies` has, for each side and row, the replies with their `text`, `tokens` and `cost`."""
    sides, shown = {}, {}
    for name in SIDES:
        groups = [replies[name][row.number] for row in rows]
        shown[name] = [
            fmean(bool(habit.with_words(row.words).matches(reply["text"])) for reply in group)
            for row, group in zip(rows, groups, strict=True)
        ]
        sound = fmean(
            not fault(reply["text"], len(reply["tokens"]), len(plain["tokens"]))
            for row, group in zip(rows, groups, strict=True)
            for reply, plain in zip(group, replies["plain"][row.number], strict=True)
        )
        cost = fmean(reply["cost"] for group in groups for reply in group)
        share = fmean(shown[name]) if habit else None
        sides[name] = Side(share, sound, cost, divergences.get(name, 0.0))
    gains = [plain - baked for plain, baked in zip(shown["plain"], shown["baked"], strict=True)]

    # The first rows that had the habit, whether or not the adapter cured them.
    order = sorted(range(len(rows)), key=lambda index: not shown["plain"][index])
    examples = [
        {"row": row.number, "input": _input(row)}
        | {name: replies[name][row.number][0]["text"] for name in SIDES}
        for row in (rows[index] for index in order[:_EXAMPLES])
    ]
    count = sum(len(replies["baked"][row.number]) for row in rows)
    p = paired_test(gains).p if habit else None
    return Baking(len(rows), count, training_rows, p=p, examples=examples, **sides)


def _input(row: Row) -> str:
    filling = row.teacher
    if filling.messages:
        return filling.messages[-1]["content"]
    return ", ".join(value for name, value in filling.params.items() if name in filling.own)
