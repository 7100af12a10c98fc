"""Reads prompts into the models' caches a chunk a step, so that a long one stalls no other job."""

from collections.abc import Sequence

from torch import Tensor

from ..backends.base import MAX_PASS_TOKENS, Row
from .job import Task
from .model import Query
from .prompt import View, Views

_LEAST_CHUNK = MAX_PASS_TOKENS // 4


class Prefill(Task):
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

    def queries(self, batch_rows: int) -> list[Query]:
        self._rows |= self.chunk
        queries = []
        for model in dict.fromkeys(view.model for view in self.chunk):
            rows = [row for view, row in self.chunk.items() if view.model is model]
            held = [row for view, row in self._rows.items() if view.model is model]
            queries.append(Query(model, rows, [1] * len(rows), held))
        return queries

    def advance(self, logits: Sequence[Tensor]) -> None:
        self.chunk = {}


def plan_chunks(prefills: Sequence[Prefill]) -> None:
    """Give a step's tokens to these prompts, which are listed oldest first.

    The shortest goes first, so a small job starts at once. The oldest always gets some too.
    """
    waiting = [prefill for prefill in prefills if not (prefill.is_done or prefill.chunk)]
    for prefill in waiting:
        if not prefill._is_measured:
            prefill.measure()
    by_length = sorted(waiting, key=lambda prefill: prefill.unread)
    left = MAX_PASS_TOKENS
    for place, prefill in enumerate(dict.fromkeys([*by_length[:1], *waiting[:1], *by_length])):
        allowance = max(left, _LEAST_CHUNK) if place < 2 else left
        if allowance <= 0:
            return
        left -= prefill.take(allowance)
