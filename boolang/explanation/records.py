"""What the operators did at each token, as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ..common.display import excerpt


@dataclass(frozen=True)
class Shift:
    """A token that might have come here, with its calibrated probability before and after."""

    token_id: int
    token: str
    before: float
    after: float
    token_bytes: list[int]


@dataclass(frozen=True)
class OpRecord:
    """`left symbol= right`, at one token."""

    probability: float
    """The chosen token's, if the op's result were normalised."""
    shares: tuple[float, float] | None
    """For `|`: how much of that came from the left side and from the right."""
    left: int
    symbol: str
    right: int
    calibrated: float
    """The chosen token's probability, if the op's result were sampled from."""
    mass: tuple[float, float] | None
    """For `|`: each side's share of the result, over all tokens."""
    auto_weight: float | None


@dataclass(frozen=True)
class TakenBack:
    """Text that the sample wrote from here on, until a ban took it back."""

    text: str
    ban: str

    def __str__(self) -> str:
        return f"{excerpt(self.text)} by the ban {excerpt(self.ban)}"


@dataclass(frozen=True)
class TokenRecord:
    """Under a constraint, all but `probability` and its like in `ops` are among allowed tokens."""

    token_id: int
    token: str
    probability: float
    """Under the whole program, uncalibrated, as `VM.logprobs` gives it."""
    before: float
    after: float
    """The token's calibrated probability without the program's negatives, and with them."""
    plain: float
    """Its probability under the plain prompt, which is variant 0 but in a tuned program."""
    variants: list[float]
    """The token's probability under each variant, in register order."""
    ops: list[OpRecord]
    raised: list[Shift]
    lowered: list[Shift]
    """The tokens that the negatives moved most."""
    gained: list[Shift]
    lost: list[Shift]
    """The tokens that the whole program moved most: `before` is under the plain prompt."""
    token_bytes: list[int]
    """The token in UTF-8, which may be part of a character."""
    allowed: int | None
    """How many tokens the constraint allowed here."""
    is_reasoning: bool
    """Reasoning is not steered, so such a record has no ops."""
    taken_back: list[TakenBack] = field(default_factory=list)

    @property
    def boost(self) -> float:
        """How many times likelier the negatives made the token."""
        return self.after / self.before if self.before else 1.0

    @property
    def change(self) -> float:
        """How many times likelier the token is than under the plain prompt."""
        return ratio(self.plain, self.after)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def ratio(before: float, after: float) -> float:
    return after / before if before else math.inf if after else 1.0
