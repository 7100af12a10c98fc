"""Accuracy against the setting or against its cost, beside the held-out result."""

import math
from collections.abc import Iterator
from itertools import chain, cycle, repeat
from pathlib import Path
from typing import Any

from ..common.errors import require
from ..common.files import replacing_bytes
from .grid import Grid, describe, is_numeric, shown
from .result import Tuning

Curves = dict[str, list[float]]

_GREY, _BLUE, _ORANGE = "#8a929c", "#2f6fc0", "#d9822b"
_MOST_CURVES = 10  # as many as there are colours; the best are drawn


def curves(grid: Grid, tuning: Tuning) -> tuple[str, Curves]:
    """The name to run along, and the accuracies along it for each setting of the other names."""
    along = max(grid.axes, key=lambda name: (is_numeric(grid.axes[name]), len(grid.axes[name])))
    found: dict[str, tuple[str, list[float]]] = {}
    for setting, accuracy in tuning.trials:
        others = {name: value for name, value in setting.items() if name != along}
        found.setdefault(repr(others), (describe(others), []))[1].append(accuracy)
    labelled: Curves = {}
    for label, accuracies in found.values():
        while label in labelled:  # two long wordings may be shown alike
            label += "'"
        labelled[label] = accuracies
    return along, labelled


def plot_tuning(grid: Grid, tuning: Tuning, path: Path) -> None:
    size = (9 if grid.axes else 3.5, 4)
    figure = require("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    if grid.axes:
        choosing, held_out = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
        _draw_curves(choosing, grid, tuning)
    else:
        choosing = held_out = figure.subplots()
    sides = [(tuning.plain_accuracy, tuning.plain_interval), (tuning.accuracy, tuning.interval)]
    sides += [(rival.accuracy, rival.interval) for rival in tuning.rivals]
    for place, ((accuracy, interval), colour) in enumerate(zip(sides, _colours(), strict=False)):
        held_out.plot([place] * 2, [100 * end for end in interval], color=colour)
        held_out.plot(place, 100 * accuracy, "o", color=colour)
    names = ["plain", "chosen" if grid.axes else "program", *(each.name for each in tuning.rivals)]
    held_out.set_xticks(range(len(names)), names, parse_math=False)
    held_out.set(xlim=(-0.6, len(names) - 0.4), xlabel=f"95% intervals; p = {tuning.p:.2g}")
    held_out.set_title(f"{tuning.rows:,} {'held-out ' * bool(grid.axes)}rows", fontsize=10)
    choosing.set_ylabel(f"{tuning.comparison.measure}, %")
    _save(figure, path)


def plot_costs(max_cost: float | None, tuning: Tuning, path: Path) -> None:
    """Effect against cost: each setting on the validation rows, and then the held-out sides."""
    tried = tuning.validation
    size = (10 if tried else 5.5, 4)
    figure = require("matplotlib.figure", "plot").Figure(size, dpi=110, layout="constrained")
    *others, held_out = figure.subplots(1, 1 + bool(tried), sharey=True, squeeze=False)[0]
    for panel in others:
        for setting, figures in tried:
            is_best, point = (
                setting == tuning.best,
                (figures.added_cost or 0, 100 * figures.accuracy),
            )
            panel.plot(*point, "*" if is_best else "o", color=_BLUE, ms=14 if is_best else 5)
            short = {name: v for name, v in setting.items() if not isinstance(v, str)}
            if is_best or len(tried) <= _MOST_CURVES:
                _label(panel, describe(short or setting), point)
        panel.plot(0, 100 * (tuning.choosing_plain_accuracy or 0), "o", color=_GREY)
        _label(panel, "plain", (0, 100 * (tuning.choosing_plain_accuracy or 0)))
        panel.set_title(f"{tuning.choosing_rows:,} validation rows", fontsize=10)
    names = list(tuning.comparison.figures)
    intervals = map(tuning.comparison.interval, names)
    # Sides often tie, so each has a hollow marker of its own, which hides no other.
    sides = zip(
        names,
        tuning.comparison.figures.values(),
        intervals,
        _colours(),
        cycle("os^vD<>"),
        strict=False,
    )
    for name, figures, interval, colour, marker in sides:
        added, accuracy = figures.added_cost or 0, 100 * figures.accuracy
        held_out.plot([added] * 2, [100 * end for end in interval], color=colour, linewidth=1)
        held_out.plot(added, accuracy, marker, color=colour, fillstyle="none", ms=9, label=name)
    for text in held_out.legend(fontsize=8, frameon=False).get_texts():
        text.set_parse_math(False)
    held_out.set_title(f"{tuning.rows:,} {'held-out ' * bool(tried)}rows", fontsize=10)
    for panel in figure.axes:
        panel.set_xlabel("cost over the plain prompt's, in nats a token")
        panel.margins(x=0.15)
        if max_cost is not None and math.isfinite(max_cost):
            panel.axvline(max_cost, ls="--", color=_GREY)
    figure.axes[0].set_ylabel(f"{tuning.comparison.measure}, %")
    _save(figure, path)


def _colours() -> Iterator[str]:
    return chain([_GREY, _BLUE], repeat(_ORANGE))


def _label(panel: Any, text: str, point: tuple[float, float]) -> None:
    panel.annotate(text, point, (5, -11), textcoords="offset points", size=8, parse_math=False)


def _save(figure: Any, path: Path) -> None:
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    with replacing_bytes(path) as file:
        figure.savefig(file, format=path.suffix[1:] or None)


def _draw_curves(panel: Any, grid: Grid, tuning: Tuning) -> None:
    along, found = curves(grid, tuning)
    values = grid.axes[along]
    places = values if is_numeric(values) else list(range(len(values)))
    if not is_numeric(values):
        panel.set_xticks(
            places, list(map(shown, values)), parse_math=False, rotation=15, ha="right"
        )
    ranked = sorted(found, key=lambda label: -max(found[label]))
    for label in ranked[:_MOST_CURVES]:
        points = sorted(zip(places, (100 * each for each in found[label]), strict=True))
        panel.plot(*zip(*points, strict=True), ".-" if is_numeric(values) else "o", label=label)
    panel.axhline(100 * (tuning.choosing_plain_accuracy or 0), ls="--", color=_GREY, label="plain")
    top = (places[values.index(tuning.best[along])], 100 * max(found[ranked[0]]))
    panel.plot(*top, "*", color="black", markersize=12, label="chosen")
    for text in panel.legend(fontsize=8, frameon=False).get_texts():
        text.set_parse_math(False)
    left_out = f"; the best {_MOST_CURVES} of {len(found)} curves" * (len(found) > _MOST_CURVES)
    panel.set_title(f"{tuning.choosing_rows:,} validation rows{left_out}", fontsize=10)
    panel.set_xlabel(along)
