"""Tokens shown as whole characters, though a token may hold only some of a character's bytes."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ..common.display import to_json
from .records import Shift, TokenRecord

# By whether a token holds its characters' first byte, and their last.
_PARTS = {
    (True, True): "",
    (True, False): "the start",
    (False, False): "the middle",
    (False, True): "the end",
}


class Label(NamedTuple):
    text: str
    """In quotes: the characters that the token is, or is part of."""
    part: str
    """Which part of them, in words, unless it is all."""
    begun: bytes
    """The bytes that earlier tokens gave to its first character."""

    def __str__(self) -> str:
        return f"{self.part} of {self.text}" if self.part else self.text

    def of_other(self, shift: Shift) -> str:
        """Another token in this one's place. An unfinished character is shown by its bytes."""
        if not shift.token_bytes:
            return to_json(shift.token)
        own = bytes(shift.token_bytes)
        return _quoted(self.begun + own if _continues(own, 0) else own)


def labels(records: Sequence[TokenRecord]) -> list[Label]:
    """A label for each of a run of tokens."""
    spellings = [bytes(record.token_bytes) or record.token.encode() for record in records]
    whole, found = b"".join(spellings), []
    for spelling, end in zip(spellings, accumulate(map(len, spellings)), strict=True):
        start = first = end - len(spelling)
        last = end
        while first > max(0, start - 3) and _continues(whole, first):
            first -= 1
        while last < end + 3 and _continues(whole, last):
            last += 1
        part = _PARTS[first == start, last == end]
        found.append(Label(_quoted(whole[first:last]), part, whole[first:start]))
    return found


def ends_inside_character(records: Sequence[TokenRecord]) -> bool:
    ending = bytes(byte for record in records[-3:] for byte in record.token_bytes)
    try:
        ending.lstrip(bytes(range(0x80, 0xC0))).decode()
    except UnicodeDecodeError as error:
        return error.reason == "unexpected end of data"
    return False


def _continues(data: bytes, index: int) -> bool:
    return index < len(data) and data[index] & 0xC0 == 0x80


def _quoted(data: bytes) -> str:
    quoted = to_json(data.decode(errors="surrogateescape"))
    return re.sub(r"(\\\\)|\\udc", lambda match: match[1] or "\\x", quoted)
