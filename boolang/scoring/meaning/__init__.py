"""What replies mean: their habits, and whether they answer or decline. Texts in, scores out."""

from .grader import DEFAULT_GRADER, Graded, Grader, Habit, load_grader
from .grouping import Group, groups
from .refusals import REQUESTS_TO_DECLINE, declines
from .relevance import answers
from .splitting import sentences

__all__ = [
    "DEFAULT_GRADER",
    "REQUESTS_TO_DECLINE",
    "Graded",
    "Grader",
    "Group",
    "Habit",
    "answers",
    "declines",
    "groups",
    "load_grader",
    "sentences",
]
