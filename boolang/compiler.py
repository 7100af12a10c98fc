"""A tree to bytecode: every variant's load, then the combines that leave the result in 0."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, product
from pathlib import Path
from typing import NamedTuple

from .bytecode.instructions import Combine, Load, load_size, misplaced_judge, split_directives
from .bytecode.program import Program
from .common.display import excerpt
from .common.errors import BoolangWarning, CompileError, Source, Span
from .common.limits import (
    MAX_VARIANTS,
    byte_size,
    check_model_count,
    check_source_size,
    check_text_size,
    check_variant_count,
)
from .common.terms import DEFAULT_DIALECT, Judge, Op, Part, Role, UseModel, Weight, check_dialect
from .lexer import BOM, Token, tokenize
from .parser import parse
from .syntax.header_text import read_header
from .syntax.lint import find_slips
from .syntax.nodes import Chain, Leaf, Node, fold, leaves, weight_of

_SURROGATE = re.compile("[\ud800-\udfff]")


class Compiled(NamedTuple):
    program: Program
    warnings: list[BoolangWarning]


class _Size(NamedTuple):
    variants: int
    text: int


class _Code(NamedTuple):
    """A subtree's bytecode, with its registers numbered from 0."""

    loads: list[Load]
    combines: list[Combine]


def compile_source(
    text: str,
    dialect: str | None = None,
    max_variants: int = MAX_VARIANTS,
    *,
    name: str = "<source>",
    is_file: bool = False,
    folder: Path | None = None,
) -> Compiled:
    """Compile, and return the warnings beside the program. A file loses its final newlines."""
    check_source_size(byte_size(text), name)
    source = Source(text.removeprefix(BOM), name)
    if stray := _SURROGATE.search(source.text):
        raise CompileError("this is not UTF-8 text", Span(source, *stray.span()))
    header, start = read_header(source, folder)
    if dialect is not None:
        check_dialect(dialect)
    dialect = dialect or header.dialect or DEFAULT_DIALECT
    tokens = tokenize(source, start, dialect, max_variants)
    tree = parse(_without_final_newlines(tokens) if is_file else tokens)

    check_text_size(fold(tree, lambda node, sizes: _measure(node, sizes, max_variants)).text)
    _check_names(tree)
    code = fold(tree, _emit)
    loads = tuple(
        _tidy(load, f"variant {register}", tree) for register, load in enumerate(code.loads)
    )
    if judge := misplaced_judge(loads, code.combines):
        hint = f"write {{TEXT}}&{judge}, with no other operator on the judge's side"
        raise CompileError("a judge can only be the right side of &", _place(judge, tree), hint)
    header = replace(header, dialect=None if dialect == DEFAULT_DIALECT else dialect)
    plain = _tidy(_ungrouped(tree), "the plain prompt", tree) if header.is_suggested else None
    program = Program(loads, tuple(code.combines), header, source.text, plain)
    return Compiled(program, find_slips(tree))


def contrast(positive: Program, negative: Program, weight: float) -> Program:
    """`{positive}~{negative}\\:weight`, under the positive's header."""
    return _join_programs(positive, Op.NOT, negative, [1.0, float(weight)])


def blend(first: Program, second: Program, share: float) -> Program:
    """`{first}\\:share&{second}\\:(1 - share)`, under the first's header."""
    return _join_programs(first, Op.AND, second, [float(share), 1.0 - share])


def _join_programs(left: Program, op: Op, right: Program, weights: list[Weight]) -> Program:
    sides = [_Code(list(side.loads), list(side.combines)) for side in (left, right)]
    code = _join_leftwards(sides, [op], weights)
    return Program(tuple(code.loads), tuple(code.combines), left.header)


def _without_final_newlines(tokens: Iterable[Token]) -> list[Token]:
    """Done on tokens, so that a comment on the last line does not shield the newline above it."""
    kept = list(tokens)
    while kept and kept[-1].type == "TEXT":
        last = kept.pop()
        follows_weight = kept and kept[-1].type == "WEIGHT"  # where spaces cannot be meant as text
        if text := last.value.rstrip(None if follows_weight else "\n"):
            return [*kept, last._replace(value=text)]
    return kept


def _measure(node: Node, children: list[_Size], max_variants: int) -> _Size:
    """What a subtree would expand to, found without expanding it."""
    if isinstance(node, Leaf):
        return _Size(1, load_size([node.part]))
    if isinstance(node, Chain):
        variants = sum(child.variants for child in children)
        text = sum(child.text for child in children)
    else:
        variants = math.prod(child.variants for child in children)
        text = sum(child.text * (variants // child.variants) for child in children)
    check_variant_count(variants, max_variants)
    return _Size(variants, text)


def _check_names(tree: Node) -> None:
    kinds: dict[str, type] = {}
    for leaf in leaves(tree):
        if isinstance(part := leaf.part, UseModel | Judge):
            if kinds.setdefault(part.name, type(part)) is not type(part):
                message = f"{part.name} names both a language model and a judge"
                raise CompileError(message, leaf.span, "give each its own name")
            check_model_count(len(kinds), leaf.span)


def _place(part: Part, tree: Node) -> Span:
    """Where a role or a directive of a variant was written."""
    return next(leaf.span for leaf in leaves(tree) if leaf.part is part)


def _emit(node: Node, children: list[_Code]) -> _Code:
    if isinstance(node, Leaf):
        return _Code([(node.part,)], [])
    if isinstance(node, Chain):
        return _emit_chain(node, children)
    return children[0] if len(children) == 1 else _emit_juxtaposition(children)


def _moved(combines: list[Combine], base: int, stride: int = 1) -> Iterator[Combine]:
    for op, left, right, *weights in combines:
        yield Combine(op, base + left * stride, base + right * stride, *weights)


def _emit_juxtaposition(children: list[_Code]) -> _Code:
    factors: list[list[Load]] = []
    for is_fixed, run in groupby(
        (child.loads for child in children), lambda loads: len(loads) == 1
    ):
        if is_fixed:  # joined once here, not once a variant
            factors.append([tuple(_merged(part for (load,) in run for part in load))])
        else:
            factors.extend(run)
    # `product` varies its last factor fastest, and the language its first.
    loads = [tuple(chain(*reversed(choice))) for choice in product(*reversed(factors))]

    combines: list[Combine] = []
    stride = 1
    for group in (child for child in children if child.combines):
        block = stride * len(group.loads)
        for base in range(0, len(loads), block):
            combines.extend(_moved(group.combines, base, stride))
        stride = block
    return _Code(loads, combines)


def _emit_chain(node: Chain, children: list[_Code]) -> _Code:
    ops = [operator.op for operator in node.operators]
    weights: list[Weight] = [mark.value if mark else 1.0 for mark in map(weight_of, node.children)]
    if ops == [Op.NOT] and (mark := weight_of(node.children[1])):
        return _join_leftwards(children, [mark.contrast], weights)
    if ops[0] is not Op.NOT or len(ops) == 1:
        return _join_leftwards(children, ops, weights)
    # A~B~C is A~{B|C}: dividing twice would cancel A altogether.
    union = Op.OR if all(weight == 1 for weight in weights) else Op.MIX
    negatives = _join_leftwards(children[1:], [union] * (len(ops) - 1), weights[1:])
    return _join_leftwards([children[0], negatives], [Op.NOT], [1.0, 1.0])


def _join_leftwards(operands: list[_Code], ops: list[Op], weights: list[Weight]) -> _Code:
    loads, combines = list(operands[0].loads), list(operands[0].combines)
    left_weight = weights[0]
    for op, operand, weight in zip(ops, operands[1:], weights[1:], strict=True):
        combines.extend(_moved(operand.combines, len(loads)))
        combines.append(Combine(op, 0, len(loads), left_weight, weight))
        loads.extend(operand.loads)
        left_weight = 1.0
    return _Code(loads, combines)


def _ungrouped(node: Node) -> Load:
    """What stands outside all braces, up to the first operator there."""
    while isinstance(node, Chain):
        node = node.children[0]
    return tuple(child.part for child in node.children if isinstance(child, Leaf))


def _merged(parts: Iterable[Part]) -> Iterator[Part]:
    """The parts, with adjacent texts joined."""
    for kind, run in groupby(parts, type):
        if kind is str:
            yield "".join(map(str, run))
        else:
            yield from run


def _tidy(load: Load, name: str, tree: Node) -> Load:
    """A finished variant: its directives first, texts joined, and no newlines before a role."""
    directives, load = split_directives(load)
    parts: list[Part] = []
    in_message = False
    for part in _merged(load):
        if isinstance(part, Role):
            if not in_message and (preamble := "".join(map(str, parts)).strip()):
                raise CompileError(
                    f"{name} has text before its first role: {excerpt(preamble)}",
                    _place(part, tree),
                    r"start it with \@system or \@user, or make the text a \# comment",
                )
            if not in_message:
                parts.clear()
            elif isinstance(parts[-1], str):
                parts[-1] = parts[-1].rstrip("\r\n")
            in_message = True
        parts.append(part)
    return directives + tuple(part for part in parts if part != "")
