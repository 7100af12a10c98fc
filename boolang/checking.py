"""Finds what is wrong with programs' files, with no model."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .bytecode.program import Program, bind, unused_parameters
from .common.errors import BoolangError, BoolangWarning, Source, Span
from .common.grammar import check_without_model
from .common.options import resolve_options
from .common.terms import Last, Param
from .loader import load_program
from .syntax.header_text import place_in_header

_SUFFIXES = (".bool", ".boolc")


class Finding(NamedTuple):
    file: str
    line: int
    column: int
    is_error: bool
    message: str
    hint: str | None


def program_files(paths: Iterable[str]) -> Iterator[str]:
    """Each file, and the programs under each folder, but for those in hidden folders."""
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        for folder, folders, files in os.walk(path, onerror=_refuse_folder):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            files = [name for name in files if not name.startswith("._")]  # macOS's attributes
            named = (name for name in sorted(files) if name.lower().endswith(_SUFFIXES))
            yield from (os.path.normpath(os.path.join(folder, name)) for name in named)


def _refuse_folder(error: OSError) -> None:
    raise BoolangError(f"cannot read the folder {error.filename}: {error.strerror}")


def check_file(path: str, dialect: str | None, max_variants: int) -> list[Finding]:
    found: list[BoolangError | BoolangWarning] = []
    with warnings.catch_warnings(record=True) as caught, _noting(found):
        warnings.simplefilter("always", BoolangWarning)
        program, slips = load_program(path, dialect, max_variants)
        found += [each.message for each in caught if isinstance(each.message, BoolangWarning)]
        found += [*slips, *_faults(program, Source(program.source or "", path))]
    return sorted(_finding(each, path) for each in found)


@contextmanager
def _noting(
    found: list[BoolangError | BoolangWarning], place: Span | None = None
) -> Iterator[None]:
    try:
        yield
    except BoolangError as error:
        error.span = error.span or place
        found.append(error)


def _faults(program: Program, source: Source) -> list[BoolangError | BoolangWarning]:
    """What compiles, but would fail or surprise when it runs."""
    found: list[BoolangError | BoolangWarning] = []
    header = program.header
    options = resolve_options(header.options)
    for name, value in header.options.items():
        with _noting(found, place_in_header(source, name)):
            check_without_model(resolve_options({name: value}))
    for name in header.params.keys() - {header.labels}:
        for warning in unused_parameters(program, {name: ""}):
            found.append(
                BoolangWarning(
                    warning.message, place_in_header(source, name, "params"), warning.hint
                )
            )

    numbers = {
        weight.name
        for each in program.combines
        for weight in each.weights
        if isinstance(weight, Param)
    }
    parts = (part for load in program.loads for part in load)
    numbers |= {p.count.name for p in parts if isinstance(p, Last) and isinstance(p.count, Param)}
    ones = dict.fromkeys(program.parameters, "1")  # it passes as text, and as a number
    for name in sorted(numbers & header.params.keys()):
        with _noting(found, place_in_header(source, name, "params")):
            bind(program, ones | {name: header.params[name]})
    if any(isinstance(each, BoolangError) for each in found):
        return found
    with _noting(found, place_in_header(source, "balance")):
        texts = {name: f"<{name}>" for name in program.parameters if name not in numbers}
        binding = bind(program, ones | texts | dict(header.params), options.balance)
        if numbers <= header.params.keys():  # or the warnings would be about made-up weights
            samples = options.rule == "calibrated" or not (
                "rule" in header.options or header.labels
            )
            for each in binding.warnings(options.chat, samples=samples, balance=options.balance):
                found.append(BoolangWarning(each.message, place_in_header(source, None), each.hint))
    return found


def _finding(fault: BoolangError | BoolangWarning, path: str) -> Finding:
    span, is_error = fault.span, isinstance(fault, BoolangError)
    place = (span.source.name, span.line, span.column) if span else (path, 1, 1)
    message = " ".join(fault.message.removeprefix(f"{path}: ").split())
    return Finding(*place, is_error, message, fault.hint)
