"""Which of a llama.cpp context's sequences holds which tokens, and what a step must feed it.

llama.cpp shares a cached token by tagging it with several sequence ids. So, unlike our trie, this
deals in whole sequences and never sees a cache slot. No tensors here: only ints.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol

import numpy as np

from ..base import Row

Tokens = tuple[int, ...]
Tails = dict[Tokens, list[Row]]  # the tokens left to feed after one place, and whose they are

# The next turn may spell this prompt's end differently, as when a template drops <think>.
_CHECKPOINT_MARGIN = 16
_SHORTEST_CHECKPOINT = 64  # a shorter prefix costs less than the pass that keeps it


class Memory(Protocol):
    sequences: int
    """How many sequence ids there are."""

    def can_resume(self, sequence: int, length: int) -> bool:
        """Whether decoding can go on from this point, short of the sequence's end."""

    def copy(self, source: int, target: int, length: int) -> None: ...

    def cut(self, sequence: int, length: int) -> None: ...


class Place(NamedTuple):
    """The first `length` tokens of a sequence."""

    sequence: int
    length: int


_START = Place(-1, 0)


class Feed(NamedTuple):
    """Consecutive tokens to compute, for all of these sequences at once."""

    tokens: Tokens
    position: int
    sequences: list[int]
    readers: dict[int, list[Row]]  # by a token's index here, the rows that want its logits
    forks: int  # how many times its sequences part from others before it, in this step


class SequenceTable:
    def __init__(self, memory: Memory, idle_limit: int, is_recurrent: bool) -> None:
        """`idle_limit` bounds the summed lengths of the sequences that no row holds."""
        self._memory, self._idle_limit, self._is_recurrent = memory, idle_limit, is_recurrent
        self.places: dict[Row, Place] = {}
        self._checkpoints: dict[Row, Row] = {}  # a start of the row's prompt, held beside it
        self._lengths: dict[int, int] = {}  # the sequences in use, the least recently used first
        self._tokens = np.empty((0, 0), dtype=np.int32)  # [sequence, position], valid to its length

    def plan(self, counts: Mapping[Row, int]) -> list[Feed]:
        """Fork and cut sequences for the rows. The caller must compute the feeds, in order.

        Each row wants the logits of its last `count` tokens. These rows and those that sit the
        step out must not outnumber the sequence ids.
        """
        branches: dict[Place, Tails] = defaultdict(lambda: defaultdict(list))
        spare = self._memory.sequences - len(self.places.keys() | counts.keys())
        for row, count in counts.items():
            start = self._resume(row, count)
            branches[start][_tokens_from(row, start.length)].append(row)
            if spare and (checkpoint := self._checkpoint(row, start)):
                branches[start][_tokens_from(checkpoint, start.length)].append(checkpoint)
                spare -= 1
        for row in counts:
            self.places.pop(row, None)
        owners = {start: self._owners(tails) for start, tails in branches.items()}
        needed = {start: len(set(owner.values())) for start, owner in owners.items()}

        feeds: list[Feed] = []
        for start, sequences in self._fork(needed).items():
            tails = branches[start]
            sequence_of = {tail: sequences[index] for tail, index in owners[start].items()}
            for tail in sorted(tails):  # so a sequence is written last with its longest tail
                self._write(sequence_of[tail], start.length, tail)
                place = Place(sequence_of[tail], start.length + len(tail))
                self.places.update(dict.fromkeys(tails[tail], place))
            feeds += _feeds(tails, sequence_of, start.length, counts)
        self._evict()  # only now, so that new rows can claim what finished ones just released
        return feeds

    def release(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.places.pop(row, None)
            self.places.pop(self._checkpoints.pop(row, row), None)

    def _checkpoint(self, row: Row, start: Place) -> Row | None:
        """A recurrent state cannot go back, so one is kept from just before a prompt's end."""
        length = len(row.prompt) - _CHECKPOINT_MARGIN
        is_new = self._is_recurrent and row not in self.places
        if not is_new or length < max(start.length, _SHORTEST_CHECKPOINT):
            return None
        return self._checkpoints.setdefault(row, Row(row.prompt[:length], []))

    def _resume(self, row: Row, count: int) -> Place:
        """The longest start of the row that is cached. Its last `count` tokens are left to feed."""
        length = len(row.prompt) + len(row.output) - count
        place = self.places.get(row)
        if place and place.length <= length and self._is_usable(place):
            return place
        return self.longest_start(row.tokens[:length])

    def longest_start(self, tokens: Sequence[int]) -> Place:
        """As much of these tokens as decoding can go on from."""
        if not self._lengths:
            return _START
        sequences, width = list(self._lengths), min(len(tokens), self._tokens.shape[1])
        matches = np.zeros((len(sequences), width + 1), dtype=bool)
        matches[:, :width] = self._tokens[sequences, :width] == tokens[:width]
        shared = np.minimum(matches.argmin(1), list(self._lengths.values()))
        places = map(Place, sequences, shared.tolist())
        best_first = sorted(places, key=lambda place: -place.length)
        return next((p for p in best_first if p.length and self._is_usable(p)), _START)

    def _is_usable(self, place: Place) -> bool:
        return self._is_end(place) or self._memory.can_resume(*place)

    def _is_end(self, place: Place) -> bool:
        return self._lengths.get(place.sequence) == place.length

    def _owners(self, tails: Tails) -> dict[Tokens, int]:
        """Number the sequences that the tails need. One that begins another rides in that one's."""
        ordered = sorted(tails, reverse=True)
        owners = {ordered[0]: 0}
        for longer, tail in pairwise(ordered):
            # A recurrent state cannot go back, so a prompt keeps its own for its output to follow.
            stays = self._is_recurrent and not tails[tail][0].output
            owners[tail] = owners[longer] + (stays or longer[: len(tail)] != tail)
        return owners

    def _fork(self, counts: dict[Place, int]) -> dict[Place, list[int]]:
        """For each place, that many sequences which end there."""
        held = {place.sequence for place in self.places.values()}
        sources = {start.sequence for start in counts}
        empty = [i for i in range(self._memory.sequences) if i not in self._lengths]
        spare = empty + [i for i in self._lengths if i not in held and i not in sources]
        # A source is carried on from its end, but cut short only if the spare ids are too few.
        reusable = [start for start in counts if start != _START and start.sequence not in held]
        reused = {start.sequence: start for start in reusable if self._is_end(start)}
        for start in reusable:
            if sum(counts.values()) > len(spare) + len(reused):
                reused.setdefault(start.sequence, start)

        targets = iter(spare)
        forks: dict[Place, list[int]] = {}
        for start, count in counts.items():
            own = [start.sequence] if reused.get(start.sequence) == start else []
            copies = [next(targets) for _ in range(count - len(own))]
            for target in copies:
                self._copy(start, target)
            forks[start] = own + copies
        for start in reused.values():
            if not self._is_end(start):
                self._memory.cut(*start)
        return forks

    def _copy(self, start: Place, target: int) -> None:
        self._memory.cut(target, 0)
        if start.length:
            self._memory.copy(start.sequence, target, start.length)
            self._write(target, 0, self._tokens[start.sequence, : start.length])

    def _write(self, sequence: int, position: int, tokens: Tokens | np.ndarray) -> None:
        end = position + len(tokens)
        height, width = self._tokens.shape
        if sequence >= height or end > width:
            growth = ((0, self._memory.sequences - height), (0, end if end > width else 0))
            self._tokens = np.pad(self._tokens, growth)
        self._tokens[sequence, position:end] = tokens
        self._lengths.pop(sequence, None)
        self._lengths[sequence] = end

    def _evict(self) -> None:
        held = {place.sequence for place in self.places.values()}
        room = self._idle_limit
        for sequence in [i for i in reversed(self._lengths) if i not in held]:
            if self._lengths[sequence] <= room:
                room -= self._lengths[sequence]
            else:
                del self._lengths[sequence]
                self._memory.cut(sequence, 0)


def _tokens_from(row: Row, position: int) -> Tokens:
    return (*row.prompt[position:], *row.output[max(0, position - len(row.prompt)) :])


def _feeds(
    tails: Tails, sequence_of: dict[Tokens, int], position: int, counts: Mapping[Row, int]
) -> Iterator[Feed]:
    """The trie of the tails, each node after its ancestors."""
    stack: list[tuple[list[Tokens], int, list[int], int]] = [(sorted(tails), 0, [], -1)]
    while stack:
        group, start, parent_sequences, forks = stack.pop()
        first = group[0]
        end = start + len(os.path.commonprefix([first[start:], group[-1][start:]]))
        sequences = sorted({sequence_of[tail] for tail in group})
        if end > start:
            forks += sequences != parent_sequences
            readers = defaultdict(list)
            for tail in group:
                for row in tails[tail]:
                    for index in range(max(start, len(tail) - counts.get(row, 0)), end):
                        readers[index - start].append(row)
            yield Feed(first[start:end], position + start, sequences, readers, forks)
        longer = [tail for tail in group if len(tail) > end]
        for _, branch in groupby(longer, key=lambda tail: tail[end]):
            stack.append((list(branch), end, sequences, forks))
