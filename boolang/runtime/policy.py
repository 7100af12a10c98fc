"""One step's predictions to one token. It knows no backend and no tokenizer, only tensors."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..backends.devices import upload
from ..bytecode.steps import Step
from ..common.errors import BoolangError
from ..common.options import Options
from .operators import Observer, Prediction, Register, evaluate

LogitsProcessor = Callable[[Tensor, Tensor], Tensor]
Forbids = Callable[[int], bool]

_BANNING_BIAS = -100  # what OpenAI's clients send to rule a token out
_BLOCK_SIZE = 32
_MOST_CHECKED = 1024  # tokens a step; the rest hold too little probability to move a threshold


class Policy:
    def __init__(
        self, steps: Sequence[Step], options: Options, processors: Sequence[LogitsProcessor] = ()
    ) -> None:
        self._steps, self._options, self._processors = steps, options, processors
        biases = options.logit_bias or {}
        self._biases = {
            int(token): -math.inf if bias <= _BANNING_BIAS else bias
            for token, bias in biases.items()
        }

    def evaluate(
        self,
        variants: Sequence[Prediction],
        *,
        negatives: bool = True,
        observer: Observer | None = None,
    ) -> Register:
        """The program's result. With `auto` or a judge, each variant must be one vector."""
        overlap = self._options.overlap
        return evaluate(self._steps, variants, overlap, negatives=negatives, observer=observer)

    def choose(
        self,
        variants: Sequence[Prediction],
        key: str,
        *,
        result: Register | None = None,
        allowed: Tensor | None = None,
        forbids: Forbids | None = None,
        on_scores: Callable[[Tensor], None] | None = None,
        before: Sequence[int] = (),
        output: Sequence[int] = (),
    ) -> int:
        """Evaluate, calibrate, constrain, adjust, cut off, process, ban and draw.

        `result` saves evaluating again. `allowed` is a mask over the vocabulary, and `forbids` is
        asked only about tokens that matter. `on_scores` gets what is drawn from. `before` and
        `output` are the tokens so far.
        """
        options = self._options
        result = result or self.evaluate(variants)
        scores = result.rescaled() if options.calibrate else result.logprobs
        if allowed is not None:
            scores = scores.where(upload(allowed[: len(scores)], scores.device), -math.inf)
        adjusted = self._adjusted(scores, output)
        scores = self._processed(self._cut_off(adjusted, variants, forbids), before, output)
        if options.cutoff and self._processors and scores.max() == -math.inf:
            # The processors ruled out every token that passed the cutoff, so run them first.
            scores = self._cut_off(self._processed(adjusted, before, output), variants, forbids)
        if on_scores:
            on_scores(scores)
        return draw(scores, options, key, forbids)

    def _adjusted(self, scores: Tensor, output: Sequence[int]) -> Tensor:
        options = self._options
        if options.repetition_penalty != 1 or self._processors:  # the rest ignore a shift
            scores = scores.log_softmax(-1)
        if options.repetition_penalty != 1:
            seen = upload(torch.tensor(sorted(set(output)), dtype=torch.long), scores.device)
            scores = scores.index_put((seen,), scores[seen] * options.repetition_penalty)
        shifts = {token: bias for token, bias in self._biases.items() if token < len(scores)}
        if options.frequency_penalty or options.presence_penalty:
            for token, uses in Counter(output).items():
                penalty = uses * options.frequency_penalty + options.presence_penalty
                shifts[token] = shifts.get(token, 0) - penalty
        if shifts:
            tokens = upload(torch.tensor(list(shifts)), scores.device)
            amounts = torch.tensor(list(shifts.values()), dtype=scores.dtype)
            scores = scores.index_add(0, tokens, upload(amounts, scores.device))
        return scores

    def _processed(self, scores: Tensor, before: Sequence[int], output: Sequence[int]) -> Tensor:
        if self._processors:
            input_ids = torch.tensor([[*before, *output]], dtype=torch.long, device=scores.device)
            for processor in self._processors:
                scores = processor(input_ids, scores[None])[0].float()
        return scores

    def _cut_off(
        self, scores: Tensor, variants: Sequence[Prediction], forbids: Forbids | None
    ) -> Tensor:
        """Rule out the tokens that are far below the best one when the negatives are ignored."""
        if not self._options.cutoff:
            return scores
        positive = self.evaluate(variants, negatives=False).logprobs
        positive = positive.masked_fill(scores == -math.inf, -math.inf)
        best: Tensor | float
        if forbids or positive.is_cpu:
            best = float(next(iter(_top_permitted(positive, 1, forbids)[0]), -math.inf))
        else:
            best = positive.amax()  # it stays on the device, so the host does not wait
        return scores.masked_fill(positive < best + math.log(self._options.cutoff), -math.inf)


class NoTokenLeft(BoolangError):
    """Every token is ruled out. A sample with bans can still go back."""


def no_token_left() -> NoTokenLeft:
    return NoTokenLeft(
        "no token is left: the program, the constraint, the bans and the processors rule out all",
        hint="loosen --ban or the constraint, or raise --judge-top-k",
    )


def draw(scores: Tensor, options: Options, key: str, forbids: Forbids | None = None) -> int:
    """One token. The draw depends on the key and the scores alone."""
    is_greedy = options.greedy or options.temperature == 0
    count = 1 if is_greedy else min(options.top_k or len(scores), len(scores))
    values, tokens = _top_permitted(scores, count, forbids)
    if not (len(values) and math.isfinite(values[0])):
        raise no_token_left()
    if count == 1:
        return int(tokens[0])

    with np.errstate(over="ignore"):
        values = (values - values[0]) / options.temperature
    odds = np.exp(values)  # against the top token, in falling order
    keep = odds >= options.min_p
    if options.top_p < 1:
        keep &= odds.cumsum() - odds < options.top_p * odds.sum()
    tokens = tokens[keep]
    noisy = values[keep] + _gumbel_noise(key, tokens)
    while forbids and forbids(int(tokens[noisy.argmax()])):  # one of the tail that was not checked
        noisy[noisy.argmax()] = -math.inf
    return int(tokens[noisy.argmax()])


def _top_permitted(
    scores: Tensor, count: int, forbids: Forbids | None
) -> tuple[np.ndarray, np.ndarray]:
    """`_top` without the forbidden tokens, so that they have no say in truncation."""
    if forbids is None:
        return _top(scores, count)
    wanted = count
    while True:
        values, tokens = _top(scores, wanted)
        keep, found = np.ones(len(tokens), bool), 0
        for place in range(np.count_nonzero(values != -math.inf)):
            keep[place] = not forbids(int(tokens[place]))
            found += bool(keep[place])
            if found == min(count, _MOST_CHECKED):
                break
        if keep.sum() >= count or len(tokens) < wanted or wanted == len(scores):
            return values[keep][:count], tokens[keep][:count]
        wanted = min(2 * wanted + 16, len(scores))


def _top(scores: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The highest scores in falling order, and their tokens. A NaN counts as highest."""
    if count == 1 and scores.is_cpu:
        tokens = scores.numpy().argmax(0, keepdims=True)  # several times quicker than torch's
        return scores.numpy()[tokens], tokens
    if scores.is_cpu and count * _BLOCK_SIZE * 4 <= len(scores):
        # At least `count` scores reach the count-th highest block maximum, and few others do.
        values = scores.numpy()
        maxima = values[: len(values) // _BLOCK_SIZE * _BLOCK_SIZE].reshape(_BLOCK_SIZE, -1).max(0)
        # A constraint may leave fewer, and sorting all that it ruled out would be slow.
        least = max(np.partition(maxima, -count)[-count], np.finfo(values.dtype).min)
        tokens = np.flatnonzero(~(values < least))
        tokens = tokens[np.argsort(values[tokens], kind="stable")[::-1][:count]]
        return values[tokens].astype(np.float64), tokens
    top = scores.topk(count)
    # One copy, since each waits for the device. Float32 holds any token id exactly.
    values, tokens = torch.stack([top.values, top.indices.to(scores.dtype)]).cpu().numpy()
    return values.astype(np.float64), tokens.astype(np.int64)


def _gumbel_noise(key: str, tokens: np.ndarray) -> np.ndarray:
    """Noise that is a function of the key and the token id.

    The largest score plus noise is an exact sample. Since a token's noise does not depend on its
    rank, two programs run from one seed write the same text until the operators change a choice.
    """
    digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
    # The tokens index SplitMix64's stream.
    bits = tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.frombuffer(digest, "<u8")
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return -np.log(-np.log(uniform))
