"""Reading files within a limit, and replacing them whole or not at all."""

import codecs
import contextlib
import errno
import io
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from .errors import BoolangError, LimitError, WriteError
from .limits import MAX_TEXT_BYTES, MIB

FilePath = str | os.PathLike[str]


def open_file(path: FilePath) -> BinaryIO:
    try:
        return open(path, "rb")
    except OSError as error:
        raise BoolangError(f"cannot read {os.fspath(path)}: {error.strerror}") from None


def is_seekable(stream: IO[bytes]) -> bool:
    """On Windows a pipe says that it is."""
    with contextlib.suppress(OSError):  # a stream in memory has no file
        if not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            return False
    return stream.seekable()


def read_bytes(stream: BinaryIO, name: str, limit: int, head: bytes = b"") -> bytes:
    """The rest of the stream. It stops at the limit, so an endless one is refused too."""
    size = 0
    with contextlib.suppress(OSError):  # only a real file knows its size ahead
        size = os.fstat(stream.fileno()).st_size
    data = io.BytesIO()  # it hands its bytes over without a copy
    data.write(head)
    while size <= limit and (chunk := stream.read(MIB)):
        data.write(chunk)
        size = data.tell()
    if size > limit:
        raise LimitError(f"{name} is larger than the limit of {limit // MIB:,} MiB")
    return data.getvalue()


def decode_text(data: bytes, name: str) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{name} is not UTF-8 text (see line {line})"
        raise BoolangError(message, hint="save it as UTF-8") from None
    if "\0" in text:
        raise BoolangError(f"{name} is not UTF-8 text: it has NUL bytes", hint="save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: FilePath) -> str:
    """A UTF-8 file's text, with plain newlines and none at the end."""
    with open_file(path) as stream:
        return read_stream(stream, os.fspath(path))


def read_stream(stream: BinaryIO, name: str) -> str:
    return decode_text(read_bytes(stream, name, MAX_TEXT_BYTES), name).rstrip("\n")


def check_not_input(output: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse an output that is one of the inputs, by whatever name or link."""
    for path in inputs:
        if path and os.path.isfile(output) and os.path.exists(path) and output.samefile(path):
            raise BoolangError(
                f"{output} is the input, so it is not overwritten", hint="name another"
            )


@contextlib.contextmanager
def writing(name: object, hint: str | None = None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError(f"cannot write {name}: {error.strerror}", hint=hint) from None


@contextlib.contextmanager
def opening(name: object) -> Iterator[None]:
    """A file that cannot be made is bad input, unless the disk is full."""
    try:
        yield
    except OSError as error:
        kind = WriteError if error.errno in (errno.ENOSPC, errno.EDQUOT) else BoolangError
        raise kind(f"cannot write {name}: {error.strerror}") from None


@contextlib.contextmanager
def replacing_bytes(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of the one at the path once it is whole."""
    if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
        with opening(path), path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    draft = target.with_name(f".boolang-{secrets.token_hex(6)}")
    with opening(path):
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        file = draft.open("xb")
    with writing(path):
        try:
            with file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            try:
                draft.replace(target)
            except PermissionError as error:  # Windows does not replace a file that is open
                hint = "if another program has it open, close it there"
                raise WriteError(f"cannot replace {path}: {error.strerror}", hint=hint) from None
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path, encoding: str = "utf-8") -> Iterator[IO[str]]:
    with replacing_bytes(path) as stream:
        yield codecs.getwriter(encoding)(stream, "backslashreplace")  # type: ignore[misc]


def write_file(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)
