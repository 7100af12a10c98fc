"""A comparison as one HTML page that needs no network."""

from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from ..common.display import printable
from ..common.files import write_file
from .comparison import Comparison
from .scorer import Outcome


def write_page(
    path: Path, comparison: Comparison, subject: str, verdict: str, source: str | None
) -> None:
    """`subject` names the candidate that the verdict is on."""
    import jinja2

    text = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"pieces": _pieces, "flaws": _flaws, "printable": printable}
    page = environment.from_string(text).render(
        comparison=comparison, subject=subject, verdict=verdict, source=source
    )
    write_file(path, page)


def _pieces(outcome: Outcome) -> Iterator[tuple[str, bool]]:
    """The reply in parts, each with whether it is marked."""
    text, done = outcome["answer"], 0
    for start, end in sorted(outcome.get("marked", ())):
        if end > done:
            yield text[done : max(start, done)], False
            yield text[max(start, done) : end], True
            done = end
    yield text[done:], False


def _flaws(outcome: Outcome) -> Sequence[str]:
    flaws = {
        "has the habit": any(outcome.get("habits", {}).values()),
        "has the words": outcome.get("found"),
        "does not answer": outcome.get("answering") is False,
        outcome.get("fault") or "": outcome.get("fault"),
    }
    named = [name for name, is_there in flaws.items() if is_there]
    return named or [f"scores {outcome['score']:.2g}"] * (outcome["score"] < 1)
