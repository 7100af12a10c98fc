"""`rewrite`: hide some of a text's words, predict them again under the program, and repeat."""

import math
import random
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..bytecode.binding import Params, parameter_values
from ..bytecode.program import Program
from ..common.display import brief, listed
from ..common.errors import BoolangError, BoolangWarning, LimitError, OptionError
from ..common.terms import Param
from ..runtime.encoding import check_unicode
from ..runtime.policy import Policy
from . import settings
from .model import ModelArgument, reader_for
from .reader import MaskReader
from .settings import DEFAULT_HIDE, DEFAULT_PASSES, DEFAULT_RATE, MAX_PREDICTIONS, TEXT
from .variants import Segments, bind_plain, named, text_of, without_last_spaces
from .windows import SMALLEST_WINDOW, windows
from .words import WORD, Vocabulary, as_read, is_plain


@dataclass(frozen=True)
class Change:
    word: int
    """Which of the text's words, counting from 0."""
    old: str
    new: str


@dataclass(frozen=True)
class Pass:
    text: str
    changes: list[Change]


@dataclass(frozen=True)
class Rewriting:
    text: str
    passes: list[Pass]
    seed: int
    """Repeats the run, whether it was given or drawn."""


def rewrite(
    program: Program,
    text: str | None = None,
    params: Params | None = None,
    *,
    model: ModelArgument = None,
    passes: int = DEFAULT_PASSES,
    rate: float = DEFAULT_RATE,
    hide: str | Sequence[float] = DEFAULT_HIDE,
    keep: str | Sequence[str] = (),
    on_pass: Callable[[Pass], object] | None = None,
    **options: Any,
) -> Rewriting:
    """Revise the text that stands at `\\(text)` toward what the program asks.

    `hide` gives the shares of the picked words that are masked, swapped for a random word and
    left in view. `options` are those of sampling, such as `seed` and `temperature`.
    """
    request = RewriteRequest(program, text, params, passes, rate, hide, keep, **options)
    done = []
    for each in request.run(reader_for(program, model, predicts=True)):
        done.append(each)
        if on_pass:
            on_pass(each)
    return Rewriting(done[-1].text if done else request.text, done, request.seed)


def picked_count(words: int, rate: float) -> int:
    """Rounded down, as BERT's 76 of 512 are, but a short text still gets one."""
    return max(math.floor(round(words * rate, 9)), 1) if words and rate else 0


class RewriteRequest:
    """Checked as far as it can be without a model."""

    def __init__(
        self,
        program: Program,
        text: str | None,
        params: Params | None,
        passes: int,
        rate: float,
        hide: str | Sequence[float],
        keep: str | Sequence[str],
        **options: Any,
    ) -> None:
        self.options = settings.options_for("rewrite", program, options)
        self.seed = secrets.randbits(32) if self.options.seed is None else self.options.seed
        self.passes = settings.whole_number("passes", passes, least=0)
        if not settings.is_number(rate) or not 0 <= rate <= 1:
            raise OptionError(f"rate must be a share from 0 to 1, such as 0.15, not {brief(rate)}")
        self.rate = rate
        self.hide = settings.proportions("hide", hide, 3, "masked, random and left")
        if any(len(WORD.findall(ban)) > 1 for ban in self.options.ban):
            raise OptionError("rewrite writes a word at a time, so a ban must be one word")

        # The text is left out of the binding, which would copy it into every variant.
        values, balance = _with_hole(program, params), self.options.balance
        binding, variants = bind_plain(program, values, balance, samples=True)
        self.policy = Policy(binding.steps, self.options)
        self.frames = [_frame(program, *variant) for variant in enumerate(variants)]
        self.text = _the_text(program, text, params)
        kept = WORD.findall(" ".join(settings.word_list("keep", keep)))
        self.keep = {word.casefold() for word in kept}
        self._check_words(kept)

    def may_change(self, word: str) -> bool:
        return is_plain(word) and word.casefold() not in self.keep

    def _check_words(self, kept: list[str]) -> None:
        words = {match[0] for match in WORD.finditer(self.text)}
        if not any(map(self.may_change, words)):
            hint = "a word is letters alone, and not one that --keep protects"
            raise BoolangError("the text has no word to rewrite", hint=hint)
        present = {word.casefold() for word in words}
        if absent := [word for word in kept if word.casefold() not in present]:
            message = f"the text does not have {listed(absent)}, which it is to keep"
            warnings.warn(BoolangWarning(message), stacklevel=4)

    def run(self, model: MaskReader) -> Iterator[Pass]:
        draft = _Draft(self, model)
        return (draft.revise(number) for number in range(self.passes))


def _with_hole(program: Program, params: Params | None) -> Params:
    hole = {TEXT: ""} if TEXT in program.parameters else {}
    return {name: value for name, value in (params or {}).items() if name != TEXT} | hole


def _frame(program: Program, register: int, variant: Segments) -> tuple[Segments, Segments]:
    """What stands before the text in a variant, and what after."""
    holes = [index for index, part in enumerate(program.loads[register]) if part == Param(TEXT)]
    if len(holes) != 1:
        raise BoolangError(
            f"{named(register, variant)} must have \\(text) once, not {len(holes)} times",
            hint="put it outside the braces: {A poem about the sea.~A poem.} \\(text)",
        )
    return variant[: holes[0]], variant[holes[0] + 1 :]


def _the_text(program: Program, text: str | None, params: Params | None) -> str:
    given = {**program.header.params, **(params or {})}
    if text is not None:
        if TEXT in (params or {}):
            raise OptionError("the text is given twice: on its own, and as a parameter")
        if not isinstance(text, str):
            raise OptionError(f"the text must be a string, not {type(text).__name__}")
        given[TEXT] = text
    if TEXT not in given:
        hint = "name a text file after the program, or give --set text=WORDS, or text= in Python"
        raise OptionError("there is no text to rewrite", hint=hint)
    text = parameter_values([TEXT], given)[TEXT]
    check_unicode(text, "the text")
    return text


class _Blank(NamedTuple):
    """A picked word, as one token of the text that the model reads."""

    word: int
    place: int
    spaced: bool
    decoy: int | None


class _Draft:
    def __init__(self, request: RewriteRequest, model: MaskReader) -> None:
        self._request, self._model = request, model
        self._mask_id = model.mask_id
        self._frames = []
        for register, (before, after) in enumerate(request.frames):
            what = named(register, before + after)
            opening = model.encode(without_last_spaces(before), what, starts=True)
            self._frames.append((opening, model.encode(after, what) + model.end))
        sizes = [len(before) + len(after) for before, after in self._frames]
        self._room = model.context - max(sizes)
        if self._room < SMALLEST_WINDOW:
            raise LimitError(
                f"variant {sizes.index(max(sizes))} takes {max(sizes):,} tokens of the model's "
                f"context of {model.context:,}, and leaves the text fewer than {SMALLEST_WINDOW}",
                hint="shorten what stands around \\(text)",
            )
        self._vocabulary = Vocabulary(model, request.options.ban)
        parts = WORD.split(request.text)
        self._gaps, self._originals = parts[::2], parts[1::2]  # gap i stands before word i
        self._words = list(self._originals)
        self._lead = " " if text_of(request.frames[0][0]).endswith(" ") else ""

    def revise(self, number: int) -> Pass:
        tokens, blanks = self._hidden(random.Random(f"{self._request.seed}/{number}"))
        most = max(1, MAX_PREDICTIONS // len(self._frames))
        changes = []
        for seen, members in windows(
            [blank.place for blank in blanks], len(tokens), self._room, most
        ):
            places = [blank.place - seen.start for blank in blanks[members]]
            registers = self._model.predict(
                [before + tokens[seen] + after for before, after in self._frames],
                [[len(before) + place for place in places] for before, _ in self._frames],
            )
            for index, blank in enumerate(blanks[members]):
                key = f"{self._request.seed}/{number}/{blank.word}"
                token = self._choose([register[index] for register in registers], blank, key)
                tokens[blank.place] = token  # the next window reads it
                new = self._vocabulary.word(token, self._originals[blank.word])
                if new != self._words[blank.word]:
                    changes.append(Change(blank.word, self._words[blank.word], new))
                    self._words[blank.word] = new
        return Pass(self._between(-1, len(self._words)), changes)

    def _between(self, first: int, last: int) -> str:
        """The text after word `first` and before word `last`."""
        inner = range(first + 1, last)
        return "".join(self._gaps[i] + self._words[i] for i in inner) + self._gaps[last]

    def _hidden(self, draw: random.Random) -> tuple[list[int], list[_Blank]]:
        """The text's tokens, with one for each picked word."""
        request, vocabulary, encode = self._request, self._vocabulary, self._encode_between
        free = [index for index, word in enumerate(self._words) if request.may_change(word)]
        picked = sorted(draw.sample(free, picked_count(len(free), request.rate)))
        tokens: list[int] = []
        blanks = []
        previous = -1
        for word in picked:
            spaced = vocabulary.is_spaced_after(as_read(self._gaps[word][-1:]) or self._lead)
            own = vocabulary.tokens_of(self._words[word], spaced)
            stranger = draw.choice(vocabulary.ids(spaced) or [self._mask_id])
            (shown,) = draw.choices([[self._mask_id], [stranger], own], request.hide)
            if len(shown) != 1:
                continue  # left in view, a word of several tokens has no one place to predict
            tokens += encode(previous, word)
            decoy = stranger if shown == [stranger] != own else None
            blanks.append(_Blank(word, len(tokens), spaced, decoy))
            tokens += shown
            previous = word
        return tokens + encode(previous, len(self._words)), blanks

    def _encode_between(self, first: int, last: int) -> list[int]:
        text, tokenizer = self._between(first, last), self._model.tokenizer
        if first < 0:
            return tokenizer.encode(as_read(self._lead + text).rstrip(" "))
        return tokenizer.encode_after("a", as_read(text).rstrip(" "))

    def _choose(self, registers: list[Tensor], blank: _Blank, key: str) -> int:
        allowed = self._vocabulary.allowed(blank.spaced)
        if blank.decoy is not None:
            allowed = allowed.clone()
            allowed[blank.decoy] = False  # the model tends to believe a word that it can see
        return self._request.policy.choose(registers, key, allowed=allowed)
