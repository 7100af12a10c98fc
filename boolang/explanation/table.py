"""A sample's records as columns, for a terminal or a page. One that says nothing is left out."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ..common.display import percent
from .characters import Label
from .figures import times
from .records import OpRecord, Shift, TokenRecord
from .sentence import taken_back

_SHIFTS_SHOWN = 3


class Column(NamedTuple):
    heading: str
    cells: list[str]
    kind: Literal["token", "figure", "detail", "raised", "lowered"] = "figure"


def columns(records: Sequence[TokenRecord], labels: Sequence[Label]) -> list[Column]:
    if not records:
        return []
    found = [
        Column("token", list(map(str, labels)), "token"),
        Column("plain", [percent(record.plain) for record in records]),
    ]
    is_reworded = any(record.plain != record.variants[0] for record in records)
    if records[0].ops or is_reworded:
        found.append(Column("steered", [percent(record.after) for record in records]))
        found.append(Column("change", [times(record.change) for record in records]))
    found.append(Column("allowed", [f"{r.allowed:,}" if r.allowed else "" for r in records]))
    each_op = list(zip(*(record.ops for record in records), strict=True))
    found += [column for ops in each_op for column in _notes(ops)]
    for register in range(0 if is_reworded and each_op else 1, len(records[0].variants)):
        cells = [percent(record.variants[register]) for record in records]
        found.append(Column(f"v{register}", cells, "detail"))
    for ops in each_op[:-1]:  # the last is `steered`
        found.append(Column(_name(ops[0]), [percent(op.calibrated) for op in ops], "detail"))
    labelled = list(zip(records, labels, strict=True))
    found.append(Column("raised", [_tokens(r.gained, label) for r, label in labelled], "raised"))
    found.append(Column("lowered", [_tokens(r.lost, label) for r, label in labelled], "lowered"))
    found.append(Column("taken back", list(map(taken_back, records)), "lowered"))
    return [column for column in found if any(column.cells)]


def _mix(op: OpRecord) -> str:
    return ":".join(f"{share * 100:.0f}" for share in op.mass or ())


def _notes(ops: Sequence[OpRecord]) -> Iterator[Column]:
    yield Column(f"{_name(ops[0])} mix", list(map(_mix, ops)), "detail")
    weights = ["" if op.auto_weight is None else f"{op.auto_weight:.2f}" for op in ops]
    yield Column(f"{_name(ops[0])} weight", weights, "detail")


def _name(op: OpRecord) -> str:
    return f"{op.left}{op.symbol}={op.right}"


def _tokens(shifts: Sequence[Shift], label: Label) -> str:
    return " ".join(map(label.of_other, shifts[:_SHIFTS_SHOWN]))
