"""`fill`: the program's best tokens for the masks in its variants."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..bytecode.binding import Params, Segment
from ..bytecode.program import Program
from ..common.errors import BoolangError, LimitError
from ..runtime.policy import Policy
from .model import ModelArgument, reader_for
from .reader import MASK, MaskReader
from .settings import DEFAULT_TOP, MAX_PREDICTIONS, options_for, whole_number
from .variants import Segments, bind_plain, coalesced, named, text_of, without_last_spaces


@dataclass(frozen=True)
class Filler:
    text: str
    token_id: int
    probability: float


@dataclass(frozen=True)
class Filling:
    text: str
    """The first variant, with the best filler for each mask."""
    fillers: list[list[Filler]]
    """For each mask from left to right, its best fillers at the time that it was filled."""
    order: list[int]
    """The masks in the order that they were filled."""


def fill(
    program: Program,
    params: Params | None = None,
    *,
    model: ModelArgument = None,
    top: int = DEFAULT_TOP,
    balance: bool | None = None,
    overlap: float | None = None,
) -> Filling:
    """Fill each `[MASK]` under the program, the most confident first."""
    request = FillRequest(program, params, top, balance=balance, overlap=overlap)
    return request.run(reader_for(program, model, predicts=True))


class FillRequest:
    """Checked as far as it can be without a model."""

    def __init__(
        self, program: Program, params: Params | None, top: int, **options: float | None
    ) -> None:
        settled = options_for("fill", program, options)
        binding, self._variants = bind_plain(program, params, settled.balance)
        self._policy = Policy(binding.steps, settled)
        self._top = whole_number("top", top, least=1)
        self._count = _count_masks(self._variants)

    def run(self, model: MaskReader) -> Filling:
        encoded = [_tokens_and_masks(model, *variant) for variant in enumerate(self._variants)]
        sequences = [sequence for sequence, _ in encoded]
        fillers: dict[int, list[Filler]] = {}  # in the order of filling
        while waiting := [mask for mask in range(self._count) if mask not in fillers]:
            places = [[own[mask] for mask in waiting] for _, own in encoded]
            predictions = model.predict(sequences, places)
            at_each_mask = map(self._policy.evaluate, zip(*predictions, strict=True))
            logprobs = torch.stack([result.logprobs.log_softmax(-1) for result in at_each_mask])
            surest = int(logprobs.amax(-1).nan_to_num(nan=-math.inf).argmax())
            mask = waiting[surest]
            fillers[mask] = self._best(model, logprobs[surest])
            for sequence, own in encoded:
                sequence[own[mask]] = fillers[mask][0].token_id
        in_place = [fillers[mask] for mask in range(self._count)]
        words = [model.tokenizer.spell(best.token_id) for best, *_ in in_place]
        return Filling(_written_in(self._variants[0], words), in_place, list(fillers))

    def _best(self, model: MaskReader, logprobs: Tensor) -> list[Filler]:
        top = logprobs.topk(min(self._top, len(logprobs)))
        best = [
            Filler(model.tokenizer.decode([token], special=True), token, math.exp(logprob))
            for token, logprob in zip(top.indices.tolist(), top.values.tolist(), strict=True)
            if math.isfinite(logprob)
        ]
        if not best:
            raise BoolangError("the program rules out every token, or the model gave NaN")
        return best


def _count_masks(variants: list[Segments]) -> int:
    counts = [
        sum(1 for part in coalesced(variant) if not part.literal for _ in MASK.finditer(part.text))
        for variant in variants
    ]
    for register, (variant, count) in enumerate(zip(variants, counts, strict=True)):
        if not count:
            hint = "put it outside the braces, in capitals: The {river~money} bank is [MASK]."
            if MASK.search(text_of(variant)):
                hint = "in a parameter's value it is plain text; write it in the program"
            raise BoolangError(f"{named(register, variant)} has no [MASK]", hint=hint)
        if count != counts[0]:
            raise BoolangError(
                f"{named(register, variant)} has {count} mask{'s' * (count > 1)}, "
                f"and variant 0 has {counts[0]}",
                hint="masks pair up in order, so every variant needs the same number",
            )
    if sum(counts) > MAX_PREDICTIONS:
        raise LimitError(
            f"the variants have {sum(counts):,} masks together, "
            f"more than the limit of {MAX_PREDICTIONS:,}"
        )
    return counts[0]


def _around_masks(variant: Segments) -> list[Segments]:
    sides: list[list[Segment]] = [[]]
    for part in coalesced(variant):
        first, *others = [part.text] if part.literal else MASK.split(part.text)
        sides[-1].append(part._replace(text=first))
        sides += [[Segment(text, literal=False)] for text in others]
    return [tuple(segments) for segments in sides]


def _tokens_and_masks(
    model: MaskReader, register: int, variant: Segments
) -> tuple[list[int], list[int]]:
    """The tokens and the masks' places. A tokenizer cuts its text at a mask just as this does."""
    what = named(register, variant)
    *befores, last = _around_masks(variant)
    tokens: list[int] = []
    places = []
    for before in befores:
        tokens += model.encode(without_last_spaces(before), what, starts=not tokens)
        places.append(len(tokens))
        tokens.append(model.mask_id)
    return model.ended(tokens + model.encode(last, what), what), places


def _written_in(variant: Segments, words: list[str]) -> str:
    text, *afters = map(text_of, _around_masks(variant))
    for word, after in zip(words, afters, strict=True):
        if text.endswith(" "):
            text = text[:-1] + word  # the word brings its own space, and a suffix has none
        else:
            text += word if text[-1:].isalnum() else word.lstrip(" ")
        text += after
    return text
