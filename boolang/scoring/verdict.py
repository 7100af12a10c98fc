"""A comparison in words."""

from .comparison import PLAIN, Comparison


def against_plain(comparison: Comparison, name: str, bans_words: bool = False) -> str:
    """`bans_words` says that the candidate bans the very words that are counted."""
    gain, figures = comparison.gain(name), comparison.figures[name]
    if not gain.is_real:
        line = f"No real gain is shown: {gain} could be chance."
    elif gain.size < 0:
        line = f"It does harm: {gain}."
    elif bans_words and not _gains_without_words(comparison, name):
        line = (
            f"The counted words are gone, as they must be under a ban: {gain}. That does not show "
            "that the habit is: describe it to --habit, which finds it in other words."
        )
    else:
        line = f"The gain is real: {gain}."
    if figures.added_cost is not None:
        return f"{line} It costs {figures.added_cost:+.2f} nats a token."
    return line + " Its cost is unknown." * (figures.length is not None)


def _gains_without_words(comparison: Comparison, name: str) -> bool:
    gain = comparison.gain(name, PLAIN, "score_without_words")
    return gain.is_real and gain.size > 0


def against_rival(comparison: Comparison, name: str, rival: str, command: str) -> str:
    gain, figures = comparison.gain(name, rival), comparison.figures[rival]
    if gain.is_real and gain.size > 0:
        return f"It beats {rival}: {gain}."
    if gain.is_real:
        line = f"But {rival} is better: the program has {gain}."
    elif gain.size > 0:
        line = f"But {rival} may be as good: {gain} could be chance."
    else:
        cost = "" if figures.added_cost is None else f" and {figures.added_cost:+.2f} nats a token"
        line = f"But {rival} is as good, at {figures.accuracy:.1%}{cost}."
    if rival == "banned" and not figures.habits:
        line += " A ban wins on these words by construction, so read its replies."
    return f"{line} To use it:\n  {command}" if command else line
