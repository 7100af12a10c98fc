"""Shows each of the library's notes once, and never in the middle of a line of streamed text."""

import functools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..common.errors import notes
from .output import report


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.held: dict[str, None] | None = None
        self.show_once = functools.lru_cache(1024)(_show)

    def emit(self, record: logging.LogRecord) -> None:
        if self.held is None:
            self.show_once(record.getMessage())
        else:
            self.held[record.getMessage()] = None


def _show(message: str) -> None:
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stderr):  # above any progress bar
        report("note", message)


_handler = _Handler()


@contextmanager
def showing_notes() -> Iterator[None]:
    level = notes.level
    notes.setLevel(logging.INFO)
    notes.addHandler(_handler)
    try:
        yield
    finally:
        notes.removeHandler(_handler)
        notes.setLevel(level)
        _handler.held = None
        _handler.show_once.cache_clear()


def hold_notes() -> None:
    _handler.held = _handler.held or {}


def release_notes() -> None:
    held, _handler.held = _handler.held, None
    for message in held or ():
        _handler.show_once(message)
