"""Programs and text from files."""

import os
from typing import BinaryIO

from .boolc import FORMAT
from .bytecode import loads
from .compiler import Compiled, compile_source
from .errors import BoolangError, BytecodeError, LimitError
from .limits import MAX_BYTECODE_BYTES, MAX_SOURCE_BYTES, MAX_TEXT_BYTES, MAX_VARIANTS, MIB

Path = str | os.PathLike[str]

_BYTECODE_START = f'{{"format": "{FORMAT}"'.encode()


def open_file(path: Path) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise BoolangError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def _read(stream: BinaryIO, name: str, limit: int, head: bytes = b"") -> bytes:
    """The rest of the stream. It stops at the limit, so an endless one is refused too."""
    data = bytearray(head)
    while len(data) <= limit and (chunk := stream.read(MIB)):
        data += chunk
    if len(data) > limit:
        raise LimitError(f"{name} is larger than the limit of {limit // MIB:,} MiB")
    return bytes(data)


def _decode(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{name} is not UTF-8 text (see line {line})"
        raise BoolangError(message, hint="save it as UTF-8") from None
    if "\0" in text:
        raise BoolangError(f"{name} is not UTF-8 text: it has NUL bytes", hint="save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    """A UTF-8 file's text, with plain newlines and none at the end."""
    with open_file(path) as stream:
        return read_stream(stream, os.fspath(path))


def read_stream(stream: BinaryIO, name: str) -> str:
    return _decode(_read(stream, name, MAX_TEXT_BYTES), name).rstrip("\n")


def read_program(
    stream: BinaryIO, name: str, dialect: str | None = None, max_variants: int = MAX_VARIANTS
) -> Compiled:
    """Source, or bytecode if the name or the first bytes say so: a pipe has no name."""
    head = stream.read(len(_BYTECODE_START))
    if head != _BYTECODE_START and not name.lower().endswith(".boolc"):
        text = _decode(_read(stream, name, MAX_SOURCE_BYTES, head), name)
        return compile_source(text, dialect, max_variants, name=name, is_file=True)
    try:
        program = loads(_read(stream, name, MAX_BYTECODE_BYTES, head), max_variants)
    except BytecodeError as error:
        raise BytecodeError(f"{name}: {error.message}", hint=error.hint) from None
    if dialect not in (None, program.header.dialect or "boolang"):
        hint = "compile its source again with --dialect"
        raise BytecodeError(f"{name} was not compiled in the {dialect} dialect", hint=hint)
    return Compiled(program, [])
