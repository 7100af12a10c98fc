"""The settings to try: every combination of some parameters' and options' values."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from numbers import Integral, Real
from typing import Any

from ..bytecode.binding import parameter_values
from ..bytecode.program import Program
from ..common.display import excerpt, listed
from ..common.errors import BoolangWarning, LimitError, OptionError, did_you_mean
from ..common.options import RULES, checked
from ..common.terms import Param
from ..runs.candidate import Candidate

MAX_SETTINGS = 1000  # among more, the best on a table of any usual size is the luckiest

Setting = dict[str, Any]


class Grid:
    def __init__(self, program: Program, values: Mapping[str, Iterable[Any]] | None) -> None:
        if not isinstance(values, Mapping | None):
            raise OptionError("grid must map each name to the values to try: {'w': [0, 1]}")
        self._program = program
        self._in_text = {p.name for load in program.loads for p in load if isinstance(p, Param)}
        self.axes: dict[str, list[Any]] = {}
        for given, tried in (values or {}).items():
            name = self._name(str(given))
            is_list = isinstance(tried, Iterable) and not isinstance(tried, str | bytes | Mapping)
            if not is_list or not (tried := [self._value(name, value) for value in tried]):
                raise OptionError(f"give a list of values to try for {name}")
            distinct = {json.dumps(value): value for value in self.axes.get(name, []) + tried}
            self.axes[name] = list(distinct.values())
        if (count := math.prod(map(len, self.axes.values()))) > MAX_SETTINGS:
            message = f"that is {count:,} settings, past the limit of {MAX_SETTINGS:,}"
            raise LimitError(message, hint="try a coarse grid, and then a fine one near its best")
        combinations = product(*self.axes.values())
        self.settings = [dict(zip(self.axes, each, strict=True)) for each in combinations]

    def _name(self, name: str) -> str:
        parameters, option = self._program.parameters, name.replace("-", "_")
        if name in parameters:
            return name
        if option in ("seed", "n"):
            raise OptionError(f"{name} cannot be tuned", hint="a lucky draw is no gain")
        if option not in RULES:
            known = f"its parameters are {listed(parameters)}" if parameters else None
            raise OptionError(
                f"{name:.60} is neither a parameter of the program nor an option",
                hint=did_you_mean(name, [*parameters, *RULES]) or known,
            )
        return option

    def _value(self, name: str, value: Any) -> Any:
        """The value in its own type, whether it came as that or as text."""
        if name in self._program.parameters:
            text = parameter_values([name], {name: value})[name]
            if isinstance(value, str):
                return value if name in self._in_text else _number(text.strip())
            return int(value) if isinstance(value, Integral) else _number(text)
        rule = RULES[name]
        if isinstance(value, str) and (rule.words or rule.kind in (bool, int, float)):
            word = value.strip().lower()
            value = {"true": True, "false": False, "none": None}.get(word, _number(word))
        elif isinstance(value, str) and rule.kind is dict:
            value = _table(value)
        return None if name == "per" and value is None else checked(name, value)

    def split(self, setting: Setting) -> tuple[Setting, Setting]:
        """The setting's parameters, and its options."""
        params = {name: v for name, v in setting.items() if name in self._program.parameters}
        return params, {name: v for name, v in setting.items() if name not in params}

    def candidate(self, program: Candidate, setting: Setting) -> Candidate:
        params, options = self.split(setting)
        unset = [name for name, value in options.items() if value is None]
        program = program.with_options(**options).without(*unset)
        return replace(program, name=describe(setting) or program.name, fixed=params)

    def edge_warnings(self, best: Setting) -> list[BoolangWarning]:
        found = []
        for name, values in self.axes.items():
            # Nothing lies below 0.
            if is_numeric(values) and best[name] != 0 and best[name] in (min(values), max(values)):
                side = "higher" if best[name] == max(values) else "lower"
                message = f"the best {name}, {shown(best[name])}, is at the edge of what was tried"
                found.append(BoolangWarning(message, hint=f"a {side} {name} may be better still"))
        return found


def _number(text: str) -> int | float | str:
    for kind in int, float:
        try:
            return kind(text)
        except ValueError:
            continue
    return text


def _table(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def is_numeric(values: list[Any]) -> bool:
    return len(values) > 1 and all(isinstance(v, Real) and not isinstance(v, bool) for v in values)


def shown(value: Any) -> str:
    if isinstance(value, str):
        return value if value.isidentifier() else excerpt(value)
    if isinstance(value, float):
        return f"{value:g}"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def describe(setting: Setting) -> str:
    return " ".join(f"{name}={shown(value)}" for name, value in setting.items())
