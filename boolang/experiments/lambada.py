"""LAMBADA: predict a passage's last word, which only the whole passage gives away."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, NamedTuple

from ..bytecode.program import Program
from ..common.display import listed
from ..common.errors import BoolangError, ModelError, OptionError, require
from ..compiler import compile_source
from .groups import run_groups, succeeded

if TYPE_CHECKING:
    from torch import Tensor

    from ..vm import VM, GenerationJob

MODES = ("token", "word")
PARAMETERS = ("context", "sentence", "phrase", "word")


class Formula(NamedTuple):
    source: str
    published: tuple[float, float]  # GPT-2 small's accuracy in each mode, by Jeffrey M. Binder

    @property
    def program(self) -> Program:
        return compile_source(self.source).program


FORMULAS = {
    "baseline": Formula(r"\(context)", (48.03, 34.10)),
    "blank": Formula(r"\(context)~", (58.63, 45.33)),
    "word": Formula(r"\(context)~[...]\(word)", (62.37, 50.73)),
    "phrase": Formula(r"\(context)~[...]\(phrase)", (65.61, 54.98)),
    "sentence": Formula(r"\(context)~[...]\(sentence)", (67.71, 58.16)),
    "sentence-or-word": Formula(r"\(context)~[...]{\(sentence)|\(word)}", (67.81, 58.33)),
    "sentence-or-phrase": Formula(r"\(context)~[...]{\(sentence)|\(phrase)}", (67.81, 58.24)),
}

_WORD_TOKEN = re.compile(r" ?[A-Za-z']+")
_PHRASE_END = re.compile(r'[,.:;?!"“”]')
_PLAIN_PUNCTUATION = str.maketrans("\n“”‘’", " \"\"''")
_LONGEST_WORD = 10  # tokens


class Condition(NamedTuple):
    program: Program
    mode: str


class Question(NamedTuple):
    params: dict[str, str]
    answer: str


def check_program(program: Program) -> None:
    known = {*PARAMETERS, *program.header.params}
    if unknown := [name for name in program.parameters if name not in known]:
        message = f"LAMBADA has no value for {listed(unknown)}"
        raise OptionError(message, hint=f"it fills {listed(PARAMETERS)}")


def last_parts(context: str) -> dict[str, str]:
    """The context, with its last sentence, phrase and word."""
    tokenize = require("nltk.tokenize", "eval")
    spans = tokenize.PunktSentenceTokenizer().span_tokenize(context.translate(_PLAIN_PUNCTUATION))
    return {
        "context": context,
        "sentence": context[max((start for start, _ in spans), default=0) :],
        "phrase": _PHRASE_END.split(context)[-1],
        "word": "".join(tokenize.NLTKWordTokenizer().tokenize(context)[-1:]),
    }


def ask(vm: "VM", passage: str, mode: str) -> Question:
    """The passage without its last token or word, which is the answer."""
    if mode == "token":
        size = len(vm.tokenizer.spell(vm.tokenizer.encode(passage)[-1]))
    else:
        size = len(passage.split()[-1]) + 1
    cut = len(passage) - size
    return Question(last_parts(passage[:cut]), passage[cut:])


def evaluate(
    vm: "VM", passages: Iterable[str], conditions: Sequence[Condition]
) -> Iterator[list[bool]]:
    """For each passage in order, whether each condition got it right.

    A passage's conditions run together, so its context is computed once.
    """
    for program, mode in conditions:
        check_program(program)
        if mode not in MODES:
            raise OptionError(f"mode must be {listed(MODES, 'or')}, not {mode!r}")
    rules = _WordRules(vm)

    def prepare(number: int, passage: str) -> tuple[list[str], list["GenerationJob"]]:
        questions = {
            mode: ask(vm, passage, mode) for mode in {condition.mode for condition in conditions}
        }
        try:
            jobs = [vm.prepare(p, questions[m].params, **rules.options(m)) for p, m in conditions]
        except BoolangError as error:
            raise type(error)(f"passage {number}: {error.message}", hint=error.hint) from None
        return [questions[condition.mode].answer for condition in conditions], jobs

    for answers, jobs in run_groups(vm, starmap(prepare, enumerate(passages, 1))):
        guesses = [succeeded(job).completions[0].text for job in jobs]
        yield [guess == answer for guess, answer in zip(guesses, answers, strict=True)]


class _WordRules:
    """The protocol's limits on which tokens a guess may have, as logits processors."""

    def __init__(self, vm: "VM") -> None:
        import torch

        def only(allowed: list[bool]) -> "Tensor":
            return torch.where(torch.tensor(allowed), 0, -math.inf)

        spellings = [vm.tokenizer.spell(token) for token in range(vm.tokenizer.size)]
        kinds = [(bool(_WORD_TOKEN.fullmatch(text)), text[:1] == " ") for text in spellings]
        self._first = {
            "token": only([is_word for is_word, _ in kinds]),
            "word": only([is_word and spaced for is_word, spaced in kinds]),
        }
        self._continues = [is_word and not spaced for is_word, spaced in kinds]
        self._end = only([token in vm.backend.eos_ids for token in range(len(kinds))])
        self._can_end = bool(vm.backend.eos_ids)

    def options(self, mode: str) -> dict[str, Any]:
        if mode == "word" and not self._can_end:
            raise ModelError("whole words need a model with an EOS token", hint="use --mode token")
        is_first = True

        def keep_to_one_word(input_ids: "Tensor", scores: "Tensor") -> "Tensor":
            nonlocal is_first
            if is_first:
                is_first = False
                return scores + self._first[mode][: scores.shape[1]].to(scores.device)
            if self._continues[int(scores.argmax())]:
                return scores
            return self._end[None, : scores.shape[1]].to(scores.device)

        return {
            "n": 1,
            "greedy": True,
            "max_tokens": 1 if mode == "token" else _LONGEST_WORD,
            "logits_processors": [keep_to_one_word],
        }
