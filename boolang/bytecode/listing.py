"""Bytecode as text for people."""

from collections.abc import Sequence

from ..common.display import to_json
from ..common.header import CLASSIFIER, Header
from ..common.terms import Op, Weight
from .instructions import Combine, Load, split_directives


def format_listing(loads: Sequence[Load], combines: Sequence[Combine], header: Header) -> str:
    width = len(str(len(loads) - 1))
    table = header.to_table()
    if header.classifier:  # its terms are thousands
        table[CLASSIFIER]["terms"] = len(header.classifier.terms)
    sections = {
        "header": [f"{key} = {to_json(value)}" for key, value in table.items()],
        "variants": [f"{i:>{width}}: {format_load(load)}" for i, load in enumerate(loads)],
        "ops": [f"{i:>{width}}: {format_combine(op)}" for i, op in enumerate(combines)],
    }
    return "\n".join("\n  ".join([heading, *lines]) for heading, lines in sections.items() if lines)


def format_load(load: Load) -> str:
    """Text stands in quotes, and all else outside them, so neither passes for the other."""
    directives, parts = split_directives(load)
    shown = [*directives, *(parts or [""])]
    return " ".join(to_json(part) if isinstance(part, str) else str(part) for part in shown)


def format_combine(combine: Combine) -> str:
    text = f"{combine.left} {combine.op.symbol}= {combine.right}"
    left, right = map(_format_weight, combine.weights)
    if combine.op is Op.MIX:
        return f"{text}  (negatives, weights {left} and {right})"
    if combine.op is Op.DIVIDE:
        return f"{text}  (exponent {right})"
    if combine.op is Op.AUTO:
        return f"{text}  (weight auto)"
    if combine.weights == (1, 1):
        return text
    if combine.op is Op.NOT:
        return f"{text}  (weight {right})"
    return f"{text}  (weights {left} and {right})"


def _format_weight(weight: Weight) -> str:
    return str(weight).removesuffix(".0")
