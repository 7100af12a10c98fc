"""Bytecode plus parameter values: each variant's text and directives, and the warnings on them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import NamedTuple

from ..common.display import excerpt, listed
from ..common.errors import BoolangWarning, OptionError
from ..common.limits import (
    MAX_DIGITS,
    MAX_LAST,
    byte_size,
    check_text_size,
    has_too_many_digits,
)
from ..common.terms import (
    Judge,
    Last,
    Op,
    Param,
    Role,
    UseModel,
    is_token_count,
    number_in,
)
from .instructions import Load, load_size
from .steps import Step, combined_sharpness

Params = Mapping[str, str | int | float]

SYSTEM = Param("system")


class Segment(NamedTuple):
    text: str
    literal: bool  # a parameter's value, in which a special token's spelling stays text


class Message(NamedTuple):
    role: str | None  # None for a variant that is not a chat
    segments: tuple[Segment, ...]
    details: str | None = None  # its Role's

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)


Variant = tuple[Message, ...]


class Directives(NamedTuple):
    """What a variant's directives say, with parameters filled in."""

    model: str | None = None
    last: int | None = None
    judge: Judge | None = None


@dataclass(frozen=True)
class Binding:
    variants: tuple[Variant, ...]
    steps: tuple[Step, ...]
    directives: tuple[Directives, ...]

    @cached_property
    def sharpness(self) -> float:
        """The power to which the program raises a distribution that all its variants agree on."""
        results = [result for *_, result in self._sharpnesses()]
        return results[-1] if results else 1.0

    def _sharpnesses(self) -> Iterator[tuple[Step, float, float, float]]:
        """Each step, with the sharpness of its two sides and of its result."""
        registers = [0.0 if directives.judge else 1.0 for directives in self.directives]
        for step in self.steps:
            a, b = registers[step.left], registers[step.right]
            registers[step.left] = combined_sharpness(step, a, b)
            yield step, a, b, registers[step.left]

    def warnings(
        self, chat: bool = False, *, samples: bool = True, balance: bool | None = None
    ) -> list[BoolangWarning]:
        """`samples` says that the result will be calibrated, and `balance` is the option."""
        return self.warnings_about_ops(samples, balance) + self._text_warnings(chat)

    def warnings_about_ops(self, samples: bool, balance: bool | None) -> list[BoolangWarning]:
        found = []
        if samples and self._cancels_itself():
            message = "the expression cancels itself, so its samples are not calibrated"
            hint = "the right of ~ outweighs the left: use | for & there, or a smaller weight"
            found.append(BoolangWarning(message, hint=hint))
        if balance is None:
            found += self._uneven_alternatives()[:1]
        return found

    def _cancels_itself(self) -> bool:
        return self.sharpness <= 0 or any(
            (step.balance_left and step.left_weight and a <= 0)
            or (step.balance_right and step.right_weight and b <= 0)
            for step, a, b, _ in self._sharpnesses()
        )

    def _uneven_alternatives(self) -> list[BoolangWarning]:
        found = []
        for index, (step, a, b, _) in enumerate(self._sharpnesses()):
            is_mix = step.op is Op.OR and step.left_weight and step.right_weight
            if is_mix and not (math.isclose(a, b) or step.balance_left or step.balance_right):
                message = (
                    f"the | of op {index} is not an even mix: its sides have sharpness {a:.2g} and "
                    f"{b:.2g}, so the {'left' if a < b else 'right'} one tends to drown the other"
                )
                hint = "set balance to even them (--balance), or --no-balance to keep them so"
                found.append(BoolangWarning(message, hint=hint))
        return found

    def _text_warnings(self, chat: bool) -> list[BoolangWarning]:
        found = []
        prompts = {i: v for i, v in enumerate(self.variants) if not self.directives[i].judge}
        roleless = [register for register, variant in prompts.items() if variant[0].role is None]
        if 0 < len(roleless) < len(prompts):
            chat = True
            message = f"variant {roleless[0]} has no role, so it is sent as a lone user message"
            found.append(BoolangWarning(message, hint="braces keep an operator inside its message"))
        for register, variant in prompts.items():
            last = variant[-1]
            is_continued = last.role == "assistant" or (last.role is None and not chat)
            if is_continued and last.text.endswith(" "):
                message = f"variant {register} ends in a space: {excerpt(last.text)}"
                hint = "remove it; most tokenizers put the space before the next word"
                found.append(BoolangWarning(message, hint=hint))
                break
        return found


def parameter_values(names: Sequence[str], given: Params) -> dict[str, str]:
    """The text of each named parameter. All that are missing are named in one error."""
    if missing := [name for name in names if given.get(name) is None]:
        raise OptionError(
            f"no value for the parameter{'s' * (len(missing) > 1)} {listed(missing)}",
            hint="give --system FILE, or a system message"
            if missing[0] == SYSTEM.name
            else f"give --set {missing[0]}=VALUE, or params= in Python",
        )
    for name in names:
        if isinstance(given[name], bool) or not isinstance(given[name], str | Real):
            kind = type(given[name]).__name__
            raise OptionError(f"the parameter {name} must be text or a number, not {kind}")
        if has_too_many_digits(given[name]):
            message = f"the parameter {name} is longer than the limit of {MAX_DIGITS:,} digits"
            raise OptionError(message, hint="give it as text")
    return {name: str(given[name]) for name in names}


def fill_loads(loads: Sequence[Load], values: Mapping[str, str]) -> tuple[Variant, ...]:
    sizes = {name: byte_size(value) for name, value in values.items()}
    parts = (part for load in loads for part in load)
    check_text_size(sum(sizes[p.name] if isinstance(p, Param) else load_size([p]) for p in parts))
    return tuple(_fill(load, values) for load in loads)


def system_hole(side: str) -> Param:
    """What takes the place of `\\(system)` when a caller's system message fills it."""
    return Param(f"{side} {SYSTEM.name}")


def _fill(load: Load, values: Mapping[str, str]) -> Variant:
    messages: list[tuple[Role | None, list[str | Param]]] = [(None, [])]
    for part in load:
        if isinstance(part, Role):
            messages.append((part, []))
        elif isinstance(part, str | Param):
            messages[-1][1].append(part)
    messages = messages[1:] or messages
    kept = [message for message in messages if not _is_absent_system(*message, values)]
    return tuple(_message(role, parts, values) for role, parts in kept or messages)


def _is_absent_system(
    role: Role | None, parts: list[str | Param], values: Mapping[str, str]
) -> bool:
    """An empty `\\(system)` alone is no message, so that the template's own default applies."""
    match role, parts:
        case Role("system"), [Param(name)]:
            return name.split()[-1] == SYSTEM.name and not values[name]
    return False


def _message(role: Role | None, parts: list[str | Param], values: Mapping[str, str]) -> Message:
    segments = tuple(
        Segment(values[part.name], True) if isinstance(part, Param) else Segment(part, False)
        for part in parts
    )
    return Message(role.name, segments, role.details) if role else Message(None, segments)


def fill_directives(loads: Sequence[Load], values: Mapping[str, str]) -> tuple[Directives, ...]:
    return tuple(_directives(load, values) for load in loads)


def _directives(load: Load, values: Mapping[str, str]) -> Directives:
    model = last = judge = None
    for part in load:
        if isinstance(part, UseModel):
            model = part.name
        elif isinstance(part, Last):
            last = _token_count(part.count, values)
        elif isinstance(part, Judge):
            judge = part
    return Directives(model, last, judge)


def _token_count(count: int | Param, values: Mapping[str, str]) -> int:
    if not isinstance(count, Param):
        return count
    if not is_token_count(number := number_in(values[count.name])):
        raise OptionError(
            f"the parameter {count.name} counts tokens, so it must be a whole number from 1 to "
            f"{MAX_LAST:,}, not {excerpt(values[count.name])}"
        )
    return int(number)


def variant_text(variant: Variant) -> str:
    """A variant for people to read: a chat has each role before its message."""
    return "\n".join(
        f"{Role(message.role)} {message.text}" if message.role else message.text
        for message in variant
    )
