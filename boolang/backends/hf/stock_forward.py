"""A model's own forward pass on the trie, and the survey that shows whether it can be."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...common.errors import ModelError
from ..devices import upload
from ..trie.attention import AttentionLayer, PackedPass

_TRIE, _SURVEY = "boolang_trie", "boolang_survey"
_SURVEY_TOKENS = 2
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}

# Not an argument of the pass, since some models hand none on to their attention.
_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


class _Reach(NamedTuple):
    """What the survey hands to attention in place of a causal mask."""

    window: int | None


def survey_attention(model: Any, token: int) -> list[AttentionLayer]:
    """Each use of attention in a pass, in order. Raises if one is more than the trie can do.

    The windows are those of the model's own masks: a config may name one that no layer uses.
    """
    layers: list[AttentionLayer] = []

    def note(query: Tensor, key: Tensor, value: Tensor, mask: Any, **more: Any) -> Tensor:
        tensors = {name for name, argument in more.items() if isinstance(argument, Tensor)}
        if not isinstance(mask, _Reach) or tensors - _KNOWN_TENSORS:
            raise ValueError("a layer has a mask or a bias of its own")
        if key.shape != value.shape or (len(key), key.shape[2]) != (1, _SURVEY_TOKENS):
            raise ValueError("a layer does not have a key and a value of one size for each token")
        layers.append(AttentionLayer(mask.window, 2 * key[0, :, 0].nbytes))
        return torch.zeros_like(query[0]).transpose(0, 1)

    positions = torch.arange(_SURVEY_TOKENS, device=model.device)
    _run(model, _SURVEY, note, torch.full_like(positions, token), positions, positions[-1:])
    return layers


def _survey_mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> _Reach | None:
    """None for a mask that is neither causal nor a sliding window."""

    def is_usual(queries: Tensor) -> bool:
        keys, first = torch.arange(int(queries[-1]) + 1), torch.tensor(0)
        visible = (keys <= queries) & (queries - keys < (local_size or len(keys)))
        return torch.equal(mask_function(first, first, queries, keys), visible)

    near = torch.arange(_SURVEY_TOKENS)[:, None]
    try:
        is_known = is_usual(near + 2 * (local_size or 1))
    except IndexError:  # it looks up which tokens are an image's, so it knows only the pass's own
        is_known = is_usual(near)
    return _Reach(local_size) if is_known else None


class StockForward:
    """The model's own forward pass, with its attention replaced by the trie's."""

    def __init__(self, model: Any) -> None:
        self._model, self._device = model, model.device

    def __call__(self, packed: PackedPass, reads: list[int]) -> Tensor:
        """The logits of the tokens at these places in the pass."""
        layer_count = packed.layers_left

        def attend(query: Tensor, key: Tensor, value: Tensor, mask: None, **more: Any) -> Tensor:
            layer = layer_count - packed.layers_left  # not its index: some models loop over layers
            entries = torch.stack([key[0], value[0]]).permute(2, 0, 1, 3)
            scale = more.get("scaling") or query.shape[-1] ** -0.5
            softcap, sinks = more.get("softcap"), more.get("s_aux")
            return packed.attend(layer, query[0].transpose(0, 1), entries, scale, softcap, sinks)

        # Places, not a count: given one, Gemma 4 drops the other tokens before its last layers.
        inputs = (packed.tokens, packed.positions, torch.tensor(reads or [0]))
        tokens, positions, places = (upload(each, self._device) for each in inputs)
        logits = _run(self._model, _TRIE, attend, tokens, positions, places)
        if packed.layers_left:  # such a layer would let the variants see each other
            raise ModelError(
                "this model computes attention in a way of its own, which the trie cannot share",
                hint="run it through boolang.FunctionBackend",
            )
        sees_nan = packed.sees_nan().to(self._device)[places, None]
        return logits.masked_fill_(sees_nan.to(logits.device), math.nan)


def _run(
    model: Any,
    name: str,
    attention: Callable[..., Tensor],
    tokens: Tensor,
    positions: Tensor,
    reads: Tensor,
) -> Tensor:
    """One pass. `attention` takes [1, heads, tokens, width], and gives [tokens, heads, width]."""
    stock, earlier = model.config.get_text_config()._attn_implementation, _attention.set(attention)
    model.config._attn_implementation = name
    try:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
        return model(**inputs, use_cache=False, logits_to_keep=reads).logits[0]
    finally:
        model.config._attn_implementation = stock
        _attention.reset(earlier)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **more: Any
) -> tuple[Tensor, None]:
    return _attention.get()(query, key, value, attention_mask, **more)[None].contiguous(), None


AttentionInterface.register(_TRIE, _attend)
AttentionInterface.register(_SURVEY, _attend)
AttentionMaskInterface.register(_SURVEY, _survey_mask)
