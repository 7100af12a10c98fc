"""What a scorer is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..runs.inputs import Inputs
from ..runs.replies import Reply

Outcome = dict[str, Any]
"""A `score` from 0 to 1, and whatever else the scorer found. Scorers' scores are multiplied."""


class Case(NamedTuple):
    """A row, as a scorer sees it."""

    cells: Mapping[Any, Any]
    inputs: Inputs
    plain: Reply
    """The plain prompt's reply to it."""


class Scorer(Protocol):
    def __call__(self, cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]: ...
