"""Log-probabilities in OpenAI's two shapes. A token may be any bytes, not only whole characters."""

import codecs
from collections import deque
from collections.abc import Sequence

from ...vm import Piece, Tokenizer
from ..fields import Json

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(pieces: Sequence[Piece], tokenizer: Tokenizer) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": _name(data, ""), "logprob": _finite(logprob), "bytes": list(data)}

    return [
        {
            **entry(piece.token_id, piece.logprob),
            "top_logprobs": [entry(*pair) for pair in piece.top_logprobs],
        }
        for piece in pieces
        if piece.token_id is not None
    ]


class TextLogprobs:
    """One choice's tokens on the completions route, each listed once its place is known.

    The places come from the text itself, which leaves out special tokens, a stop string, and
    with some tokenizers a first space.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[tuple[Piece, str, str]] = deque()
        self._unclaimed, self._offset = "", 0

    def push(self, text: str, pieces: Sequence[Piece], is_last: bool) -> Json:
        self._unclaimed += text
        self._waiting.extend(map(self._spelled, pieces))
        placed = []
        while self._waiting and (offset := self._place(is_last)) is not None:
            placed.append((self._waiting.popleft()[0], offset))
        if is_last:
            self._claim(len(self._unclaimed))
            self._decoder.reset()
        return {
            "tokens": [self._key(piece.token_id) for piece, _ in placed],
            "token_logprobs": [_finite(piece.logprob) for piece, _ in placed],
            "top_logprobs": [self._likeliest(piece) for piece, _ in placed],
            "text_offset": [offset for _, offset in placed],
        }

    def _spelled(self, piece: Piece) -> tuple[Piece, str, str]:
        """With the mark of a character before it that it leaves broken, and its own characters."""
        data, broken = self._tokenizer.token_bytes(piece.token_id or 0), ""
        if data[:1] and data[0] & 0xC0 != 0x80:  # it does not continue a character
            broken = self._decoder.decode(b"", final=True)
        return piece, broken, self._decoder.decode(data)

    def _place(self, is_last: bool) -> int | None:
        _, broken, own = self._waiting[0]
        if len(self._unclaimed) < len(broken + own) and (broken + own).startswith(self._unclaimed):
            if not is_last:
                return None
            own = self._unclaimed[len(broken) :]  # a stop string starts inside it
        self._claim(len(broken) if self._unclaimed.startswith(broken) else 0)
        offset = self._offset
        spellings = (s for s in (own, own.lstrip()) if self._unclaimed.startswith(s))
        self._claim(len(next(spellings, "")))
        return offset

    def _claim(self, length: int) -> None:
        self._unclaimed, self._offset = self._unclaimed[length:], self._offset + length

    def _key(self, token: int | None) -> str:
        return _name(self._tokenizer.token_bytes(token or 0), "bytes:")

    def _likeliest(self, piece: Piece) -> dict[str, float | None]:
        """With the chosen token, which keeps its name if another has the same bytes."""
        owners, table = {self._key(piece.token_id): piece.token_id}, {}
        for token, logprob in [*piece.top_logprobs, (piece.token_id, piece.logprob)]:
            key = self._key(token)
            key = key if owners.setdefault(key, token) == token else f"token_id:{token}"
            table[key] = _finite(logprob)
        return table


def _name(data: bytes, prefix: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return prefix + "".join(f"\\x{byte:02x}" for byte in data)


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _LOWEST else _LOWEST
