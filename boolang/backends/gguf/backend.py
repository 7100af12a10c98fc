"""The backend for GGUF files, through llama-cpp-python. See docs/gguf.md."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common.errors import OptionError
from ..base import DEFAULT_CACHE_TOKENS, Backend, Row, once_each
from ..memory import memory_budget
from .context import Context
from .hub import fetch, is_hub_name
from .model import GgufModel, Placement, library
from .sequences import Feed, SequenceTable
from .tokenizer import GgufTokenizer

_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}
_CACHE_SHARE = 0.25  # of the memory budget, at most, for prefixes kept between calls


class _Shard(NamedTuple):
    """One llama.cpp context. Its number of sequences is limited, so more rows need more shards."""

    context: Context
    table: SequenceTable


class LlamaCppBackend(Backend):
    """Runs a GGUF file, or owner/repo:Q4_K_M from the hub.

    `cache_tokens` bounds the prefixes kept between calls, and `gpu_layers` the layers on a GPU.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        cache_tokens: int = DEFAULT_CACHE_TOKENS,
        gpu_layers: int | None = None,
    ) -> None:
        placement = Placement(str(device or "auto"), gpu_layers)  # is checked before a download
        name = os.path.expanduser(path)
        self._model = model = GgufModel(fetch(name) if is_hub_name(name) else name, placement)
        context = Context(model)
        self._token_bytes, self._row_bytes = _probe(model, context)
        tokenizer = GgufTokenizer(model)
        super().__init__(tokenizer, model.context_length or None, tokenizer.end_ids)
        self._model_name, self.sampling_defaults = os.fspath(path), _declared_sampling(model)
        self._shape = tuple(int(model.setting(n) or 0) for n in ("block_count", "embedding_length"))
        self.caches_prefixes = not model.is_recurrent  # its state cannot drop a wrong draft
        self.memory_budget = _budget(model)
        self._cell_limit = context.cell_limit = int(self.memory_budget) // max(1, self._token_bytes)
        self._cache_tokens = min(cache_tokens, int(self._cell_limit * _CACHE_SHARE))
        self._shard_rows: int = library().llama_max_parallel_sequences()
        self._shards: list[_Shard] = []
        self._add_shard(context)

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        gpu_layers: int | None = None,
    ) -> "LlamaCppBackend":
        """Load a GGUF file with the VM's options. It holds no code, so there is none to trust."""
        if dtype is not None:
            hint = "leave --dtype out, and choose a file with the quantisation that you want"
            raise OptionError("a GGUF file has its own precision", hint=hint)
        return cls(name, device=device, gpu_layers=gpu_layers)

    def logits(self, rows: Sequence[Row]) -> Tensor:
        return self.last_logits(rows, [1] * len(rows))

    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        try:
            return once_each(rows, counts, self._compute_apart_from_nan)
        except BaseException:
            self._shards = []  # Ctrl-C too: the tables now list tokens that the caches never got
            raise

    def cached_length(self, tokens: Sequence[int]) -> int:
        return max((shard.table.longest_start(tokens).length for shard in self._shards), default=0)

    def release(self, rows: Sequence[Row]) -> None:
        for shard in self._shards:
            shard.table.release(rows)

    def footprint(self, tokens: int, rows: int) -> int:
        return super().footprint(tokens, rows) + tokens * self._token_bytes + rows * self._row_bytes

    def _compute_apart_from_nan(self, counts: Mapping[Row, int]) -> Iterable[tuple[Row, Tensor]]:
        """A NaN in the cache reaches every row through attention's mask, even once it is freed."""
        results = self._compute(counts)
        if with_nan := [row for row, logits in results.items() if _has_nan(logits)]:
            self._shards = []
            for row in with_nan:
                results |= self._compute({row: counts[row]})
                if _has_nan(results[row]):
                    self._shards = []
        return [(row, torch.from_numpy(logits)) for row, logits in results.items()]

    def _compute(self, counts: Mapping[Row, int]) -> dict[Row, np.ndarray]:
        results: dict[Row, list[np.ndarray]] = {row: [] for row in counts}
        for shard, share in self._assign(list(counts)):
            feeds = shard.table.plan({row: counts[row] for row in share})
            for readers, logits in shard.context.compute(feeds):
                for row in readers:
                    results[row].append(logits)
        self._shards[1:] = [shard for shard in self._shards[1:] if shard.table.places]
        return {row: np.stack(logits) for row, logits in results.items()}

    def _assign(self, rows: Sequence[Row]) -> list[tuple[_Shard, list[Row]]]:
        """Each shard's rows. A row stays in its shard, and new rows join theirs by prefix."""
        new = [row for row in rows if not any(row in shard.table.places for shard in self._shards)]
        new.sort(key=lambda row: (row.prompt, row.output))
        room = sum(self._shard_rows - len(shard.table.places) for shard in self._shards)
        for _ in range(room, len(new), self._shard_rows):
            self._add_shard(Context(self._model, self._cell_limit))
        shares = []
        for shard in self._shards:
            places = shard.table.places
            joining, new = (
                new[: self._shard_rows - len(places)],
                new[self._shard_rows - len(places) :],
            )
            shard.context.reserve(len(places) + len(joining))
            if share := [row for row in rows if row in places] + joining:
                shares.append((shard, share))
        return shares

    def _add_shard(self, context: Context) -> None:
        idle_limit = 0 if self._shards else self._cache_tokens
        table = SequenceTable(context, idle_limit, self._model.is_recurrent)
        self._shards.append(_Shard(context, table))


def _probe(model: GgufModel, context: Context) -> tuple[int, int]:
    """The bytes that a token and a row take. Running two tokens tells, for any architecture."""
    sizes = []
    for position in range(2):
        for _, logits in context.compute([Feed((0,), position, [0], {0: [Row((), [])]}, 0)]):
            if np.isnan(logits).any():
                raise model.damaged("its predictions are not numbers")
        sizes.append(context.state_bytes(0))
    context.cut(0, 0)
    token_bytes = sizes[1] - sizes[0]
    # llama.cpp keeps a row's logits twice: in its graph, and in its output.
    return token_bytes, sizes[0] - token_bytes + 2 * 4 * model.logit_count


def _has_nan(logits: np.ndarray) -> bool:
    return bool(np.isnan(logits[:, 0]).any())  # one that came through attention is in all of them


def _declared_sampling(model: GgufModel) -> dict[str, float]:
    """What the converter copied from generation_config.json."""
    declared = {}
    for name, (key, kind) in _SAMPLING_KEYS.items():
        with suppress(ValueError):  # a key that is missing reads as ""
            declared[name] = kind(model.metadata(f"general.sampling.{key}"))
    return declared


def _budget(model: GgufModel) -> int:
    """A layer's cache lies where its weights do, so a model in both places gets the lesser."""
    budgets = []
    if model.on_gpu and torch.cuda.is_available():
        cards = range(torch.cuda.device_count()) if model.card is None else [model.card]
        budgets.append(memory_budget({torch.device("cuda", card) for card in cards}))
    if model.on_host or not budgets:
        budgets.append(memory_budget({torch.device("cpu")}, mapped_bytes=model.weight_bytes))
    return min(budgets)
