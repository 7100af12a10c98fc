"""Attention for a packed trie: each token sees its ancestors, wherever they lie in the KV cache.

Tokens are taken in blocks. What a block's tokens share is read once, as one matrix under a mask.
When many rows each add one token, what a row has to itself is read for that row alone, so the
work never grows with the square of the row count (as in Hydragen, by Juravsky et al.).
"""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..devices import upload
from .prefixes import Branch, chunked

_BLOCK_TOKENS = 128  # larger blocks mask more away, and smaller ones read the cache more often
_FEW_ROWS = 8  # up to here one masked matrix is quicker, however little the rows share
_OWN_SLOTS = 256  # of a branch's path, past which a block of its own is worth the extra call
_SPLIT_ROWS = 32  # rows that gather their own keys at once
_FEWEST_SLOTS = 1024  # that the cache allocates
_NAN_FLAGS = -1  # a layer of the cache that marks each slot whose NaN was stored as zero


class AttentionLayer(NamedTuple):
    window: int | None  # how far back it sees, or None for all the way
    token_bytes: int


class KVCache:
    """One [slots, 2, kv heads, width] tensor a layer, which grows ahead of need."""

    def __init__(self) -> None:
        self._layers: dict[int, Tensor] = {}
        self._used = 0

    @property
    def nbytes(self) -> int:
        """The size of the slots that have ever been written."""
        return sum(store[: self._used].nbytes for store in self._layers.values())

    def reserve(self, slots: int) -> None:
        self._used = slots

    def write(self, layer: int, slots: Tensor, entries: Tensor) -> Tensor:
        store = self._layers.get(layer)
        if store is None or len(store) < self._used:
            # On a CPU, pages cost nothing until they are written.
            capacity = max(_FEWEST_SLOTS, int(self._used * (4 if entries.is_cpu else 1.25)))
            grown = _zeros((capacity, *entries.shape[1:]), entries)
            if store is not None:
                grown[: len(store)] = store
            store = self._layers[layer] = grown
        return store.index_copy_(0, slots, entries)


def _zeros(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Zeros, because a masked slot is still multiplied, and a stray NaN would spread."""
    if not like.is_cpu:
        return like.new_zeros(shape)
    # NumPy gets zeroed huge pages from the system lazily, where torch would write to every page.
    memory = np.zeros(math.prod(shape) * like.element_size(), dtype=np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(shape)


class _View(NamedTuple):
    """A block's indices and masks as tensors, for one device and one window."""

    shared: slice | Tensor
    mask: Tensor  # additive: [tokens, shared slots + own slots]
    own_keys: Tensor | None  # [tokens, kv heads, own slots], into the cache as rows of one head
    own_values: Tensor | None  # [tokens · heads, own slots]


class _Block:
    def __init__(self, branches: Sequence[Branch], split: bool) -> None:
        paths = [branch.path for branch in branches]
        self.positions = np.concatenate(
            [np.arange(len(path) - len(tokens), len(path)) for tokens, path in branches]
        )
        slots, users = np.unique(np.concatenate(paths), return_counts=True)
        depths = [len(path) for path in paths]
        if split:
            is_shared = users * _FEW_ROWS > max(len(branches), 2 * _FEW_ROWS)
            # An ancestor has all its descendants' users, so a path's shared part is a prefix.
            depths = [int(is_shared[slots.searchsorted(path)].sum()) for path in paths]
            slots = slots[is_shared]

        self.shared: slice | np.ndarray = slots
        if len(slots) and slots[-1] - slots[0] < 1.5 * len(slots) + 64:  # not worth a copy
            self.shared = slice(int(slots[0]), int(slots[-1]) + 1)
            slots = np.arange(slots[0], slots[-1] + 1)
        own_width = max(len(path) - depth for path, depth in zip(paths, depths, strict=True))
        self.own = np.zeros((len(branches), own_width), dtype=np.int64)

        # Each column's position on each branch's path; a column that is not on it is out of reach.
        places = np.full((len(branches), len(slots) + own_width), np.iinfo(np.int32).max, np.int32)
        for place, own, path, depth in zip(places, self.own, paths, depths, strict=True):
            place[np.searchsorted(slots, path[:depth])] = np.arange(depth)
            place[len(slots) :][: len(path) - depth] = np.arange(depth, len(path))
            own[: len(path) - depth] = path[depth:]
        places = np.repeat(places, [len(branch.tokens) for branch in branches], axis=0)
        self.distances = self.positions[:, None] - places
        self._views: dict[object, _View] = {}

    def view(self, store: Tensor, heads: int, window: int | None) -> _View:
        key = (store.device, store.shape[2], heads, window)
        if key not in self._views:
            self._views[key] = self._make_view(store, heads, window)
        return self._views[key]

    def _make_view(self, store: Tensor, heads: int, window: int | None) -> _View:
        visible = (self.distances >= 0) & (self.distances < (window or math.inf))
        mask = torch.from_numpy(np.where(visible, np.float32(0), np.float32("-inf")))
        mask = upload(mask, store.device).to(store.dtype)
        shared: slice | Tensor
        if isinstance(self.shared, slice):
            shared = self.shared
        else:
            shared = upload(torch.from_numpy(self.shared), store.device)
        if not self.own.size:
            return _View(shared, mask, None, None)
        kv_heads = store.shape[2]
        own = self.own[:, None, :] * (2 * kv_heads) + np.arange(kv_heads)[:, None]
        keys = upload(torch.from_numpy(own), store.device)
        values = (keys + kv_heads).repeat_interleave(heads // kv_heads, dim=1)
        return _View(shared, mask, keys, values.flatten(0, 1))

    def attend(
        self,
        query: Tensor,
        store: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        tokens, heads, width = query.shape
        shared, mask, own_keys, own_values = self.view(store, heads, window)
        entries = store[shared] if isinstance(shared, slice) else store.index_select(0, shared)
        both = entries.permute(1, 2, 0, 3)  # [2, kv heads, slots, width]
        query = query.unflatten(1, (both.shape[1], -1))  # [tokens, kv heads, group, width]
        kv_heads, group = query.shape[1:3]
        if own_keys is None and softcap is None and sinks is None:
            # No quick CUDA kernel takes both a mask and `enable_gqa`. So each kv head is a batch
            # of its own, in which all query heads read one view of it.
            keys, values = both[:, :, None].expand(-1, -1, group, -1, -1)
            mixed = functional.scaled_dot_product_attention(
                query.permute(1, 2, 0, 3), keys, values, mask, scale=scale
            )
            return mixed.permute(2, 0, 1, 3).reshape(tokens, heads, width)

        query, (keys, values) = query * scale, both
        scores = torch.einsum("tkgw,ksw->tkgs", query, keys)
        by_head = store.view(-1, width)
        if own_keys is not None:
            own_scores = query @ functional.embedding(own_keys, by_head).transpose(2, 3)
            scores = torch.cat([scores, own_scores], dim=-1)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = (scores + mask[:, None, None]).float()
        weights = scores.softmax(-1)
        if sinks is not None:  # one more score for each head, which takes weight and has no value
            weights *= (scores.logsumexp(-1, True) - sinks.view(kv_heads, -1, 1)).sigmoid()
        weights = weights.to(query.dtype)
        mixed = torch.einsum("tkgs,ksw->tkgw", weights[..., : len(entries)], values)
        if own_values is not None:
            own_weights = weights[..., len(entries) :].flatten(0, 2)
            mixed = mixed + functional.embedding_bag(
                own_values, by_head, per_sample_weights=own_weights, mode="sum"
            ).view(mixed.shape)
        return mixed.reshape(tokens, heads, width)


def _group(branches: Sequence[Branch]) -> Iterable[tuple[list[Branch], bool]]:
    """The branches in blocks, and for each block whether its rows read their own slots apart."""
    singles = [branch for branch in branches if len(branch.tokens) == 1]
    if len(singles) > _FEW_ROWS:
        branches = [branch for branch in branches if len(branch.tokens) > 1]
        # Rows are padded to the longest of their block, so like lengths go together.
        singles.sort(key=_length_class)
        for _, alike in groupby(singles, _length_class):
            for block in chunked(alike, _SPLIT_ROWS):
                yield block, len(block) > _FEW_ROWS
    for run in _related_runs(branches):
        for block in chunked(run, _BLOCK_TOKENS):
            yield block, False


def _related_runs(branches: Sequence[Branch]) -> Iterable[Sequence[Branch]]:
    """Splits between long branches that share little, since one mask would hide most of both."""
    start = 0
    for index, (before, branch) in enumerate(pairwise(branches), 1):
        if len(branch.tokens) >= _FEW_ROWS and len(branch.path) > _OWN_SLOTS:
            common = min(len(before.path), len(branch.path))
            if len(branch.path) - (before.path[:common] == branch.path[:common]).sum() > _OWN_SLOTS:
                yield branches[start:index]
                start = index
    yield branches[start:]


def _length_class(branch: Branch) -> int:
    return (len(branch.path) // 32).bit_length()


class PackedPass:
    """One forward pass over some branches: its tokens in order, and the attention between them."""

    def __init__(
        self, branches: Sequence[Branch], cache: KVCache, windows: Sequence[int | None]
    ) -> None:
        groups = list(_group(branches))
        self._blocks = [_Block(block, split) for block, split in groups]
        self._cache = cache
        self._windows = windows
        self.layers_left = len(windows)
        ordered = [branch for block, _ in groups for branch in block]
        self.tokens = torch.tensor([token for branch in ordered for token in branch.tokens])
        self.positions = torch.from_numpy(np.concatenate([b.positions for b in self._blocks]))
        self.slots = torch.from_numpy(np.concatenate([r.path[-len(r.tokens) :] for r in ordered]))
        self._slots_on: dict[torch.device, Tensor] = {}
        self._branches = ordered
        self._sums: list[Tensor] = []  # of each token's entries, a layer at a time

    def attend(
        self,
        layer: int,
        query: Tensor,
        entries: Tensor,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Cache the pass's keys and values, and attend.

        `query` and the result: [tokens, heads, width]. `entries`: [tokens, 2, kv heads, width].
        """
        # A masked slot is still multiplied, so a NaN there would reach other rows.
        self._sums.append(entries.sum((1, 2, 3), dtype=torch.float32))
        store = self._write(layer, entries.nan_to_num(0, 0, 0))
        settings = (scale, self._windows[layer], softcap, sinks)
        self.layers_left -= 1
        if len(self._blocks) == 1:
            return self._blocks[0].attend(query, store, *settings)
        queries = query.split([len(block.positions) for block in self._blocks])
        pairs = zip(self._blocks, queries, strict=True)
        return torch.cat([block.attend(q, store, *settings) for block, q in pairs])

    def sees_nan(self) -> Tensor:
        """After the last layer: whether each token attends to entries that were not finite.

        It is worked out on the device, so the host need not wait for the pass.
        """
        device = self._sums[0].device
        sums = torch.stack([each.to(device) for each in self._sums]).sum(0)
        flags = self._write(_NAN_FLAGS, ~sums.isfinite())
        paths = [branch.path for branch in self._branches]
        offsets = np.cumsum([0, *map(len, paths[:-1])])
        offsets = offsets.repeat([len(branch.tokens) for branch in self._branches])
        slots, starts, ends = (
            upload(torch.from_numpy(each), device)
            for each in (np.concatenate(paths), offsets, offsets + self.positions.numpy() + 1)
        )
        counts = functional.pad(flags[slots].cumsum(0), (1, 0))
        return counts[ends] > counts[starts]

    def _write(self, layer: int, entries: Tensor) -> Tensor:
        if entries.device not in self._slots_on:
            self._slots_on[entries.device] = upload(self.slots, entries.device)
        return self._cache.write(layer, self._slots_on[entries.device], entries)
