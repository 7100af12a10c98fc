"""The distribution that a token was drawn from, in short, for a student model to learn."""

import math
from typing import NamedTuple

from torch import Tensor

from .backtracking import Backtracker


class Target(NamedTuple):
    """Before temperature and truncation, which the student's own sampler will apply."""

    tokens: list[int]
    probabilities: list[float]
    """What these leave of 1 belongs to the tokens that are not listed. A banned one has 0."""
    refused: list[int]
    """The tokens here with which a ban took text back."""


def target_of(scores: Tensor, drawn: int, count: int, bans: Backtracker | None) -> Target:
    scores = scores.float().clone()
    top = scores.topk(min(count, len(scores)))
    refused = sorted(bans.here.refused) if bans else []
    tokens = list(dict.fromkeys([*top.indices[top.values > -math.inf].tolist(), *refused]))
    if bans:
        # Also those that were not drawn but would have been taken back: no reply ever has them.
        banned = [token for token in tokens if token != drawn and bans.forbids(token, ahead=True)]
        scores[banned] = -math.inf
    return Target(tokens, scores.softmax(-1)[tokens].tolist(), refused)
