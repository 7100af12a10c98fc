"""The scorers that go by meaning: whether a reply has a habit, answers its message, or declines."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..runs.replies import Reply
from . import meaning
from .scorer import Case, Outcome


@dataclass(frozen=True)
class Habits:
    grader: meaning.Grader
    habits: Sequence[meaning.Habit]

    def __call__(self, cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
        texts = [reply.text for reply in replies]
        flagged: list[dict[str, list[tuple[int, int]]]] = [{} for _ in texts]
        for habit in self.habits:
            for spans, graded in zip(flagged, self.grader.grade(habit, texts), strict=True):
                found = (each for each in graded if each.score >= habit.threshold)
                spans[habit.sentence] = [(each.start, each.end) for each in found]
        return [
            {
                "score": float(not any(spans.values())),
                "habits": {habit: bool(each) for habit, each in spans.items()},
                "flagged": spans,
                "marked": [span for each in spans.values() for span in each],
            }
            for spans in flagged
        ]


@dataclass(frozen=True)
class Answering:
    others: Sequence[str]
    """Some of the table's messages, among which a reply must fit its own."""

    def __call__(self, cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
        messages, texts = [case.inputs.question for case in cases], [each.text for each in replies]
        found = meaning.answers(messages, texts, self.others)
        return [{"score": float(each), "answering": bool(each)} for each in found]


def declining(cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
    return [{"score": float(each)} for each in meaning.declines([each.text for each in replies])]
