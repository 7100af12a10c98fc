"""One llama.cpp context. It starts small, and grows with the tokens and sequences that it holds."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from ...common.errors import LimitError, ModelError
from ..base import Row
from .model import GgufModel, is_out_of_memory, library, take_error
from .sequences import Feed

_PASS_TOKENS = 512  # llama.cpp's own pass; Ctrl-C is noticed between passes
_FIRST_CELLS = 1024
_FIRST_SEQUENCES = 8  # each costs a row of logits, and in a recurrent model a whole state
_FIRST_OUTPUTS = 32  # rows of logits from one pass; enough to check a few drafts
_CACHE_IS_FULL = 1  # from llama_decode, which then leaves the cache as it was


class Context:
    def __init__(self, model: GgufModel, cell_limit: int = 1 << 30) -> None:
        """The cache doubles until it has `cell_limit` cells, and past that grows only as needed."""
        self._model, self.cell_limit = model, cell_limit
        self._outputs = _FIRST_OUTPUTS
        self._open(max(_FIRST_CELLS, _fewest_cells(model)), _FIRST_SEQUENCES)

    def reserve(self, sequences: int) -> None:
        if sequences > self.sequences:
            self._resize(self.cells, _power_of_two(sequences))

    def can_resume(self, sequence: int, length: int) -> bool:
        if self._model.is_recurrent:
            return False
        # llama.cpp overwrites tokens that have left a sliding window.
        oldest = library().llama_memory_seq_pos_min(self._memory, sequence)
        return oldest <= max(0, length - self._model.window)

    def copy(self, source: int, target: int, length: int) -> None:
        library().llama_memory_seq_cp(self._memory, source, target, 0, length)

    def cut(self, sequence: int, length: int) -> None:
        if not library().llama_memory_seq_rm(self._memory, sequence, length, -1):
            raise ModelError(f"llama.cpp cannot rewind a {self._model.architecture} model")

    def state_bytes(self, sequence: int) -> int:
        return library().llama_state_seq_get_size(self._pointer, sequence)

    def compute(self, feeds: Sequence[Feed]) -> Iterator[tuple[list[Row], np.ndarray]]:
        """Compute the feeds. Yields each wanted token's readers and logits, a row's in order."""
        if not self._model.is_recurrent:
            yield from self._feed(feeds)
            return
        # A recurrent model's token can have only one sequence, so its state is copied at each fork.
        ordered = sorted(feeds, key=lambda s: (s.forks, s.sequences[0], s.position))
        for _, group in groupby(ordered, key=lambda s: s.forks):
            stage = list(group)
            yield from self._feed([s._replace(sequences=s.sequences[:1]) for s in stage])
            for source, *targets in {tuple(s.sequences) for s in stage}:
                for target in targets:
                    self.cut(target, 0)
                    self.copy(source, target, -1)

    def _feed(self, feeds: Sequence[Feed]) -> Iterator[tuple[list[Row], np.ndarray]]:
        api = library()
        lengths = [len(s.tokens) for s in feeds]
        ids = [np.array(s.sequences, dtype=np.int32) for s in feeds]
        readers = [s.readers.get(i, []) for s in feeds for i in range(len(s.tokens))]
        positions = [s.position + i for s in feeds for i in range(len(s.tokens))]
        columns: dict[str, np.ndarray] = {
            "token": np.array([token for s in feeds for token in s.tokens], dtype=np.int32),
            "pos": np.array(positions, dtype=np.int32),
            "n_seq_id": np.array([len(each) for each in ids], dtype=np.int32).repeat(lengths),
            "seq_id": np.array([each.ctypes.data for each in ids], dtype=np.uintp).repeat(lengths),
            "logits": np.array([bool(rows) for rows in readers], dtype=np.int8),
        }
        types = dict(api.llama_batch._fields_)
        for start in range(0, len(readers), _PASS_TOKENS):
            part = readers[start : start + _PASS_TOKENS]
            wanted = [rows for rows in part if rows]
            if len(wanted) > self._outputs:
                self._outputs = _power_of_two(len(wanted))
                self._resize(self.cells, self.sequences)
            pointers = {name: a[start:].ctypes.data_as(types[name]) for name, a in columns.items()}
            self._decode(api.llama_batch(n_tokens=len(part), **pointers))
            if wanted:
                shape = (len(wanted), self._model.logit_count)
                logits = np.ctypeslib.as_array(api.llama_get_logits(self._pointer), shape)
                yield from zip(wanted, logits.copy(), strict=True)  # the next pass overwrites them

    def _decode(self, batch: Any) -> None:
        take_error()
        while (status := library().llama_decode(self._pointer, batch)) == _CACHE_IS_FULL:
            if self.cells > self._held_tokens() + batch.n_tokens:
                break  # more cells would not help
            cells = max(min(2 * self.cells, self.cell_limit), self.cells + _PASS_TOKENS)
            self._resize(cells, self.sequences)
        if status:
            raise self._failure(take_error() or f"status {status}")

    def _held_tokens(self) -> int:
        ends = (library().llama_memory_seq_pos_max(self._memory, i) for i in range(self.sequences))
        return sum(end + 1 for end in ends)

    def _resize(self, cells: int, sequences: int) -> None:
        """llama.cpp cannot resize a context, so its contents move to a new one."""
        api = library()
        try:
            state = (ctypes.c_uint8 * api.llama_state_get_size(self._pointer))()
        except MemoryError:
            raise _out_of_memory(cells) from None
        size = api.llama_state_get_data(self._pointer, state, len(state))
        self._free()
        self._open(cells, sequences)
        if not size or not api.llama_state_set_data(self._pointer, state, size):
            raise self._failure(take_error())

    def _open(self, cells: int, sequences: int) -> None:
        api, model = library(), self._model
        self.cells, self.sequences = cells, sequences
        params = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max = cells, sequences
        params.n_outputs_max = self._outputs = max(self._outputs, sequences)
        params.n_batch = params.n_ubatch = _PASS_TOKENS
        params.n_threads = params.n_threads_batch = torch.get_num_threads()
        params.kv_unified = True  # one pool of cells, which sequences can share
        params.swa_full = True  # a window's worth of cells is too few for a trie
        params.offload_kqv = params.op_offload = model.on_gpu
        take_error()
        self._pointer = api.llama_init_from_model(model.pointer, params)
        if not self._pointer:
            raise self._failure(take_error())
        self._free = weakref.finalize(self, _free, self._pointer, model)
        self._memory = api.llama_get_memory(self._pointer)
        if not self._memory:
            raise model.wrong_kind(f"an encoder ({model.architecture})")

    def _failure(self, error: str) -> Exception:
        if is_out_of_memory(error):
            return _out_of_memory(self.cells)
        return ModelError(f"llama.cpp cannot run {self._model.path}: {error}")


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _free(pointer: int, model: GgufModel) -> None:
    """Holding the model until now keeps it from being freed first."""
    library().llama_free(pointer)


def _out_of_memory(cells: int) -> LimitError:
    return LimitError(
        f"llama.cpp ran out of memory with a cache of {cells:,} tokens",
        hint="use fewer variants or samples, a shorter prompt, or a smaller model or quantisation",
    )


def _fewest_cells(model: GgufModel) -> int:
    """llama.cpp picks LongRoPE's factors by the context's size, so growing must not cross over."""
    original = int(model.setting("rope.scaling.original_context_length") or 0)
    is_stretched = original < model.context_length and model.setting("rope.scaling.type") != "yarn"
    return original + 1 if is_stretched else 0
