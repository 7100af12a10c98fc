"""The safe path: every row computed whole at every step, with no padding and no cache."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base import Row, once_each
from .families import UNCACHED_FAMILIES
from .runner import Frame, Framing, Runner

_BATCH_TOKENS = 1024  # some of these models make logits for every position


class UncachedRunner(Runner):
    path = "uncached"

    def __init__(self, model: Any, framing: Framing, is_causal: bool = False) -> None:
        """`is_causal`: no token affects the logits before it, so one pass gives them all."""
        self._model, self._framing, self._is_causal = model, framing, is_causal
        self._family = model.config.model_type

    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        frames = [self._framing.frame(row) for row in rows]
        if not self._is_causal:
            frames = [
                Frame(source, tokens[: len(tokens) - back])
                for (source, tokens), count in zip(frames, counts, strict=True)
                for back in reversed(range(count))
            ]
            counts = [1] * len(frames)
        return once_each(frames, counts, self._compute)

    def _compute(self, counts: dict[Frame, int]) -> Iterator[tuple[Frame, Tensor]]:
        by_shape: dict[tuple[int, int], list[Frame]] = defaultdict(list)
        for frame in counts:
            by_shape[len(frame.source), len(frame.tokens)].append(frame)
        for shape, alike in by_shape.items():
            # In a model that we do not know, the rows of a batch might affect each other.
            size = max(1, _BATCH_TOKENS // sum(shape)) if self._family in UNCACHED_FAMILIES else 1
            for start in range(0, len(alike), size):
                batch = alike[start : start + size]
                yield from zip(batch, self._run(batch, max(counts[f] for f in batch)), strict=True)

    def _run(self, frames: Sequence[Frame], count: int) -> Tensor:
        model = self._model
        source, tokens = (
            torch.tensor(ids, device=model.device) for ids in zip(*frames, strict=True)
        )
        inputs: dict[str, Any] = {"input_ids": tokens}
        if self._framing.encoder_decoder:
            inputs = {"input_ids": source, "decoder_input_ids": tokens}
        elif self._family in ("xlnet", "xlm"):  # they predict at a placeholder after the text
            inputs = model.prepare_inputs_for_generation(tokens)
        return model(**inputs, **self._framing.keeping(count)).logits[:, -count:].clone()
