"""The backend for transformers models: it picks the quickest path that is right for each."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..errors import ModelError
from . import families
from .base import Backend, Row
from .devices import choose_device, choose_dtype, memory_budget
from .loading import load_pretrained
from .trie_path import TriePath
from .uncached_path import UncachedPath

DEFAULT_CACHE_TOKENS = 4096


class _Path(Protocol):
    def logits(self, rows: Sequence[Row]) -> Tensor: ...

    def release(self, rows: Sequence[Row]) -> None: ...


class TransformersBackend(Backend):
    """Runs a transformers model as it is now, and leaves the caller's object as it was.

    `pack` copies the weights into a quicker layout; by default that is done on a CPU only.
    `dtype` is the type of those copies. `cache_tokens` bounds the prefixes kept between calls.
    """

    path: str
    """How the model runs: see docs/models.md."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        pack: bool | None = None,
        dtype: str | torch.dtype | None = None,
        cache_tokens: int = DEFAULT_CACHE_TOKENS,
    ) -> None:
        config = model.config
        super().__init__(
            tokenizer, families.context_length(config), families.declared_eos_ids(model)
        )
        device = model.device
        weights = model.dtype if dtype is None else choose_dtype(dtype, device)
        if pack is None:
            pack = device.type == "cpu" or weights is not model.dtype
        self.path = families.choose_path(model)
        if weights is not model.dtype and not (pack and self.path == "trie"):
            raise ModelError(
                f"a {config.model_type} model cannot run with {weights} weights here",
                hint="only packed models on the trie path can: see docs/models.md",
            )
        devices = {parameter.device for parameter in model.parameters()}
        itemsize = 4 if device.type == "cpu" else model.dtype.itemsize
        self._token_bytes = families.cache_bytes_per_token(config, itemsize)
        self._engine: _Path
        if self.path == "trie":
            self._engine = TriePath(_skeleton_copy(model), weights, pack, cache_tokens)
        else:
            self._engine = UncachedPath(_skeleton_copy(model))
        self.memory_budget = memory_budget(devices)

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        cache_tokens: int = DEFAULT_CACHE_TOKENS,
    ) -> "TransformersBackend":
        """Load a model from the hub or a folder."""
        place = choose_device(device)
        weights = choose_dtype(dtype, place)
        model, tokenizer = load_pretrained(
            name,
            place,
            torch.float32 if weights is torch.int8 else weights,
            spread=device == "auto",
            trust_remote_code=trust_remote_code,
        )
        model._boolang_owned = True
        return cls(model, tokenizer, pack=True, dtype=weights, cache_tokens=cache_tokens)

    @torch.inference_mode()
    def logits(self, rows: Sequence[Row]) -> Tensor:
        return self._engine.logits(rows)

    def release(self, rows: Sequence[Row]) -> None:
        self._engine.release(rows)

    def footprint(self, tokens: int, rows: int) -> int:
        return super().footprint(tokens, rows) + tokens * self._token_bytes


def _skeleton_copy(model: Any) -> Any:
    """A model that is ours to change: its modules and config are new, its weights shared."""
    if getattr(model, "_boolang_owned", False):  # no copy, so each layer is freed once it is packed
        return model.eval()
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter
        shared[id(parameter)] = nn.Parameter(parameter.data, False) if is_plain else parameter
    return copy.deepcopy(model, shared).eval()
