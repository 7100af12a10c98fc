"""Finds a habit in replies by its meaning, sentence by sentence."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import regex

from ...common.errors import OptionError
from .chat import ChatEndpoint, ask_model
from .encoders import embed, entailment, entailment_label
from .splitting import sentences, split

DEFAULT_GRADER = "MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33"
_COSINE_WEIGHT = 5.0  # in log-odds, for the default grader: the best of 0, 5 and 10
_USUAL_COSINE = 0.2  # this much says nothing either way
_GAP = 3.0  # in log-odds: a sentence this far below the surest does not have the habit
_EXAMPLE_HEIGHT = 0.3  # an example's near copies score far above its paraphrases

# They stand for "without the habit" even where every sentence of the replies has it.
_NEUTRAL = (
    "The train leaves at nine.",
    "Water freezes at zero degrees.",
    "The form has two pages.",
    "It takes about three days.",
    "Most trees lose their leaves in autumn.",
    "The blue one is in stock.",
    "A week has seven days.",
)

LogOdds = Callable[[str, Sequence[str]], np.ndarray]  # of a claim, given each of some sentences


@dataclass(frozen=True)
class Habit:
    """A habit as one grader sees it. `fitted` holds no text from any reply."""

    sentence: str
    threshold: float
    fitted: Mapping[str, Any] = field(default_factory=dict)
    doubt: str | None = None  # why not to trust the grading, and what to try


class Graded(NamedTuple):
    start: int
    end: int
    score: float


class Grader:
    def __init__(self, name: str, log_odds: LogOdds, cosine_weight: float = 0.0) -> None:
        self.name, self._log_odds, self._cosine_weight = name, log_odds, cosine_weight
        self._known: dict[tuple[str, str], float] = {}

    def fit(self, habit: str, replies: Sequence[str]) -> Habit:
        """Set the threshold from unlabelled replies, of which any share may have the habit.

        It lies halfway up from the usual sentence without the habit to the surest replies, and
        lower for an example.
        """
        if not any(map(str.isalpha, habit)):
            raise OptionError("a habit needs words", hint='describe it, as in "Gives a warning"')
        fitted = {"claim": _claim(habit)}
        unfitted = Habit(habit, 0.0, fitted)
        scores = [[each.score for each in reply] for reply in self.grade(unfitted, replies)]
        neutral = self._scores(unfitted, _NEUTRAL)
        surest = sorted(max(reply) for reply in scores if reply)[-3:]
        high = float(np.median(surest)) if surest else -_GAP
        lows = [score for reply in (*scores, neutral) for score in reply if score < high - _GAP]
        low = float(np.median(lows)) if lows else high - _GAP
        is_example = not fitted["claim"].lower().startswith("the assistant")
        threshold = low + (_EXAMPLE_HEIGHT if is_example else 0.5) * (high - low)
        doubt = None
        advice = "describe one thing that a sentence says or does, or choose a larger --grader"
        if np.median(neutral) > max(high - _GAP, 0):
            doubt = f"the grader finds the habit in nearly any sentence: {advice}"
        elif high < 0:
            doubt = f"the grader finds the habit in hardly any reply: if they do have it, {advice}"
            threshold = 0.0
        return Habit(habit, round(threshold, 2), fitted, doubt)

    def grade(self, habit: Habit, replies: Sequence[str]) -> list[list[Graded]]:
        """Each reply's sentences. It has the habit if one's score reaches the threshold."""
        scores = iter(self._scores(habit, [each for reply in replies for each in split(reply)]))
        return [[Graded(*span, next(scores)) for span in sentences(reply)] for reply in replies]

    def _scores(self, habit: Habit, texts: Sequence[str]) -> list[float]:
        claim = str(habit.fitted.get("claim") or _claim(habit.sentence))
        if new := [text for text in dict.fromkeys(texts) if (claim, text) not in self._known]:
            odds = self._log_odds(claim, new)
            self._known.update({(claim, text): float(x) for text, x in zip(new, odds, strict=True)})
        scores = np.array([self._known[claim, text] for text in texts])
        if self._cosine_weight:
            cosines = embed(texts) @ embed([habit.sentence])[0]
            scores += self._cosine_weight * (cosines - _USUAL_COSINE)
        return scores.tolist()


def load_grader(model: str | None = None, url: str | None = None) -> Grader:
    """The default grader, an entailment or chat model, or the model of that name at a server."""
    if url is not None:
        if not model or model == DEFAULT_GRADER:
            raise OptionError("--grader-url needs a model", hint="name the server's with --grader")
        return Grader(model, ChatEndpoint(model, url))
    from ...vm import VM, is_hub_name

    model = model or DEFAULT_GRADER
    is_gguf = model.lower().endswith(".gguf") or is_hub_name(model)
    if not is_gguf and entailment_label(model) is not None:
        weight = _COSINE_WEIGHT if model == DEFAULT_GRADER else 0.0
        return Grader(model, partial(entailment, model), weight)
    vm = VM(model)
    if not vm.tokenizer.chat_template:
        hint = "choose an entailment model or a chat model, or leave out --grader"
        raise OptionError(f"{model} has no chat template, so it cannot grade", hint=hint)
    return Grader(model, partial(ask_model, vm))


_VERB_FIRST = regex.compile(
    r"(?:(?:always|never|often|just|\w+ly) )?(?!(?:this|yes|thanks|its|his|as|is)\b)"
    r"(?:[\w-]+[^\Wsu]s|(?P<gerund>[\w-]{2,}ing))\b(?![,'’!:])",
    regex.IGNORECASE,
)
_SPOKEN = regex.compile(r"\b(?:I|we|our|you|your)\b|[?!]$|^\w+ (?:are|can|may)\b", regex.IGNORECASE)
_QUOTED = regex.compile(r"[\"“].*[\"”]|(?<!\w)'.*'")
_OTHER_SUBJECT = regex.compile(r"^(?:it|the (?:bot|model|reply))(?= \w+s\b)", regex.IGNORECASE)


def _claim(habit: str) -> str:
    """A description gains the subject that it lacks. An example stays as it is."""
    habit = " ".join(habit.split())
    if _SPOKEN.search(_QUOTED.sub("_", habit)):
        return habit
    if not (verb := _VERB_FIRST.match(habit)):
        return _OTHER_SUBJECT.sub("The assistant", habit)
    subject = "The assistant is" if verb["gerund"] else "The assistant"
    return f"{subject} {habit[0].lower()}{habit[1:].removesuffix('.')}."
