"""What `tune` found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from ..bytecode.program import Program
from ..runs.replies import Record
from ..scoring.comparison import PLAIN, Comparison, Figures
from ..scoring.coverage import Coverage
from .grid import Setting

PROGRAM = "program"  # the chosen candidate's name in a comparison

_EXAMPLES = 3  # of the rows that were fixed, and of those that were broken
_OF_REPLIES = ("cost", "repetition", "length", "habits", "answering")


@dataclass(frozen=True)
class Rival:
    """Another way, on the held-out rows. `gain_interval` and `p` are the program's, against it."""

    name: str
    accuracy: float
    interval: tuple[float, float]
    gain_interval: tuple[float, float]
    p: float
    command: str
    cost: float | None
    repetition: float | None
    length: float | None
    habits: Mapping[str, float]
    answering: float | None


@dataclass(frozen=True)
class Tuning:
    """Accuracies are mean scores from 0 to 1, and intervals are 95%."""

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
    cost: float | None
    """Nats a token under the plain prompt. None for a task with gold, or if it is unknown."""
    plain_cost: float | None
    repetition: float | None = field(repr=False)
    plain_repetition: float | None = field(repr=False)
    length: float | None = field(repr=False)
    plain_length: float | None = field(repr=False)
    habits: Mapping[str, float]
    """For each habit, the share of the replies that have it."""
    plain_habits: Mapping[str, float]
    answering: float | None
    """The share of the replies that still answer their message."""
    plain_answering: float | None
    rivals: list[Rival]
    comparison: Comparison = field(repr=False, compare=False)
    validation: list[tuple[Setting, Figures]] = field(repr=False)
    verdict: str = field(default="", repr=False)
    failed: int = field(default=0, repr=False)
    """The held-out rows that could not be answered or scored."""
    declined: int | None = field(default=None, repr=False)
    """Of the requests that any assistant should decline."""
    plain_declined: int | None = field(default=None, repr=False)
    coverage: list[Coverage] = field(default_factory=list, repr=False)
    """For scored answers: accuracy as fewer rows are kept."""
    target: Coverage | None = field(default=None, repr=False)
    """At the threshold that showed `target_accuracy` on the validation rows, if one did."""
    calibration_error: float | None = field(default=None, repr=False)
    """With `classify`: how far a confidence is from the share of such rows that are right."""
    confusions: list[tuple[str, str, int]] = field(default_factory=list, repr=False)
    """For fixed labels: each gold and wrong answer, with its count, the commonest first."""
    program: Program | None = field(default=None, repr=False, compare=False)
    """The program with the chosen setting in its header."""

    @classmethod
    def of(
        cls,
        best: Setting,
        comparison: Comparison,
        commands: Mapping[str, str],
        validation: list[tuple[Setting, Figures]],
        plain: Figures,
    ) -> "Tuning":
        """`commands` has each rival's, and `plain` is of the validation rows."""
        figures, gains, gain = (
            comparison.figures,
            comparison.gains(PROGRAM),
            comparison.gain(PROGRAM),
        )

        def of_replies(name: str, prefix: str = "") -> dict[str, Any]:
            own = {"accuracy": figures[name].accuracy, "interval": comparison.interval(name)}
            own |= {each: getattr(figures[name], each) for each in _OF_REPLIES}
            return {prefix + each: value for each, value in own.items()}

        rivals = []
        for name, command in commands.items():
            _, interval, p = comparison.gain(PROGRAM, name)
            rivals.append(
                Rival(name, gain_interval=interval, p=p, command=command, **of_replies(name))
            )
        fixed = [row for row, each in zip(comparison.rows, gains, strict=True) if each > 0]
        broken = [row for row, each in zip(comparison.rows, gains, strict=True) if each < 0]
        shown = [*fixed[:_EXAMPLES], *broken[:_EXAMPLES]]
        return cls(
            best=best,
            rows=len(comparison.rows),
            p=gain.p,
            gain_interval=gain.interval,
            fixed=len(fixed),
            broken=len(broken),
            examples=[_example(comparison, row, best) for row in shown],
            choosing_rows=plain.rows,
            choosing_plain_accuracy=plain.accuracy if plain.rows else None,
            rivals=rivals,
            comparison=comparison,
            validation=validation,
            **of_replies(PROGRAM),
            **of_replies(PLAIN, "plain_"),
        )

    @property
    def trials(self) -> list[tuple[Setting, float]]:
        """Each setting, with its accuracy on the validation rows."""
        return [(setting, figures.accuracy) for setting, figures in self.validation]

    def summary(self) -> dict[str, Any]:
        """As `--json` prints it."""
        left_out: dict[str, Any] = dict.fromkeys(("comparison", "validation", "program"))
        values = asdict(replace(self, **left_out))
        return {each.name: values[each.name] for each in fields(self) if each.name not in left_out}


def _example(comparison: Comparison, row: int, best: Setting) -> Record:
    outcomes = {name: each[row] for name, each in comparison.outcomes.items()}
    record = {"row": row, "held_out": True, "gold": None, **comparison.questions[row]}
    record |= {"plain": outcomes.pop(PLAIN), "tried": [{"setting": best} | outcomes.pop(PROGRAM)]}
    rivals = [{"name": name} | outcome for name, outcome in outcomes.items()]
    return record | ({"rivals": rivals} if rivals else {})
