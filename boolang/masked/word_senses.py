"""`senses`: how far one word's contextual vectors differ between a program's variants."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix

import regex
import torch
from torch import Tensor

from ..bytecode.binding import Params, Segment
from ..bytecode.program import Program
from ..common.display import brief, excerpt, listed
from ..common.errors import BoolangError, LimitError, ModelError, OptionError
from ..runtime.encoding import check_unicode
from . import settings, vectors
from .model import ModelArgument, reader_for
from .reader import MASK, MaskReader
from .settings import DEFAULT_LAYERS, MAX_SENSES
from .variants import Segments, bind_plain, named, text_of, up_to, without_last_spaces
from .words import WORD

Neighbours = list[tuple[str, float]]


@dataclass(frozen=True)
class Sense:
    variant: str
    word: str
    share: float
    cosine_to_average: float
    nearest: Neighbours
    """The `near` words with their cosines, nearest first."""


@dataclass(frozen=True)
class Senses:
    senses: list[Sense]
    cosines: list[list[float]]
    """Between the word's vectors in variants i and j."""
    average_nearest: Neighbours
    layer_weights: list[float]
    """From the embeddings to the last layer."""
    layer_separation: list[float]
    """At each layer alone, one minus the mean cosine between variants."""
    vectors: Tensor = field(repr=False, compare=False)
    """The word's vector in each variant: [variants, width]."""


def senses(
    program: Program,
    params: Params | None = None,
    *,
    model: ModelArgument = None,
    word: str | None = None,
    shares: str | Sequence[float] | None = None,
    near: str | Sequence[str] = (),
    layers: str | Sequence[float] = DEFAULT_LAYERS,
    gamma: float = 1.0,
) -> Senses:
    """Compare a word's vectors across the variants. By default it is the last word of each.

    `layers` is lower, upper, even, or a raw weight for each layer. `gamma` scales the vectors,
    and so changes no cosine.
    """
    request = SensesRequest(program, params, word, shares, near, layers, gamma)
    return request.run(reader_for(program, model, predicts=False))


class SensesRequest:
    """Checked as far as it can be without a model."""

    def __init__(
        self,
        program: Program,
        params: Params | None,
        word: str | None,
        shares: str | Sequence[float] | None,
        near: str | Sequence[str],
        layers: str | Sequence[float],
        gamma: float = 1.0,
    ) -> None:
        _, self._variants = bind_plain(program, params)
        count = len(self._variants)
        if count < 2:
            hint = "give the word two contexts: {She paid it into the|He fished from the} bank"
            raise BoolangError("senses compares variants, and the program has one", hint=hint)
        if count > MAX_SENSES:
            raise LimitError(f"senses compares at most {MAX_SENSES} variants, not {count:,}")
        pattern = _pattern_for(word)
        self._found = [_find(pattern, word, *variant) for variant in enumerate(self._variants)]
        shares = [1] * count if shares is None else shares
        self._shares = settings.proportions("shares", shares, count, "one a variant")
        self._near = settings.word_list("near", near)
        check_unicode("".join(self._near), "a near word")
        self._layers = _profile_or_weights(layers)
        if not settings.is_number(gamma) or gamma <= 0:
            raise OptionError(f"gamma must be a number above 0, not {brief(gamma)}")
        self._gamma = gamma

    def run(self, model: MaskReader) -> Senses:
        located = []
        for register, variant in enumerate(self._variants):
            start, end = self._found[register].span()
            located.append(_locate(model, variant, start, end, named(register, variant)))
        for word in self._near:  # on its own, but spelled as it is inside a sentence
            alone = (Segment(" " + word, literal=True),)
            located.append(_locate(model, alone, 1, 1 + len(word), excerpt(word)))
        states = model.layers(*zip(*located, strict=True))
        if not states.isfinite().all():
            raise ModelError("the model gave NaN", hint="run it in float32")
        raw = self._raw_weights(states.shape[1])
        count = len(self._variants)
        mixed, near = vectors.mix(states, raw, self._gamma).split([count, len(self._near)])
        average = vectors.average(mixed, mixed.new_tensor(self._shares))[None]
        *nearest, average_nearest = [
            sorted(zip(self._near, row, strict=True), key=lambda pair: -pair[1])
            for row in vectors.cosines(torch.cat([mixed, average]), near).tolist()
        ]
        to_average = vectors.cosines(average, mixed)[0].tolist()
        rows = zip(self._found, self._shares, to_average, nearest, strict=True)
        return Senses(
            senses=[
                Sense(m.string, m[0], share, cosine, ranked) for m, share, cosine, ranked in rows
            ],
            cosines=vectors.cosines(mixed, mixed).tolist(),
            average_nearest=average_nearest,
            layer_weights=vectors.layer_weights(raw).tolist(),
            layer_separation=vectors.separation(states[:count].transpose(0, 1)).tolist(),
            vectors=mixed,
        )

    def _raw_weights(self, layers: int) -> Tensor:
        if isinstance(self._layers, str):
            return vectors.profile(self._layers, layers)
        if len(self._layers) != layers:
            raise OptionError(
                f"layers needs {layers} weights for this model, not {len(self._layers)}",
                hint=f"one for the embeddings, then one for each of its {layers - 1} layers",
            )
        return torch.tensor(self._layers, dtype=torch.float64)


def _profile_or_weights(layers: str | Sequence[float]) -> str | list[float]:
    if isinstance(layers, str) and layers.lower() in vectors.PROFILES:
        return layers.lower()
    try:
        return settings.numbers("layers", layers)
    except OptionError:
        choices = listed([*vectors.PROFILES, "a weight for each layer"], "or")
        raise OptionError(f"layers must be {choices}, not {brief(layers)}") from None


def _pattern_for(word: str | None) -> regex.Pattern[str]:
    """A pattern whose search starts from the end."""
    if word is None:
        return regex.compile(f"{MASK.pattern}|{WORD.pattern}", regex.REVERSE)
    if not isinstance(word, str) or not word.strip():
        raise OptionError(f"word must be a word, not {brief(word)}")
    spelling = r"\s+".join(map(regex.escape, word.split()))
    edge = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]"  # these put no space between words
    flags = regex.REVERSE | regex.IGNORECASE | regex.VERSION1
    return regex.compile(f"(?<!{edge}){spelling}(?!{edge})", flags)


def _find(
    pattern: regex.Pattern[str], word: str | None, register: int, variant: Segments
) -> regex.Match[str]:
    if match := pattern.search(text_of(variant)):
        return match
    lack = "has no word" if word is None else f"does not have the word {excerpt(word)}"
    hint = "put the word outside the braces, so that every variant has it"
    raise BoolangError(f"{named(register, variant)} {lack}", hint=hint)


def _locate(
    model: MaskReader, variant: Segments, start: int, end: int, what: str
) -> tuple[list[int], slice]:
    """The whole variant's tokens, and those that hold its characters from `start` to `end`."""
    tokens = model.encode(variant, what, starts=True)
    before = without_last_spaces(up_to(variant, start))
    first = len(commonprefix([tokens, model.encode(before, what, starts=True)]))
    last = min(len(model.encode(up_to(variant, end), what, starts=True)), len(tokens))
    if first >= last or tokens[first] == model.tokenizer.wrapped.unk_token_id:
        word = excerpt(text_of(variant)[start:end])
        raise ModelError(f"{model.name} has no tokens for {word}", hint="try another word or model")
    return model.ended(tokens, what), slice(first, last)
