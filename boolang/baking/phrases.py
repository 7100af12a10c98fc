"""Teaching banned phrases that no reply came near, each at a place where it might have begun.

A ban shows in the teacher's distributions only where it fired, and most of a long list never does.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .passes import Example, can_pack, in_passes, phrase_logprobs

_CONTEXT_TOKENS = 8  # before a phrase, when its own likelihood is estimated
_TOKENS_A_PHRASE = 8  # a reply teaches one phrase for each so many of its tokens
_LEAST_SHARE = 1e-3  # of a token that opens a phrase
_EVENNESS = 0.7  # below 1, rarer phrases are taught more often than they would be drawn


def spellings(phrases: Iterable[str], tokenizer: Any) -> list[list[int]]:
    """Of those with several words. Pushed down in its middle, a single word would be misspelt."""

    def after(lead: str, text: str) -> tuple[int, ...]:
        whole, own = (tokenizer.encode(t, add_special_tokens=False) for t in (lead + text, lead))
        return tuple(whole[len(own) :])

    texts = [each.rstrip("*") for each in phrases if len(each.split()) > 1]
    found = {after("a", f" {text}") for text in texts}
    found |= {after("\n", text) for text in texts if text[0].isupper()}
    return sorted(list(each) for each in found if len(each) > 1)


class Phrases:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._by_opening: dict[int, list[tuple[list[int], float]]] = {}
        """Each phrase, with the log-probability of its rest."""

    @torch.no_grad()
    def add(
        self, phrases: Sequence[list[int]], example: Example, advance: Callable[[], object]
    ) -> None:
        """Before any training. `example` is any of the teacher's replies."""
        model, context = self._model, example.reply[:_CONTEXT_TOKENS]
        rests = [Example.banned(context + each[:1], each[1:]) for each in phrases]
        for group in in_passes(model, rests):
            for rest, logprob in zip(group, phrase_logprobs(model, group).tolist(), strict=True):
                opening = rest.prompt[-1]
                self._by_opening.setdefault(opening, []).append(([opening, *rest.reply], logprob))
                advance()

    def near(self, example: Example, random: np.random.Generator) -> list[Example]:
        """Some phrases, each after a part of this reply, drawn by how likely they are there."""
        places = [
            (place, phrase, math.log(1 if token in refused else share) + rest)
            for place, (tokens, shares, refused) in enumerate(example.targets)
            for token, share in zip(tokens, shares, strict=True)
            if share >= _LEAST_SHARE or token in refused
            for phrase, rest in self._by_opening.get(token, ())
            if place + len(phrase) <= len(example.targets)  # so it fits the context too
        ]
        keys = _EVENNESS * np.array([each[2] for each in places]) + random.gumbel(size=len(places))
        # Where a pass cannot share the reply's tokens, each phrase takes as long as the reply.
        count = len(example.targets) // _TOKENS_A_PHRASE if can_pack(self._model, [example]) else 1
        chosen = (places[index] for index in sorted(np.argsort(-keys)[: max(1, count)]))
        return [Example.banned(example.prompt + example.reply[:n], each) for n, each, _ in chosen]
