"""Guesses at a sample's next tokens, so that one pass can check several.

A guess only decides which logits are at hand. Each token is still drawn as it would have been.
"""

import math
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle, islice

from torch import Tensor

from ..common.errors import BoolangError
from .model import Query
from .policy import Policy
from .prompt import Prompt

_MAX_BATCH_ROWS = 6  # a larger step is bound by arithmetic, so guessing saves nothing
_MOST_GUESSES = 7
_MOST_DRAFTS = 4  # each costs a pass of the draft model

# A step costs as much as its rows and this many more, for reading the weights. That is what a
# small model on a CPU shows. Where rows are cheaper, guesses only gain more.
_FIXED_ROWS = 3.5
_DISCOUNT = 0.97  # the chances are estimates, so each further guess must promise a 3% gain

# How often the token after a match of 1, 2, ... tokens is the right one, and how often a draft is.
_USUAL_HITS = (0.2, 0.42, 0.6, 0.7, 0.85, 0.9, 0.92, 0.96)
_USUAL_DRAFT_HITS = 0.7
_LEARNING_RATE = 0.3


def can_speculate(prompt: Prompt, is_asked: bool) -> bool:
    """Whether checking a guess costs about a row, and taking it back costs nothing."""
    backends = [model.backend for model in prompt.views.by_model]
    return (
        all(backend.caches_prefixes and backend.shares_prefixes for backend in backends)
        and (is_asked or all(backend.full_precision for backend in backends))
        and not prompt.has_judges
        and not any(view.last for view in prompt.views)
    )


class _AcceptanceRate:
    """How often this sample's guesses are right, kept as a shift of the usual log-odds."""

    def __init__(self) -> None:
        self._shift = 0.0

    def chance(self, usual: float) -> float:
        return usual / (usual + (1 - usual) * math.exp(-self._shift))

    def update(self, usual: float, is_hit: bool) -> None:
        self._shift += _LEARNING_RATE * (is_hit - self.chance(usual))


class _Lookup:
    """Finds the text's ending earlier in the text. Tokens are kept as characters, for `rfind`."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = "".join(map(chr, tokens))
        self._rate = _AcceptanceRate()
        self._length = self._end = 0

    def push(self, token: int) -> None:
        # It learns from every step, also from those at which a guess was not worth its rows.
        if self._length:
            self._rate.update(_USUAL_HITS[self._length - 1], self._text[self._end] == chr(token))
        self._text = text = self._text + chr(token)
        if self._length == len(_USUAL_HITS) and text[self._end] == text[-1]:
            self._end += 1
            return
        longest = min(self._length + 1, len(_USUAL_HITS)) if self._length else len(_USUAL_HITS)
        for length in range(longest, 0, -1):
            if (start := text.rfind(text[-length:], 0, -1)) >= 0:
                self._length, self._end = length, start + length
                return
        self._length = 0

    def truncate(self, length: int) -> None:
        self._text, self._length = self._text[:length], 0

    def chances(self, most: int) -> list[float]:
        """For each token after the match, the chance that it is right if those before it are."""
        lengths = range(self._length, self._length + most) if self._length else ()
        return [
            self._rate.chance(_USUAL_HITS[min(length, len(_USUAL_HITS)) - 1]) for length in lengths
        ]

    def guesses(self, count: int) -> list[int]:
        following = self._text[self._end : self._end + count]
        return [ord(token) for token in islice(cycle(following), count)]  # a near match is a loop


def _worthwhile(chances: Sequence[float], batch_rows: int) -> int:
    """The number of guesses that gives the most tokens for a step's cost."""
    tokens = accumulate(accumulate(chances, operator.mul), initial=1.0)
    rates = [
        count / (_FIXED_ROWS + batch_rows * (1 + n)) * _DISCOUNT**n
        for n, count in enumerate(tokens)
    ]
    return rates.index(max(rates))


class Speculator:
    """One sample's guesses: looked up in its text, or else drawn from a draft model."""

    def __init__(
        self, prompt: Prompt, draft: Prompt | None, policy: Policy, key: Callable[[int], str]
    ) -> None:
        self._draft, self._policy, self._key = draft, policy, key
        self._rows = min(model.backend.max_rows for model in prompt.views.by_model)
        models = [*prompt.views.by_model, *(draft.views.by_model if draft else ())]
        self._vocabulary = min(model.tokenizer.size for model in models)
        self._lookup, self._prompt_length = _Lookup(prompt.first.tokens), len(prompt.first.tokens)
        self._draft_rate = _AcceptanceRate()
        self._drafts_wanted = 0
        self.guesses: list[int] = []

    @property
    def is_drafting(self) -> bool:
        return len(self.guesses) < self._drafts_wanted

    def plan(self, written: int, room: int, batch_rows: int) -> None:
        """Settle the guesses, or how many to draft, for a step of `batch_rows` rows."""
        if self._drafts_wanted:
            return
        most = (
            min(_MOST_GUESSES, room, self._rows // batch_rows - 1)
            if batch_rows < _MAX_BATCH_ROWS
            else 0
        )
        guesses = self._lookup.guesses(_worthwhile(self._lookup.chances(most), batch_rows))
        self.guesses = guesses if max(guesses, default=0) < self._vocabulary else []
        if self._draft and not self.guesses:
            most = int(min(most, _MOST_DRAFTS, self._draft.room - written))
            chances = [self._draft_rate.chance(_USUAL_DRAFT_HITS)] * most
            # Always draft one, or a low acceptance rate could never recover.
            self._drafts_wanted = max(_worthwhile(chances, batch_rows), most > 0)

    def draft_queries(self, output: list[int]) -> list[Query]:
        assert self._draft
        return self._draft.views.queries(output + self.guesses)

    def take_draft(self, logits: Sequence[Tensor], output: list[int]) -> None:
        """The draft draws with the real draw's noise, so it agrees as often as it can."""
        assert self._draft
        so_far = output + self.guesses
        try:
            registers = self._draft.registers(self._draft.logprobs(logits, waits=False))
            self.guesses.append(
                self._policy.choose(registers, self._key(len(so_far)), output=so_far)
            )
        except BoolangError:  # the real model may well have a token where the draft has none
            self._drafts_wanted = -1

    def go_back(self, written: int) -> None:
        self._lookup.truncate(self._prompt_length + written)
        self.guesses, self._drafts_wanted = [], 0

    def confirm(self, token: int) -> bool:
        """Take the real token. Returns whether it was guessed, so that the next logits hold."""
        self._lookup.push(token)
        is_hit = self.guesses[:1] == [token]
        if self._drafts_wanted and self.guesses:
            self._draft_rate.update(_USUAL_DRAFT_HITS, is_hit)
        if is_hit:
            del self.guesses[0]
        else:
            self.guesses, self._drafts_wanted = [], 0
        return is_hit
