"""LongRoPE, under which a sequence past a certain length has other frequencies at every position.

transformers picks them by the longest row of a pass, so rows would affect each other. Here short
and long rows have a runner each, and a row that outgrows the first is computed again in the second.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base import Row
from .runner import Runner


class _Rotary(nn.Module):
    """The model's rotary embedding, as it would be if the pass reached this far."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock, self.reach = stock, 0

    def forward(self, x: Tensor, position_ids: Tensor, *more: Any) -> tuple[Tensor, ...]:
        tables = self.stock(x, functional.pad(position_ids, (0, 1), value=self.reach), *more)
        return tuple(table[:, :-1] for table in tables)


class LongRopeRunner(Runner):
    def __init__(self, model: Any, short_length: int, short: Runner, long: Runner) -> None:
        self._body = model.get_decoder()
        self._rotary = _Rotary(self._body.rotary_emb)
        self._short_length, self._short, self._long = short_length, short, long
        self.path, self.caches_prefixes = short.path, short.caches_prefixes
        self.computes_in_float32 = short.computes_in_float32
        self.token_bytes, self.row_bytes = short.token_bytes, short.row_bytes

    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        short, long, truncated = [], [], []
        for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
            excess = len(row.prompt) + len(row.output) - self._short_length
            if excess <= 0:
                short.append((index, row, count))
                continue
            long.append((index, row, min(count, excess)))
            if count > excess:  # its earlier positions are those of a short sequence
                truncated.append(Row(row.prompt, row.output[:-excess]))
                short.append((index, truncated[-1], count - excess))

        pieces: list[list[Tensor]] = [[] for _ in rows]
        try:
            self._body.rotary_emb = self._rotary
            for runner, asks, reach in (
                (self._short, short, 0),
                (self._long, long, self._short_length),
            ):
                if asks:
                    indices, members, sizes = zip(*asks, strict=True)
                    self._rotary.reach = reach
                    logits = runner.last_logits(members, sizes).split(sizes)
                    for index, piece in zip(indices, logits, strict=True):
                        pieces[index].append(piece)
        finally:
            self._body.rotary_emb = self._rotary.stock
            self._short.release([*truncated, *(row for _, row, _ in long)])
        return torch.cat([piece for row in pieces for piece in row])

    def release(self, rows: Sequence[Row]) -> None:
        self._short.release(rows)
        self._long.release(rows)

    def cached_length(self, tokens: Sequence[int]) -> int:
        is_short = len(tokens) <= self._short_length
        return (self._short if is_short else self._long).cached_length(tokens)

    def reserve(self, limit: int) -> int:
        return self._short.reserve(limit // 2) + self._long.reserve(limit // 2)
