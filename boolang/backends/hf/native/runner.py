"""A whole pass over the trie, in one native call."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...trie.prefixes import Branch
from ..trie_runner import TrieRunner
from . import Kernel
from .description import Description, fields
from .matrix import Arena, call_in_parallel
from .models import Family


class _Pass(ctypes.Structure):
    _fields_ = [
        *fields(ctypes.c_void_p, "tokens positions paths path_starts reads pages logits"),
        *fields(ctypes.c_int64, "count read_count"),
    ]


class PagedCache:
    """Keys and values in pages of slots, so that growing copies nothing."""

    def __init__(self, page_slots: int, slot_floats: int) -> None:
        self._page_slots, self._slot_floats = page_slots, slot_floats
        self._arena, self._used = Arena(), 0
        self._pages: list[Tensor] = []
        self.addresses = np.empty(0, dtype=np.uintp)

    @property
    def nbytes(self) -> int:
        """The size of the slots that have ever been written."""
        return 4 * self._used * self._slot_floats

    def reserve(self, slots: int) -> None:
        self._used = slots
        if slots > len(self._pages) * self._page_slots:
            while slots > len(self._pages) * self._page_slots:
                page = self._arena.take(self._page_slots * self._slot_floats, torch.float32)
                self._pages.append(page.zero_())  # a head's padding is read, but never written
            self.addresses = np.array([page.data_ptr() for page in self._pages], dtype=np.uintp)


class NativeRunner(TrieRunner):
    computes_in_float32 = True

    def __init__(
        self, kernel: Kernel, model: Any, family: Family, cache_tokens: int, length: int = 0
    ) -> None:
        """The model must be packed for this kernel. Under LongRoPE, rows are `length` long."""
        super().__init__(cache_tokens)
        self._kernel, self._description = kernel, Description(model, family, length)
        shape = self._description.struct
        self.token_bytes = shape.depth * shape.kv_heads * 2 * shape.width * torch.float32.itemsize
        self.forget()

    def forget(self) -> None:
        super().forget()
        model, lanes = self._description.struct, self._kernel.lanes
        slot_floats = model.depth * model.kv_heads * 2 * (model.width + -model.width % lanes)
        self.cache = PagedCache(self._kernel.page_slots, slot_floats)

    def _run(self, branches: list[Branch], wanted: set[int]) -> tuple[list[int], Tensor]:
        model = self._description.struct
        tokens: list[int] = []
        positions: list[int] = []
        path_starts: list[int] = []
        reads: dict[int, int] = {}  # a token's place in the pass, by its slot
        start = 0
        for branch in branches:
            reads |= {slot: i for i, slot in enumerate(branch.slots, len(tokens)) if slot in wanted}
            tokens += branch.tokens
            positions += range(len(branch.path) - len(branch.tokens), len(branch.path))
            path_starts += [start] * len(branch.tokens)
            start += len(branch.path)
        if min(tokens) < 0 or max(tokens) >= model.embedding.outputs:
            raise IndexError(f"a token is outside the vocabulary of {model.embedding.outputs}")
        if 0 < model.places.outputs <= max(positions):
            raise IndexError(f"a row is longer than the context of {model.places.outputs}")

        self.cache.reserve(self._trie.slot_count)
        paths = np.concatenate([branch.path for branch in branches])
        arrays = [
            np.asarray(each, dtype=np.int64)
            for each in (tokens, positions, paths, path_starts, list(reads.values()))
        ]
        logits = torch.empty(len(reads), model.head.outputs, dtype=torch.float32, device="cpu")
        addresses = [array.ctypes.data for array in (*arrays, self.cache.addresses)]
        work = _Pass(*addresses, logits.data_ptr(), len(tokens), len(reads))
        forward = self._kernel.library.boolang_forward
        call_in_parallel(forward, ctypes.byref(model), ctypes.byref(work))
        return list(reads), logits
