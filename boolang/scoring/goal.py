"""What makes a free reply good, as flags or a program's `[tuned]` table give it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..bytecode.program import Program
from ..common.display import brief, excerpt, listed
from ..common.errors import BoolangError, OptionError, notes
from ..common.terms import Judge
from ..runs.candidate import Candidate
from ..runs.run import Run
from . import meaning
from .habits import Answering, Habits
from .scorer import Scorer
from .soundness import soundness
from .wanted import Wanted, wanted_labels
from .words import Words

_MOST_FITTED = 60  # replies: more would only keep the user waiting
_OTHER_MESSAGES = 40
_SHOWN = 2  # sentences of each kind


@dataclass
class Goal:
    words: Words = Words()
    habits: tuple[str, ...] = ()
    wanted: tuple[Judge, ...] = ()
    grader_name: str | None = None
    grader_url: str | None = None
    fitted: dict[str, meaning.Habit] = field(default_factory=dict)
    """The habits that have their thresholds."""

    @classmethod
    def of(
        cls,
        words: Words,
        habit: Any = (),
        want: Any = None,
        grader: str | None = None,
        grader_url: str | None = None,
    ) -> "Goal":
        """From a caller's arguments, each checked."""
        habits = [habit] if isinstance(habit, str) else habit or ()
        if not isinstance(habits, Sequence) or not all(_is_sentence(each) for each in habits):
            raise OptionError(
                f"a habit is a sentence that describes or shows it, not {brief(habit)}"
            )
        sentences = tuple(dict.fromkeys(" ".join(each.split()) for each in habits))
        return cls(words, sentences, wanted_labels(want), grader, grader_url)

    def __bool__(self) -> bool:
        return bool(self.words or self.habits or self.wanted)

    def after(self, program: Program) -> "Goal":
        """With what the program was tuned for."""
        tuned = program.header.tuned or {}
        habits, name = tuple(tuned.get("habits", ())), tuned.get("grader")
        fitted = {}
        if self.grader_name in (None, name):  # another grader has other scores
            thresholds = tuned.get("thresholds", ())
            details = tuned.get("fitted") or [{}] * len(thresholds)
            saved = zip(habits, thresholds, details, strict=False)
            fitted = {each[0]: meaning.Habit(*each) for each in saved}
        words = replace(
            self.words,
            phrases=_joined(tuned.get("avoid", ()), self.words.phrases),
            regexes=_joined(tuned.get("avoid-regex", ()), self.words.regexes),
            flags=() if tuned.get("avoid") else self.words.flags,
        )
        wanted = _joined(wanted_labels(tuned.get("want")), self.wanted)
        habits, name = _joined(habits, self.habits), self.grader_name or name
        if (self.grader_name or self.grader_url) and not habits:
            raise OptionError("a grader needs a habit to find", hint="describe it to --habit")
        return Goal(words, habits, wanted, name, self.grader_url, fitted)

    def new_to(self, program: Program) -> "Goal":
        """Without what the program was tuned for."""
        old = Goal().after(program)
        words = replace(
            self.words,
            phrases=tuple(each for each in self.words.phrases if each not in old.words.phrases),
            regexes=tuple(each for each in self.words.regexes if each not in old.words.regexes),
        )
        habits = tuple(each for each in self.habits if each not in old.habits)
        return Goal(words, habits, tuple(each for each in self.wanted if each not in old.wanted))

    def as_table(self) -> dict[str, Any]:
        """For `[tuned]`."""
        fitted = [self.fitted[habit] for habit in self.habits if habit in self.fitted]
        table = {
            "habits": list(self.habits),
            "grader": fitted and self.grader.name,
            "thresholds": not self.unfitted and [habit.threshold for habit in fitted],
            "fitted": any(habit.fitted for habit in fitted) and [each.fitted for each in fitted],
            "avoid": list(self.words.phrases),
            "avoid-regex": list(self.words.regexes),
            "want": [f"{judge.name}={judge.label}" for judge in self.wanted],
        }
        return {key: value for key, value in table.items() if value}

    @cached_property
    def grader(self) -> meaning.Grader:
        return meaning.load_grader(self.grader_name, self.grader_url)

    @property
    def measure(self) -> str:
        return "score" if self.wanted else "good"

    @property
    def qualities(self) -> str:
        return listed(judge.label.lower().replace("_", " ") for judge in self.wanted)

    def naming_judges(self, program: Program) -> Program:
        return Program(tuple((judge,) for judge in self.wanted), (), program.header)

    @property
    def unfitted(self) -> list[str]:
        return [habit for habit in self.habits if habit not in self.fitted]

    def fit(self, run: Run, plain: Candidate, rows: Sequence[int]) -> None:
        """Give each new habit its threshold, from the plain replies, and show what it flags."""
        failed = run.failures([plain], rows)
        usable = [row for row in rows if row not in failed][:_MOST_FITTED]
        texts = [run.replies(plain, row)[0].text for row in usable]
        for sentence in self.unfitted:
            self.fitted[sentence] = habit = self.grader.fit(sentence, texts)
            notes.info(_flagged_sentences(self.grader, habit, texts))

    def doubt(self) -> BoolangError | None:
        """Why the grader cannot be trusted with some habit."""
        for habit in self.fitted.values():
            if habit.doubt:
                return BoolangError(f"for the habit {excerpt(habit.sentence, 100)}, {habit.doubt}")
        return None

    def scorers(self, run: Run, plain: Candidate, rows: Sequence[int]) -> list[Scorer]:
        scorers: list[Scorer] = [soundness, *[self.words] * bool(self.words)]
        if self.habits:
            scorers.append(Habits(self.grader, [self.fitted[each] for each in self.habits]))
        naming = self.naming_judges(plain.program)
        scorers += [Wanted(judge, naming, run.worker) for judge in self.wanted]
        if self and plain.is_chat:
            scorers.append(Answering(_some_questions(run, plain, rows)))
        return scorers


def _is_sentence(text: object) -> bool:
    return isinstance(text, str) and bool(text.strip())


def _joined(*parts: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(each for part in parts for each in part))


def _some_questions(run: Run, plain: Candidate, rows: Sequence[int]) -> list[str]:
    """From all over the table, which may be sorted by topic."""
    questions = []
    for row in rows[:: max(1, len(rows) // _OTHER_MESSAGES)]:
        try:
            questions.append(plain.reader.read(run.rows[row]).question)
        except OptionError:
            continue
    return questions


def _flagged_sentences(grader: meaning.Grader, habit: meaning.Habit, texts: Sequence[str]) -> str:
    """So that the user can judge the grader before a search spends their time."""
    graded = grader.grade(habit, texts)
    pairs = zip(texts, graded, strict=True)
    scores = {text[each.start : each.end]: each.score for text, own in pairs for each in own}
    falling = sorted(scores, key=lambda sentence: -scores[sentence])
    flagged = [each for each in falling if scores[each] >= habit.threshold]
    kinds = {
        "flagged most surely": flagged[:_SHOWN],
        "flagged least surely": flagged[_SHOWN:][-_SHOWN:],
        "nearest that passed": falling[len(flagged) :][:_SHOWN],
    }
    count = sum(any(each.score >= habit.threshold for each in own) for own in graded)
    lines = [f"{count} of {len(texts)} plain replies have the habit {excerpt(habit.sentence, 100)}"]
    for kind, sentences in kinds.items():
        headings = [kind] + [""] * _SHOWN
        lines += [f"  {a:22}{excerpt(b, 110)}" for a, b in zip(headings, sentences, strict=False)]
    return "\n".join(lines)
