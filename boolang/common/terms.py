"""The terms that source and bytecode share: parameters, roles, directives, weights and ops."""

import math
import re
from dataclasses import dataclass
from enum import Enum

from .display import brief, listed
from .errors import OptionError
from .limits import MAX_LAST, MAX_WEIGHT

NAME = re.compile(r"[^\W\d]\w*")
NUMBER = r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
PARAM = rf"\\\({NAME.pattern}\)"
ROLES = ("system", "user", "assistant")


@dataclass(frozen=True, slots=True)
class Param:
    """A hole that is filled when the program runs."""

    name: str

    def __str__(self) -> str:
        return f"\\({self.name})"


@dataclass(frozen=True, slots=True)
class Role:
    """The start of a chat message."""

    name: str
    details: str | None = None  # the JSON of a caller's other keys; never in source or bytecode

    def __str__(self) -> str:
        return f"\\@{self.name}"


@dataclass(frozen=True, slots=True)
class UseModel:
    """The variant runs on the model of this name."""

    name: str

    def __str__(self) -> str:
        return f"\\[model {self.name}]"


@dataclass(frozen=True, slots=True)
class Last:
    """The variant sees only its last tokens."""

    count: int | Param

    def __str__(self) -> str:
        return f"\\[last {self.count}]"


@dataclass(frozen=True, slots=True)
class Judge:
    """The variant is scored by the classifier of this name."""

    name: str
    label: str

    def __str__(self) -> str:
        return f"\\[judge {self.name} {self.label}]"


Directive = UseModel | Last | Judge
Part = str | Param | Role | Directive
Weight = float | Param


class Op(Enum):
    """An opcode, under its name in bytecode files. N(x) is x normalised, and o the overlap."""

    OR = "or"  # a + b
    AND = "and"  # a · b
    NOT = "not"  # a / √b
    MIX = "mix"  # an OR of weighted negatives, which hands the larger weight on to the NOT
    DIVIDE = "divide"  # a NOT whose right weight is the exponent itself: a / b^p
    AUTO = "auto"  # a NOT whose weight is the divergence of a and b, at each step
    PA_OR = "promptarray.or"  # N(a + b − o·N(a·b)), floored at 0
    PA_AND = "promptarray.and"  # N(a · b)
    PA_NOT = "promptarray.not"  # N(a² / b)
    PA_EXCEPT = "promptarray.except"  # N(a · (1 − b / max b))
    PA_DIVIDE = "promptarray.divide"  # N(a / b)

    @property
    def symbol(self) -> str:
        return _SYMBOLS[self]


DIALECTS: dict[str, dict[str, Op]] = {
    "boolang": {"|": Op.OR, "&": Op.AND, "~": Op.NOT},
    "promptarray": {
        "|": Op.PA_OR,
        "&": Op.PA_AND,
        "~": Op.PA_NOT,
        "^": Op.PA_EXCEPT,
        "/": Op.PA_DIVIDE,
    },
}
DEFAULT_DIALECT = "boolang"
NEGATING = frozenset({Op.NOT, Op.PA_NOT, Op.PA_EXCEPT, Op.PA_DIVIDE})
_SYMBOLS = {op: symbol for ops in DIALECTS.values() for symbol, op in ops.items()}
_SYMBOLS |= {Op.MIX: "|", Op.DIVIDE: "~", Op.AUTO: "~"}


def special_characters(dialect: str = DEFAULT_DIALECT) -> str:
    """The characters that need a backslash to be text."""
    return "\\{}" + "".join(DIALECTS[dialect])


def number_in(text: str) -> float:
    """A parameter's value as a number, or NaN."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def is_weight(number: float) -> bool:
    return 0 <= number <= MAX_WEIGHT and math.isfinite(number)


def is_token_count(number: float) -> bool:
    return 1 <= number <= MAX_LAST and number == int(number)


def is_label(text: str) -> bool:
    """Whether `\\[judge NAME LABEL]` can hold this label."""
    return text == text.strip() != "" and text.isprintable() and not set(text) & set("\\]")


def check_dialect(dialect: object) -> None:
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        raise OptionError(f"dialect must be {listed(DIALECTS, 'or')}, not {brief(dialect)}")
