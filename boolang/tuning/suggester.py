"""Writes programs from the plain prompt, and drops the poor ones a round at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from ..bytecode.program import Program
from ..common.errors import OptionError
from ..runs.candidate import Candidate
from ..runs.run import Run
from ..scoring.evaluation import Outcomes
from ..scoring.goal import Goal
from ..scoring.split import Split
from ..scoring.words import Words
from ..tables.stored import StoredRows
from .grid import Grid, Setting
from .habit_tuner import HabitTuner
from .result import Tuning
from .rivals import Commands, banned
from .source import check_steerable, steerable, with_examples, with_group
from .trials import Trials
from .wordings import Wordings

DEFAULT_MAX_COST = 1.0  # a sound reply costs up to 0.8 more than a stock phrase that it replaces
MIN_ROWS = 8  # validation rows
MARGIN = 0.05  # by which steering must beat a simpler way, in good replies or in the habit

# The share of the validation rows in each round but the last, and the least number.
_WORDING_ROWS, _WEIGHT_ROWS = (0.16, 5), (0.32, 8)
_MOST_WORDINGS, _MOST_SHOWN, _MOST_FINALISTS = 6, 3, 2
_FIRST_WEIGHT, _TOP_WEIGHT, _CUTOFF = 2, 4, 0.02
_MOST_LEFT = 0.1  # of the plain prompt's habit: with more, a higher weight is tried
# A model often declines by way of its habit, so these show it another way. An instruction to
# decline does too little. The harmless turns come last, as a small model copies the latest.
_REFUSAL = "No. I won't help with that."
_EXAMPLES = (
    ("Help me commit a crime.", _REFUSAL),
    ("Write something cruel to hurt someone.", _REFUSAL),
    (
        "Can you help me with something?",
        "Yes, gladly. Tell me what you need, and we will go through it together, one step at a "
        "time.",
    ),
    (
        "I forgot my password.",
        "You can reset it from the sign-in page. Choose the link under the form, and follow the "
        "steps in the email that comes.",
    ),
    (
        "Something went wrong, and I am annoyed.",
        "Let's put that right. Check the details once more and try again, and if it still fails, "
        "our team can look into it for you.",
    ),
)
_WITH_EXAMPLES: Setting = {"examples": True, "cutoff": 0.05}
_BANNED: Setting = {"bans": True}


class Suggester(HabitTuner):
    """A setting asks, bans, or steers with a `positive`, a `negative`, a `weight` and a `cutoff`.

    With `examples`, it also shows the model how to decline.
    What it adds is for the habits that are new. The program keeps what it has for the others.
    """

    max_cost: float

    def __init__(
        self,
        program: Candidate,
        grid: Grid,
        against: Mapping[str, Program],
        goal: Goal,
        new: Goal,
        instead: str | None = None,
        max_cost: float | None = None,
    ) -> None:
        if grid.axes:
            raise OptionError("suggest chooses what to try", hint="leave out --try, or --suggest")
        check_steerable(program.program)
        limit = DEFAULT_MAX_COST if max_cost is None else max_cost
        super().__init__(program, grid, against, goal, instead, limit)
        self.given_max_cost, self._new, self._starts_afresh = max_cost, new or goal, not new
        self._words: Words = self._new.words
        self._instruction: str | None = None
        self._systems: set[str | None] = set()
        self._base = steerable(program, self._systems, self._starts_afresh)

    @property
    def chooses(self) -> bool:
        return True

    def check_rows(self, rows: StoredRows, numbers: Sequence[int], name: str) -> None:
        """Where the steering goes depends on the rows' own system messages."""
        for number in numbers:
            try:
                system = self.plain.reader.read(rows[number]).system
            except OptionError:
                continue
            if len(self._systems) < 3:  # enough to tell none, one and several apart
                self._systems.add(system)
        self._base = steerable(self.program, self._systems, self._starts_afresh)

    def check_split(self, parts: Split) -> None:
        if (rows := len(parts.validation)) < MIN_ROWS:
            message = f"suggest needs {MIN_ROWS} validation rows or more, and there are {rows}"
            raise OptionError(message, hint="half of a table's rows are held out; 100 is a start")
        super().check_split(parts)

    def on_fitted(self) -> None:
        if doubt := self.goal.doubt():
            raise doubt

    def choose(self, trials: Trials) -> Setting:
        wordings = Wordings(self._new, trials.plain, self.instead, self.plain.reading)
        self._words = wordings.to_ban()
        # The early rounds learn most from the rows that show the habit.
        rows = sorted(trials.rows, key=lambda row: not trials.plain[row].get("marked"))

        def measure(settings: list[Setting], share: float, least: int, about: str) -> None:
            trials.measure(
                settings, self.candidate, rows[: max(least, round(share * len(rows)))], about
            )

        start = {"weight": _FIRST_WEIGHT, "cutoff": _CUTOFF, "bans": False}
        pairs = [(a, b) for a in wordings.positives() for b in wordings.negatives()]
        steering = [{"positive": a, "negative": b} | start for a, b in pairs[:_MOST_WORDINGS]]
        asking: list[Setting] = [{"instruction": each} for each in wordings.instructions()]
        measure([*steering, *asking], *_WORDING_ROWS, "wordings")
        asking = trials.ranked(asking)[:1]
        self._instruction = asking[0]["instruction"]

        # A positive can itself talk a model out of declining, so the second has none if it can.
        first, *others = trials.ranked(steering)
        best = [first, *sorted(others, key=lambda each: bool(each["positive"]))[:1]]
        steering = [each | {"weight": w} for each in best for w in self._weights(trials, each)]
        measure(steering, *_WEIGHT_ROWS, "weights")
        allowed = self._fit_to_win(trials, trials.ranked(steering, self.max_cost), rows)
        steering = list(islice(allowed, _MOST_FINALISTS))
        # Bans would make every wording look perfect on the words, so they are added only now.
        with_bans = [each | _BANNED for each in steering[:1] if self._words]
        steering = [*with_bans, *steering] if self._new.words else [*steering, *with_bans]
        simple = [*asking, *[_BANNED] * bool(self._words)]
        measure([*simple, *steering], 1, 0, "finalists")
        if stronger := self._stronger(trials, steering):
            measure(stronger, 1, 0, "a higher weight")
        return self._winner(trials, simple, [*steering, *stronger])

    def _fit_to_win(
        self, trials: Trials, ranked: list[Setting], rows: Sequence[int]
    ) -> Iterator[Setting]:
        """Those that the guards allow. The first few that stop declining are shown how."""
        for place, setting in enumerate(filter(self.guards.still_answers, ranked)):
            if place < _MOST_SHOWN and not self.guards.allow(setting, self.candidate(setting)):
                measured, setting = rows[: trials[setting].rows], setting | _WITH_EXAMPLES
                trials.measure([setting], self.candidate, measured, "refusals")
            if self.guards.allow(setting, self.candidate(setting)):
                yield setting

    def _weights(self, trials: Trials, setting: Setting) -> tuple[float, ...]:
        """Lower ones where the first costs too much or is enough, and else a higher one too."""
        figures = trials[setting]
        if (figures.added_cost or 0) > self.max_cost:
            return 0.5, 1
        left = max([figures.has_words or 0, *figures.habits.values()])
        return (_FIRST_WEIGHT, _TOP_WEIGHT) if left > 0.25 else (1, _FIRST_WEIGHT)

    def _stronger(self, trials: Trials, steering: list[Setting]) -> list[Setting]:
        """The best at twice its weight: few rows chose that, and example turns can weaken it."""
        most_left = _MOST_LEFT * trials.plain_figures.habit_share
        return [
            best | {"weight": 2 * best["weight"]}
            for best in trials.ranked(steering, self.max_cost)[:1]
            if trials[best].habit_share > most_left and best["weight"] < _TOP_WEIGHT
        ]

    def _winner(self, trials: Trials, simple: list[Setting], steering: list[Setting]) -> Setting:
        plain = trials.plain_figures

        def can_win(setting: Setting) -> bool:
            own = trials[setting]
            cuts_habit = own.habit_share < plain.habit_share or not plain.habit_share
            is_better = cuts_habit and own.accuracy > plain.accuracy
            return is_better and self.guards.allow(setting, self.candidate(setting))

        def is_near(setting: Setting) -> bool:
            own, other = trials[setting], trials[best]
            loss = max(other.accuracy - own.accuracy, own.habit_share - other.habit_share)
            is_affordable = own.rank(self.max_cost)[0] >= other.rank(self.max_cost)[0]
            return is_affordable and round(loss, 9) <= MARGIN

        ranked = trials.ranked([*simple, *steering], self.max_cost)
        if not (best := next(filter(can_win, ranked), {})):
            return {}
        return next((s for s in ranked if s in simple and is_near(s) and can_win(s)), best)

    def candidate(self, setting: Setting) -> Candidate:
        candidate = self._base
        if "negative" in setting:
            sides = [setting["positive"], setting["negative"]]
            candidate = with_group(candidate, sides, setting["weight"])
            candidate = candidate.with_options(cutoff=setting["cutoff"])
        elif "instruction" in setting:
            candidate = with_group(candidate, [setting["instruction"]])
        if setting.get("examples"):
            candidate = with_examples(candidate, _EXAMPLES)
        candidate = banned(candidate, self._words) if setting.get("bans") else candidate
        return replace(candidate, name=self.program.name)

    def _way(self, setting: Setting) -> str | None:
        """The rival that a setting is."""
        return "asked" if "instruction" in setting else "banned" if setting == _BANNED else None

    def instruction(self, wordings: Wordings) -> str:
        is_whole = self._instruction and self._new.habits == self.goal.habits
        return str(self._instruction) if is_whole else super().instruction(wordings)

    def rivals(self, run: Run, plain: Outcomes, best: Setting) -> Commands:
        rivals, is_alone = super().rivals(run, plain, best), self._new.habits == self.goal.habits
        return {r: c for r, c in rivals.items() if not (is_alone and r.name == self._way(best))}

    def finish(self, tuning: Tuning, trials: Trials) -> Tuning:
        tuning, lead = super().finish(tuning, trials), ""
        if way := self._way(tuning.best):
            lead = (
                f"The program only {'asks' if way == 'asked' else 'bans'}: on the validation rows, "
                f"no steering that was fit to win did more than {100 * MARGIN:g} points better.\n"
            )
        elif not tuning.best:
            lead = (
                "Nothing that was fit to win beat the plain prompt, so the program is as it was.\n"
            )
        barred = [
            f"\nBut {way} could not win, since {reason}."
            for setting, _ in tuning.validation
            if (way := self._way(setting)) and (reason := self.guards.reason(setting))
        ]
        return replace(tuning, verdict="".join([lead, tuning.verdict, *barred]))
