"""Reads prompts into the models' caches a chunk a step, so that a long one stalls no other job."""

from collections.abc import Sequence

from torch import Tensor

from ..backends.base import Row
from .job import Task
from .model import Read
from .prompt import View, Views

CHUNK_TOKENS = 512  # of all prompts in a step; a longer pass is no quicker a token
_LEAST_CHUNK = CHUNK_TOKENS // 4


class Intake(Task):
    """One job's prompts. It is done when the job's own first step can read what is left."""

    size = 0

    def __init__(self, views: Views) -> None:
        self._known = {
            view: shared
            for view, shared in views.shared.items()
            if view.model.backend.caches_prefixes
        }
        self._rows: dict[View, Row] = {}
        self.chunk: dict[View, Row] = {}
        self.is_done = not self._known
        self.unread = sum(len(view.tokens) - known for view, known in self._known.items())
        self._is_measured = False

    def measure(self) -> None:
        """Ask the models how much they already have, which other jobs may have read."""
        for view, known in self._known.items():
            if known < len(view.tokens):
                self._known[view] = max(known, view.model.cached_length(view.tokens))
        self.unread = sum(len(view.tokens) - known for view, known in self._known.items())
        self._is_measured = True

    def take(self, allowance: int) -> int:
        """Plan the next chunk, or finish if the rest fits. Returns the tokens that it will cost."""
        self.measure()
        if self.unread <= allowance:
            self.is_done = True
            return self.unread
        left = allowance
        for view, known in self._known.items():
            if count := min(len(view.tokens) - known, left):
                self.chunk[view] = Row(view.tokens[: known + count], [])
                self._known[view] += count
                left -= count
        self.unread -= allowance
        return allowance

    def reads(self, crowd: int) -> list[Read]:
        self._rows |= self.chunk
        reads = []
        for model in dict.fromkeys(view.model for view in self.chunk):
            rows = [row for view, row in self.chunk.items() if view.model is model]
            held = [row for view, row in self._rows.items() if view.model is model]
            reads.append(Read(model, rows, [1] * len(rows), held))
        return reads

    def advance(self, logits: Sequence[Tensor]) -> None:
        self.chunk = {}


def share_out(intakes: Sequence[Intake]) -> None:
    """Give a step's tokens to these prompts, which are in the order of their coming.

    The shortest goes first, so a small job starts at once. The oldest always gets some too.
    """
    waiting = [intake for intake in intakes if not (intake.is_done or intake.chunk)]
    for intake in waiting:
        if not intake._is_measured:
            intake.measure()
    by_length = sorted(waiting, key=lambda intake: intake.unread)
    left = CHUNK_TOKENS
    for place, intake in enumerate(dict.fromkeys([*by_length[:1], *waiting[:1], *by_length])):
        allowance = max(left, _LEAST_CHUNK) if place < 2 else left
        if allowance <= 0:
            return
        left -= intake.take(allowance)
