"""The backend for transformers models: it picks the quickest path that is right for each."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...common.errors import ModelError
from ..base import Backend, Row
from ..devices import choose_device, choose_dtype
from ..memory import explained_memory, memory_budget
from ..tokenizer import Tokenizer, TransformersTokenizer
from . import families
from .adapters import without_wrapper
from .fused import fused_path, has_fused_pass
from .loading import load_pretrained
from .native.runner import NativeRunner
from .packing import pack_linears
from .paths import DEFAULT_CACHE_TOKENS, Engine, choose_engine
from .runner import Framing


class TransformersBackend(Backend):
    """Runs a transformers model as it is now, and leaves the caller's object as it was.

    `pack` copies the weights into a quicker layout; by default that is done on a CPU only.
    `dtype` is the type of those copies. `cache_tokens` bounds the prefixes kept between calls.
    """

    path: str
    """How the model runs: "trie", "padded" or "uncached". See docs/models.md."""

    _loaded_as: tuple[torch.device, torch.dtype] | None = None

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        pack: bool | None = None,
        dtype: str | torch.dtype | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        model = without_wrapper(model)
        _check_is_language_model(model)
        config, wrapped = model.config.get_text_config(), TransformersTokenizer(tokenizer)
        framing = Framing(model, wrapped.end_ids)
        length = families.context_length(config)
        super().__init__(
            wrapped, length and length - framing.added_tokens, families.declared_eos_ids(model)
        )
        self.encoder_decoder = framing.encoder_decoder

        device, devices = model.device, {parameter.device for parameter in model.parameters()}
        weights = model.dtype if dtype is None else choose_dtype(dtype, device)
        if pack is None:
            pack = device.type == "cpu" or weights is not model.dtype
        is_wide = weights.itemsize >= 4 and not families.is_quantised(model)
        self._model = _skeleton_copy(model, pack)
        with explained_memory():
            engine = _engine(self._model, framing, wrapped, weights, pack, cache_tokens)
        self._engine, self.path = engine, engine.name
        self.shares_prefixes, self.caches_prefixes = self.path == "trie", engine.caches_prefixes
        # The native pass computes in float32, however narrow its weights are.
        self.full_precision = is_wide or isinstance(engine.path, NativeRunner)
        self.memory_budget = engine.share_budget(memory_budget(devices))

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
        cache_tokens: int | None = None,
        _beside: Iterable[Backend] = (),
    ) -> "TransformersBackend":
        """Load a model, or a PEFT adapter with its base, from the hub or a folder."""
        place = choose_device(device)
        weights = choose_dtype(dtype, place)
        peers = [each for each in _beside if isinstance(each, TransformersBackend)]
        arithmetic = torch.float32 if weights is torch.int8 else weights
        model, tokenizer = load_pretrained(
            name,
            place,
            arithmetic,
            keeps_width=place.type == "cpu" and arithmetic is torch.float32,
            spread=device == "auto",
            trust_remote_code=trust_remote_code,
            peers=[peer._model for peer in peers if peer._loaded_as == (place, weights)],
        )
        model._boolang_owned = not _has_shared_weights(model)
        quantised = weights if weights is torch.int8 else None
        backend = cls(model, tokenizer, pack=True, dtype=quantised, cache_tokens=cache_tokens)
        backend._loaded_as = (place, weights)
        return backend

    def logits(self, rows: Sequence[Row]) -> Tensor:
        return self.last_logits(rows, [1] * len(rows))

    @torch.inference_mode()
    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        with explained_memory():
            return self._engine.path.last_logits(rows, counts)

    @torch.inference_mode()
    def release(self, rows: Sequence[Row]) -> None:
        self._engine.path.release(rows)

    def cached_length(self, tokens: Sequence[int]) -> int:
        return self._engine.path.cached_length(tokens)

    def footprint(self, tokens: int, rows: int) -> int:
        held = tokens * self._engine.token_bytes + rows * self._engine.row_bytes
        return super().footprint(tokens, rows) + held


def _check_is_language_model(model: Any) -> None:
    name = type(model).__name__
    if hasattr(model, "config"):
        families.check_generates(model.config, name)
    if not hasattr(model, "generate"):
        hint = "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        raise ModelError(f"a {name} does not predict tokens", hint=hint)


def _engine(
    model: Any,
    framing: Framing,
    tokenizer: Tokenizer,
    weights: torch.dtype,
    pack: bool,
    cache_tokens: int | None,
) -> Engine:
    """Takes the model over. `weights` is the type that packed weights get."""
    config = model.config.get_text_config()
    if pack and has_fused_pass(model):
        limit = DEFAULT_CACHE_TOKENS if cache_tokens is None else cache_tokens
        if engine := _fused_engine(model, weights, limit):
            return engine

    narrower = None if weights is model.dtype else weights
    copies = pack and model.device.type == "cpu"
    if copies and families.can_pack(model):
        pack_linears(model, narrower)
    elif narrower:
        raise ModelError(
            f"this {config.model_type} model cannot be converted to {narrower} here",
            hint="load it by name in bfloat16, or use a .gguf file",
        )
    if pack and (copies or not _is_ours(model)) and not _has_shared_weights(model):
        _copy_tensors(model)
    is_float32 = weights is torch.float32 and not families.is_quantised(model)
    return choose_engine(model, framing, tokenizer, cache_tokens, is_float32)


def _fused_engine(model: Any, weights: torch.dtype, cache_tokens: int) -> Engine | None:
    config = model.config.get_text_config()
    if not (path := fused_path(model, weights, families.attention_windows(config), cache_tokens)):
        return None
    itemsize = 4 if model.device.type == "cpu" else model.dtype.itemsize
    token_bytes = families.cache_bytes_per_token(config, itemsize)
    return Engine("trie", path, token_bytes, caches_prefixes=True)


def _copy_tensors(model: Any) -> None:
    """So that a checkpoint's memory map closes, and later training changes nothing."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:
            parameter.data = parameter.data.clone()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.clone())


def _is_ours(model: Any) -> bool:
    return getattr(model, "_boolang_owned", False) or _has_shared_weights(model)


def _has_shared_weights(model: Any) -> bool:
    return getattr(model, "_boolang_shared", False)


def _skeleton_copy(model: Any, pack: bool) -> Any:
    """A model that is ours to change: its modules and config are new, its plain weights shared."""
    if _is_ours(model):  # no copy, so each layer is freed once it is packed
        return model.eval()
    shared: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if type(parameter) is nn.Parameter:
                shared[id(parameter)] = nn.Parameter(parameter.data, False)
            elif not pack:  # a quantised layer moves state between itself and its weight
                shared[id(module)] = module
    skeleton = copy.deepcopy(model, shared)
    for module in skeleton.modules():
        if shared.get(id(module)) is not module:
            module.training = False
    return skeleton
