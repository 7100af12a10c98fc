"""Scores a reply by a classifier's probability of a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..bytecode.program import Program
from ..common.display import brief
from ..common.errors import OptionError
from ..common.terms import NAME, Judge, is_label
from ..runs.replies import Reply
from ..runs.workers import Worker
from .scorer import Case, Outcome


@dataclass(frozen=True)
class Wanted:
    judge: Judge
    naming: Program
    """It names the judge, which is then bound and loaded as any program's is."""
    worker: Worker

    def __call__(self, cases: Sequence[Case], replies: Sequence[Reply]) -> list[Outcome]:
        from ..vm import engine_of, judge_probabilities

        function = engine_of(self.worker.vm).load(self.naming)[1][self.judge.name]
        chances = judge_probabilities(function, self.judge, [reply.text for reply in replies])
        return [{"score": chance} for chance in chances.clamp(max=1).tolist()]


def wanted_labels(want: Any) -> tuple[Judge, ...]:
    """`want` maps judges' names to labels, or is one or more `NAME=LABEL`."""
    texts = [want] if isinstance(want, str) else want or ()
    if not isinstance(texts, Mapping | Sequence):
        raise OptionError(f"want must map a judge's name to a label, not {brief(want)}")
    pairs = texts.items() if isinstance(texts, Mapping) else [_pair(each) for each in texts]
    for name, label in pairs:
        if not (NAME.fullmatch(str(name)) and isinstance(label, str) and is_label(label)):
            given = f"{name}={label}".removesuffix("=")
            raise OptionError(f"want takes a judge's name, = and a label, not {given!r:.60}")
    return tuple(Judge(name, label) for name, label in pairs)


def _pair(text: object) -> tuple[str, str]:
    name, _, label = str(text).partition("=")
    return name.strip(), label.strip()
