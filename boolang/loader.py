"""A program from a file, whether it holds source or bytecode."""

import os
from pathlib import Path
from typing import BinaryIO

from .bytecode.boolc import FORMAT
from .bytecode.program import loads
from .common.errors import BytecodeError
from .common.files import FilePath, decode_text, open_file, read_bytes
from .common.limits import MAX_BYTECODE_BYTES, MAX_SOURCE_BYTES, MAX_VARIANTS
from .compiler import Compiled, compile_source

_BYTECODE_START = f'{{"format": "{FORMAT}"'.encode()


def load_program(
    path: FilePath, dialect: str | None = None, max_variants: int = MAX_VARIANTS
) -> Compiled:
    with open_file(path) as stream:
        return read_program(stream, os.fspath(path), dialect, max_variants, Path(path).parent)


def read_program(
    stream: BinaryIO,
    name: str,
    dialect: str | None = None,
    max_variants: int = MAX_VARIANTS,
    folder: Path | None = None,
) -> Compiled:
    """Source, or bytecode if the name or the first bytes say so: a pipe has no name."""
    head = stream.read(len(_BYTECODE_START))
    if head != _BYTECODE_START and not name.lower().endswith(".boolc"):
        text = decode_text(read_bytes(stream, name, MAX_SOURCE_BYTES, head), name)
        return compile_source(text, dialect, max_variants, name=name, is_file=True, folder=folder)
    try:
        program = loads(read_bytes(stream, name, MAX_BYTECODE_BYTES, head), max_variants)
    except BytecodeError as error:
        raise BytecodeError(f"{name}: {error.message}", hint=error.hint) from None
    if dialect not in (None, program.header.dialect or "boolang"):
        hint = "compile its source again with --dialect"
        raise BytecodeError(f"{name} was not compiled in the {dialect} dialect", hint=hint)
    return Compiled(program, [])
