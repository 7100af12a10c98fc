"""Copying, joining and measuring transformers' own caches. None of this changes its argument."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache, EncoderDecoderCache

# These hold keys and values as [rows, heads, tokens, width], and any other state by rows.
_PLAIN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_BY_TOKEN = ("keys", "values")


def is_plain(cache: Any) -> bool:
    """Whether we know its layout, and so can join it to another."""
    return type(cache) is DynamicCache and all(
        type(layer).__name__ in _PLAIN_LAYERS for layer in cache.layers
    )


def selected(cache: Any, places: Sequence[int] | None) -> Any:
    """A copy that a pass may change, of these rows or of all."""
    # A pass makes new keys and values, so those can be shared. It overwrites recurrent states.
    shared = {id(tensor): tensor for name, tensor in _tensors(cache) if name in _BY_TOKEN}
    if places is None:
        return copy.deepcopy(cache, shared)
    if type(cache) not in (DynamicCache, EncoderDecoderCache):  # it may not reorder all it holds
        return copy.deepcopy(cache, {id(x): x[list(places)] for _, x in _tensors(cache) if x.ndim})
    cache = copy.deepcopy(cache, shared)
    cache.reorder_cache(torch.tensor(places))
    return cache


def joined(caches: Sequence[Any], width: int) -> Any:
    """The rows of plain caches in one, with padding added or cut on the left to fit `width`."""
    whole = copy.copy(caches[0])
    whole.layers = [copy.copy(layer) for layer in whole.layers]
    for index, layer in enumerate(whole.layers):
        parts = [vars(cache.layers[index]) for cache in caches]
        vars(layer).update({name: _joined(name, parts, width) for name in parts[0]})
    return whole


def _joined(name: Any, holders: Sequence[dict[Any, Any]], width: int) -> Any:
    parts = [holder[name] for holder in holders]
    first = parts[0]
    if isinstance(first, dict):
        return {key: _joined(key, parts, width) for key in first}
    if str(name).startswith("cumulative_length"):
        return first * 0 + width  # an int or a tensor
    if not isinstance(first, Tensor) or first.ndim < 2:
        return first
    if name in _BY_TOKEN:
        length = min(width, max(part.shape[-2] for part in parts))  # a window keeps fewer
        parts = [functional.pad(part, (0, 0, length - part.shape[-2], 0)) for part in parts]
    return torch.cat(parts)


def sizes(cache: Any) -> tuple[int, int]:
    """The bytes of its keys and values, and of the rest."""
    tensors = [(name in _BY_TOKEN, x.nbytes) for name, x in _tensors(cache) if x.ndim]
    by_token = sum(size for is_by_token, size in tensors if is_by_token)
    return by_token, sum(size for _, size in tensors) - by_token


def copies_with_nan(cache: Any) -> Iterator[Any]:
    """For each kind of recurrent state in the cache, a copy with that kind set to NaN."""
    for kind in ("conv_states", "recurrent_states"):
        with_nan = selected(cache, None)
        states = [x for name, x in _tensors(with_nan) if name == kind and x.is_floating_point()]
        for state in states:
            state.fill_(math.nan)
        if states:
            yield with_nan


def _tensors(value: Any, name: Any = None) -> Iterator[tuple[Any, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item, name)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _tensors(item, key if isinstance(key, str) else name)
    elif type(value).__name__.endswith(("Cache", "Layer")):
        yield from _tensors(vars(value))
