"""A backend from any function of token ids. It needs nothing of transformers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..common.errors import ModelError
from .base import Backend, Row, once_each
from .tokenizer import Tokenizer


class FunctionBackend(Backend):
    """Runs `function`, which takes a list of token ids and returns the next token's logits.

    They may be a tensor, an array or a list, and log-probabilities do as well. The function is
    called once for each distinct sequence of a step.
    """

    def __init__(
        self,
        function: Callable[[list[int]], Any],
        tokenizer: Tokenizer | Any,
        *,
        context_length: int | None = None,
        eos_ids: Iterable[int] = (),
    ) -> None:
        super().__init__(tokenizer, context_length, eos_ids)
        self._function = function

    def logits(self, rows: Sequence[Row]) -> Tensor:
        sequences = [tuple(row.tokens) for row in rows]
        return once_each(
            sequences, [1] * len(rows), lambda wanted: ((s, self._call(s)[None]) for s in wanted)
        )

    def _call(self, tokens: tuple[int, ...]) -> Tensor:
        result = self._function(list(tokens))
        try:
            logits = torch.as_tensor(result, dtype=torch.float32)
        except (TypeError, ValueError, RuntimeError):
            kind = type(result).__name__
            raise ModelError(f"the function must return numbers, not {kind}") from None
        if logits.ndim != 1:
            raise ModelError(
                f"the function must return one logit a token id, not a shape {list(logits.shape)}",
                hint="return only those for the next token, such as logits[0, -1]",
            )
        return logits.clone()  # it may be a view of every position's, or a buffer that is reused
