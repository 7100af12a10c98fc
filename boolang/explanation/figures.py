"""How a record writes a probability and a change: two digits, and seldom an exponent."""

import math

from ..common.display import percent

NO_CHANGE = 1.005


def chance(probability: float) -> str:
    """As `percent`, with room for more zeros: steering often lifts a token from next to nothing."""
    if not 1e-9 <= probability < 1e-5:
        return percent(probability)
    exponent = int(f"{probability * 100:.1e}".partition("e")[2])
    return f"{probability * 100:.{1 - exponent}f}%"


def size(factor: float) -> float:
    """How large a change is, whichever way it goes."""
    return max(factor, 1 / factor) if factor else math.inf


def multiple(factor: float) -> str:
    """A change's size. More digits than its two probabilities have would seem not to follow."""
    if (value := size(factor)) >= 1e9:
        return f"{value:.0e}" if value < math.inf else "∞"
    if value >= 9.95:
        return f"{float(f'{value:.2g}'):,.0f}"
    return f"{value:.1f}" if value >= 1.095 else f"{value:.2f}"


def times(factor: float) -> str:
    """A change for a table: ×16, or ÷2.5."""
    if size(factor) < NO_CHANGE:
        return "×1"
    return ("×" if factor > 1 else "÷") + multiple(factor)


def share(part: float) -> str:
    """It is 100% only where the others have nothing."""
    return "over 99%" if 0.995 <= part < 1 else percent(part)
