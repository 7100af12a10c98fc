"""A judge's register: a classifier's probability of a label, for each of the likeliest tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.tokenizer import Tokenizer
from ..common.errors import ModelError
from ..common.terms import Judge

JudgeFunction = Callable[[list[str], str], Any]

_ROUNDING = 1e-4  # by which a probability may pass 1


class Candidates(NamedTuple):
    """What a judge needs to know of a step."""

    written: str
    spell: Callable[[int], str]
    """The text that a token would add."""
    allowed: Tensor | None = None
    scored: Sequence[int] = ()
    """Tokens that are judged however unlikely they are."""


@dataclass(frozen=True)
class JudgedVariant:
    directive: Judge
    function: JudgeFunction
    text: str
    last: int | None
    tokenizer: Tokenizer
    top_k: int

    def prediction(self, candidates: Candidates) -> Callable[[Tensor], Tensor]:
        """The register for one step. The judge is asked once, however often the step is run."""
        verdicts: list[Tensor] = []

        def verdict(left: Tensor) -> Tensor:
            if not verdicts:
                verdicts.append(self._judge(left, candidates))
            return verdicts[0]

        return verdict

    def _judge(self, left: Tensor, candidates: Candidates) -> Tensor:
        if candidates.allowed is not None:
            left = left.where(candidates.allowed[: len(left)].to(left.device), -math.inf)
        top = left.topk(min(self.top_k, len(left)))
        likeliest = top.indices[top.values > -math.inf].tolist()
        scored = (token for token in candidates.scored if token < len(left))
        tokens = list(dict.fromkeys([*likeliest, *scored]))
        text = self.text + candidates.written
        if self.last:
            text = self.tokenizer.decode(self.tokenizer.encode(text)[-self.last :])
        logprobs = torch.full_like(left, -math.inf)
        if tokens:
            texts = [text + candidates.spell(token) for token in tokens]
            probabilities = judge_probabilities(self.function, self.directive, texts)
            logprobs[tokens] = probabilities.log().to(left)
        return logprobs


def judge_probabilities(function: JudgeFunction, judge: Judge, texts: list[str]) -> Tensor:
    answer = function(texts, judge.label)
    if isinstance(answer, Tensor):
        answer = answer.detach().cpu()  # MPS has no float64
    try:
        values = torch.as_tensor(answer, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        values = torch.empty(0)
    if values.shape != (len(texts),) or not ((values >= 0) & (values <= 1 + _ROUNDING)).all():
        raise ModelError(
            f"the judge {judge.name} must return a probability, from 0 to 1, for each of its "
            f"{len(texts)} texts"
        )
    return values
