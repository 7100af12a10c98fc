"""Which sequences the padded path has a cache for: those of live rows, and some kept for later.

A recurrent state cannot be rewound, so a state serves only sequences that extend its own.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor

from ..base import Row
from . import caches
from .runner import Frame

_MOST_SAVED = 32  # two for each variant of a large program's conversation
_SAVED_PREFIXES = 3  # of one sequence; a long prompt that is read in chunks would leave many
_serials = count()


@dataclass(eq=False)
class Batch:
    """A cache of some rows, padded on the left to one width. It never changes."""

    cache: Any
    size: int
    width: int
    encoded: tuple[Tensor, ...] = ()  # an encoder's states and mask, by rows
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False)
class State:
    frame: Frame
    batch: Batch
    place: int

    @property
    def length(self) -> int:
        return len(self.frame.tokens)


def gathered(states: Sequence[State]) -> Batch:
    """A batch of these states, whose cache a pass may change. Several batches must be plain."""
    parts = []
    for batch, members in groupby(states, lambda state: state.batch):
        places = [state.place for state in members]
        is_whole = places == list(range(batch.size))
        parts.append(caches.selected(batch.cache, None if is_whole else places))
    width = max(state.length for state in states)
    cache = parts[0] if len(parts) == 1 and width == batch.width else caches.joined(parts, width)
    encoded = batch.encoded if is_whole else tuple(x[torch.tensor(places)] for x in batch.encoded)
    return Batch(cache, len(states), width, encoded)


class States:
    def __init__(self, token_bytes: int, row_bytes: int, token_limit: float) -> None:
        self._token_bytes, self._row_bytes = token_bytes, row_bytes
        self._token_limit = token_limit
        self.byte_limit = math.inf
        self.held: dict[Row, State] = {}
        self._saved: dict[State, None] = {}  # the least lately used first

    @property
    def saved(self) -> Iterable[State]:
        return self._saved

    def longest_prefix(self, frame: Frame, limit: int) -> State | None:
        """The longest state of at most `limit` tokens that the frame starts with."""
        states = (*self._saved, *self.held.values())
        fitting = (s for s in states if s.length <= limit and frame.starts_with(s.frame))
        return max(fitting, key=lambda state: state.length, default=None)

    def touch(self, state: State) -> None:
        if state in self._saved:
            self._saved[state] = self._saved.pop(state)

    def save(self, state: State) -> None:
        prefixes = [other for other in self._saved if state.frame.starts_with(other.frame)]
        prefixes.sort(key=lambda other: -other.length)
        for rank, other in enumerate(prefixes):
            if other.length == state.length or rank >= _SAVED_PREFIXES:
                del self._saved[other]
        self._saved[state] = None

    def tidy(self) -> None:
        """Drop the saved states that are past a limit, and free the rows that nothing needs."""
        tokens = 0
        for rows, state in enumerate(reversed(list(self._saved)), 1):
            tokens += state.length
            size = tokens * self._token_bytes + rows * self._row_bytes
            if rows > _MOST_SAVED or tokens > self._token_limit or size > self.byte_limit:
                del self._saved[state]

        needed: dict[Batch, list[State]] = defaultdict(list)
        for state in dict.fromkeys((*self._saved, *self.held.values())):
            needed[state.batch].append(state)
        for batch, states in needed.items():
            if 2 * len(states) <= batch.size:
                smaller = gathered(states)
                for place, state in enumerate(states):
                    state.batch, state.place = smaller, place
