"""The safe path: every row computed whole at every step, with no padding and no cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .base import Row


class UncachedPath:
    def __init__(self, model: Any) -> None:
        self._model = model

    def logits(self, rows: Sequence[Row]) -> Tensor:
        sequences = [tuple(row.tokens) for row in rows]
        logits = {tokens: self._last_logits(tokens) for tokens in dict.fromkeys(sequences)}
        return torch.stack([logits[tokens] for tokens in sequences])

    def release(self, rows: Sequence[Row]) -> None:
        """Nothing is kept."""

    def _last_logits(self, tokens: tuple[int, ...]) -> Tensor:
        input_ids = torch.tensor([tokens], device=self._model.device)
        return self._model(input_ids=input_ids).logits[0, -1].clone()
