"""A backend as the runtime uses it: called by one thread at a time, with its answers checked."""

import threading
import weakref
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..backends.base import Backend, Row
from ..common.errors import ModelError
from .encoding import Encoder

if TYPE_CHECKING:
    from .constraints import ByteVocabulary

# By the backend's id, since two VMs may share a backend.
_LOCKS: "weakref.WeakValueDictionary[int, threading.RLock]" = weakref.WeakValueDictionary()


class Model:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.tokenizer = backend, backend.tokenizer
        self.encoder = Encoder(backend.tokenizer)
        self.spell = cache(backend.tokenizer.spell)
        self._lock = _LOCKS.setdefault(id(backend), threading.RLock())

    def logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        """[sum(counts), vocabulary]"""
        total = sum(counts)
        with self._lock:
            backend = self.backend
            logits = (
                backend.logits(rows) if total == len(rows) else backend.last_logits(rows, counts)
            )
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != total:
            raise ModelError(f"the backend must return a tensor of [{total}, vocabulary]")
        return logits

    def cached_length(self, tokens: Sequence[int]) -> int:
        with self._lock:
            return self.backend.cached_length(tokens)

    def release(self, rows: Sequence[Row]) -> None:
        if rows:
            with self._lock, torch.inference_mode():
                self.backend.release(rows)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [self.tokenizer.token_bytes(token) for token in range(self.tokenizer.size)]

    @cached_property
    def byte_vocabulary(self) -> "ByteVocabulary":
        from .constraints import ByteVocabulary

        return ByteVocabulary(self.tokenizer, self.token_bytes)


class Query(NamedTuple):
    """What a task asks of one model in a step: the logits at each row's last `count` positions."""

    model: Model
    rows: list[Row]
    counts: list[int]
    kept: Sequence[Row] = ()
    """Earlier rows that the task will need again. Its other earlier rows are released."""
