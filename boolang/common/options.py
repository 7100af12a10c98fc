"""The options of a run. This one table defines arguments, flags, header keys and request fields."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from .display import brief, listed
from .errors import BoolangError, OptionError, did_you_mean
from .limits import has_too_many_digits

DEFAULT_MODEL = "openai-community/gpt2"
DTYPES = ("float32", "bfloat16", "float16", "int8", "int4")
MAX_SAMPLES = 1_000_000  # of one call, since all of its completions are returned together


class Rule(NamedTuple):
    """The values that an option takes. The kind `tuple` is a list of strings, `dict` a table."""

    kind: type
    description: str
    accepts: Callable[[Any], bool] = lambda value: True
    words: tuple[str, ...] = ()  # all of its values, if they are few


_FLAG = Rule(bool, "true or false")
_TEXT = Rule(str, "text")
_TEXTS = Rule(tuple, "text that is not empty, or a list of such", all)
_WORDS = Rule(tuple, "a word or a list of words", lambda words: all(map(str.strip, words)))
_INTEGER = Rule(int, "a whole number")
_COUNT = Rule(int, "a whole number, 0 or more", lambda value: value >= 0)
_SAMPLES = Rule(int, f"a whole number from 1 to {MAX_SAMPLES:,}", lambda n: 1 <= n <= MAX_SAMPLES)
_SHARE = Rule(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
_MASS = Rule(float, "a number above 0, up to 1", lambda value: 0 < value <= 1)
_SCALE = Rule(float, "a number, 0 or more", lambda value: 0 <= value < math.inf)
_FACTOR = Rule(float, "a number above 0", lambda value: 0 < value < math.inf)
_POSITIVE = Rule(int, "a whole number, 1 or more", lambda value: value >= 1)
_NUMBER = Rule(float, "a number", math.isfinite)
_TABLE = Rule(dict, "a table of JSON values")
_SCHEMA = Rule(dict, "a JSON schema, as a table or a pydantic class")
_BIASES = Rule(
    dict,
    "a table from token ids to numbers",
    lambda table: all(
        key.isdecimal() and len(key) < 10 and type(bias) in (int, float) and abs(bias) <= 1e30
        for key, bias in table.items()
    ),
)


def _one_of(*words: str) -> Rule:
    return Rule(str, listed(words, "or"), words.__contains__, words)


def _option(
    default: Any, rule: Rule, about: str, kind: str = "sampling", served: bool = True
) -> Any:
    """`kind` is what it shapes: the prompt, sampling or scoring. `served` makes a request field."""
    metadata = {"rule": rule, "about": about, "kind": kind, "served": served and kind != "scoring"}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    n: int = _option(1, _SAMPLES, "Number of samples.")
    max_tokens: int = _option(100, _COUNT, "Most tokens in a sample.")
    greedy: bool = _option(False, _FLAG, "Always take the likeliest token.")
    seed: int | None = _option(None, _INTEGER, "Make sampling repeatable.")
    temperature: float = _option(0.7, _SCALE, "Higher is more random; 0 is greedy.")
    top_k: int = _option(50, _COUNT, "Sample from this many tokens; 0 is all.")
    top_p: float = _option(0.95, _MASS, "Sample from the top tokens that hold this probability.")
    min_p: float = _option(0.0, _SHARE, "Drop tokens below this share of the top probability.")
    repetition_penalty: float = _option(1.0, _FACTOR, "Above 1, discourage tokens already written.")
    frequency_penalty: float = _option(0.0, _NUMBER, "Lower a token this much for each use so far.")
    presence_penalty: float = _option(0.0, _NUMBER, "Lower a token this much once it is used.")
    logit_bias: Mapping[str, float] | None = _option(None, _BIASES, "Add to these tokens' scores.")
    cutoff: float = _option(
        0.0, _SHARE, "Drop tokens below this share of the top probability without the negatives."
    )
    calibrate: bool = _option(True, _FLAG, "Give a temperature one meaning in every expression.")
    ban: tuple[str, ...] = _option((), _WORDS, "Never write this word; apolog* is a stem.")
    ban_regex: tuple[str, ...] = _option((), _TEXTS, "Take back each match of this pattern.")
    backtrack: bool = _option(True, _FLAG, "Take a banned phrase back whole, not its last token.")
    stop: tuple[str, ...] = _option((), _TEXTS, "End a sample before this text.")
    choices: tuple[str, ...] = _option((), _TEXTS, "Write one of these texts.")
    regex: str | None = _option(None, _TEXT, "Write a match of this pattern.")
    json_schema: Mapping[str, Any] | None = _option(None, _SCHEMA, "Write JSON of this schema.")
    speculate: bool | None = _option(
        None, _FLAG, "Check guessed tokens in one pass; on in float32."
    )
    rule: str = _option(
        "token", _one_of("token", "calibrated", "whole"), "The scoring rule.", "scoring"
    )
    per: str | None = _option(
        None, _one_of("token", "char"), "Divide a score by its length.", "scoring"
    )
    chat: bool = _option(
        False, _FLAG, "Treat a program without roles as the user's message.", "prompt", served=False
    )
    start_token: str | None = _option(
        None, _TEXT, "Start each variant with this token, or 'none'.", "prompt", served=False
    )
    template_args: Mapping[str, Any] | None = _option(
        None, _TABLE, "Values for the chat template.", "prompt", served=False
    )
    balance: bool | None = _option(None, _FLAG, "Make | an even mix, whatever its sides.", "prompt")
    judge_top_k: int = _option(
        32, _POSITIVE, "How many of the likeliest tokens a judge weighs.", "prompt"
    )
    overlap: float = _option(
        0.25,
        _SHARE,
        "How much | discounts agreement (promptarray dialect).",
        "prompt",
        served=False,
    )


def _names(*kinds: str) -> tuple[str, ...]:
    return tuple(option.name for option in fields(Options) if option.metadata["kind"] in kinds)


RULES: dict[str, Rule] = {option.name: option.metadata["rule"] for option in fields(Options)}

# The options that each kind of job uses. Any other has no effect on it.
PROMPT_OPTIONS = _names("prompt")
SCORING_OPTIONS = _names("prompt", "scoring")
GENERATION_OPTIONS = _names("prompt", "sampling")
SERVED_OPTIONS = tuple(option.name for option in fields(Options) if option.metadata["served"])
CONSTRAINTS = ("choices", "regex", "json_schema")
BANS = ("ban", "ban_regex")
SAMPLERS = ("temperature", "top_k", "top_p", "min_p")  # to give one is to ask for a random draw


def flag_name(name: str) -> str:
    return name.replace("_", "-")


@contextmanager
def about_option(name: str) -> Iterator[None]:
    """Mark the errors raised inside as this option's, so that the server can name the field."""
    try:
        yield
    except BoolangError as error:
        error._option = name
        raise


def checked(name: str, value: Any) -> Any:
    """The value in the option's own type, or an error that says what the option takes."""
    if name not in RULES:
        raise OptionError(f"unknown option {name}", hint=did_you_mean(name, RULES))
    rule = RULES[name]
    converted = _convert(value, rule.kind)
    if converted is None or not rule.accepts(converted):
        with about_option(name):
            raise OptionError(f"{flag_name(name)} must be {rule.description}, not {brief(value)}")
    return converted


def _convert(value: Any, kind: type) -> Any:
    if kind is tuple:
        texts = [value] if isinstance(value, str) else value
        is_list = isinstance(texts, list | tuple | set | frozenset)
        return tuple(texts) if is_list and all(isinstance(text, str) for text in texts) else None
    if kind is dict:
        return _as_table(value)
    if has_too_many_digits(value):
        return None
    if isinstance(value, bool):
        return value if kind is bool else None
    accepted: dict[type, type] = {int: Integral, float: Real}
    try:
        return kind(value) if isinstance(value, accepted.get(kind, kind)) else None
    except OverflowError:
        return None


def _as_table(value: Any) -> dict[str, Any] | None:
    """A copy made of JSON values alone, so that bytecode and batch output can hold it."""
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # a pydantic class
        value = value.model_json_schema()
    if not isinstance(value, Mapping):
        return None
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return None


def resolve_options(*layers: Mapping[str, Any]) -> Options:
    """The defaults, overridden by each layer in turn. A value of None overrides nothing.

    Bans add up, and a sampling option turns an earlier layer's `greedy` off.
    """
    settled: dict[str, Any] = {}
    for layer in layers:
        given = {name: checked(name, value) for name, value in layer.items() if value is not None}
        constraints = [flag_name(name) for name in CONSTRAINTS if given.get(name, ()) != ()]
        if len(constraints) > 1:
            raise OptionError(f"give one constraint at a time, not {listed(constraints)}")
        if constraints:
            settled = {name: value for name, value in settled.items() if name not in CONSTRAINTS}
        if "template_args" in given:
            given["template_args"] = settled.get("template_args", {}) | given["template_args"]
        for name in given.keys() & BANS:
            given[name] = tuple(dict.fromkeys((*settled.get(name, ()), *given[name])))
        if given.keys() & SAMPLERS:
            settled.pop("greedy", None)
        settled |= given
    return Options(**settled)
