"""A picture of word counts, beside each program's fluency."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.errors import OptionError, require
from ..common.files import replacing_bytes
from .words import Count


def check_plot_path(path: Path) -> None:
    require("matplotlib", "plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise OptionError(f"a plot's name must end in .png, .svg or .pdf, not {path.name}")


def plot_counts(groups: Sequence[Sequence[Count]], path: Path) -> None:
    """One panel for each group of words, and one for fluency."""
    names = [count.program for count in groups[0]]
    size = (2.5 + 2.6 * (len(groups) + 1), 1.2 + 0.45 * len(names))
    figure = require("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    *panels, fluency = figure.subplots(1, len(groups) + 1, sharey=True)
    for panel, counts in zip(panels, groups, strict=True):
        rates = [100 * count.count / count.total for count in counts]
        _bars(panel, rates, ", ".join(counts[0].words), "% of samples, with 95% interval")
        lows, highs = zip(*([100 * end for end in count.interval] for count in counts), strict=True)
        panel.hlines(range(len(names)), lows, highs, color="black")
        panel.set_xlim(0, 1.6 * max(highs))
        for row, (count, high) in enumerate(zip(counts, highs, strict=True)):
            if count.p is not None:
                panel.text(high, row, f"  p = {count.p:.2g}", va="center", fontsize=8)
    _bars(
        fluency, [count.nll or 0 for count in groups[0]], "fluency", "NLL a token; lower is better"
    )
    panels[0].set_yticks(range(len(names)), names, parse_math=False)
    panels[0].invert_yaxis()
    with replacing_bytes(path) as file:
        figure.savefig(file, format=path.suffix[1:] or None)


def _bars(panel: Any, lengths: Sequence[float], title: str, unit: str) -> None:
    panel.barh(range(len(lengths)), lengths, 0.6, color=["#a8b0ba"] + ["#5b93d6"] * len(lengths))
    panel.set_title(title, fontsize=10, parse_math=False)
    panel.set_xlabel(unit, fontsize=8)
    panel.spines[["top", "right"]].set_visible(False)
