"""The backend for transformers models: `paths` picks how each one runs."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...common.errors import ModelError, OptionError
from ..base import Backend, Row
from ..devices import INT4, ROUNDED, choose_device, parse_dtype
from ..memory import explained_memory, memory_budget
from ..tokenizer import TransformersTokenizer
from . import families, native
from .adapters import without_wrapper
from .loading import load_pretrained
from .packing import has_shared_weights, skeleton_copy
from .paths import choose_runner
from .runner import Framing

_SAVED_STATES_SHARE = 0.25  # of the memory budget, for a runner that saves states between calls


class TransformersBackend(Backend):
    """Runs a transformers model as it is now, and leaves the caller's object as it was.

    `pack` copies the weights, on a CPU into the kernel's layout. That is the default only there.
    `dtype` is the type of those copies. `cache_tokens` bounds the prefixes kept between calls.
    """

    path: str
    """How the model runs: "trie", "padded" or "uncached". See docs/models.md."""

    # Its device, and int8 or int4 if it is in either.
    _loaded_as: tuple[torch.device, torch.dtype | None] | None = None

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
        self.sampling_defaults = families.declared_sampling(model)
        self._model_name = getattr(model.config, "name_or_path", "")
        self._shape = getattr(config, "num_hidden_layers", 0), getattr(config, "hidden_size", 0)

        device, devices = model.device, {parameter.device for parameter in model.parameters()}
        weights = parse_dtype(dtype, device) or model.dtype
        _check_kernel_for(weights)
        if pack is None:
            pack = device.type == "cpu" or weights is not model.dtype
        is_wide = weights.itemsize >= 4 and not families.is_quantised(model)
        self._model = skeleton_copy(model, pack)
        with explained_memory():
            runner = choose_runner(self._model, framing, wrapped, weights, pack, cache_tokens)
        self._runner, self.path = runner, runner.path
        self.shares_prefixes, self.caches_prefixes = self.path == "trie", runner.caches_prefixes
        self.full_precision = is_wide or runner.computes_in_float32
        budget = memory_budget(devices, getattr(self._model, "_boolang_mapped_bytes", 0))
        self.memory_budget = budget - runner.reserve(int(budget * _SAVED_STATES_SHARE))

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
        weights = parse_dtype(dtype, place)
        rounded = weights if weights in ROUNDED else None
        _check_kernel_for(weights)
        beside = [each for each in _beside if isinstance(each, TransformersBackend)]
        model, tokenizer = load_pretrained(
            name,
            place,
            weights,
            spread=device == "auto",
            trust_remote_code=trust_remote_code,
            peers=[each._model for each in beside if each._loaded_as == (place, rounded)],
        )
        model._boolang_owned = not has_shared_weights(model)
        # Its matrices may still be in the type of their files.
        is_wide = model._boolang_dtype is torch.float32 and families.can_pack(model)
        packed = rounded or (torch.float32 if is_wide else None)
        backend = cls(model, tokenizer, pack=True, dtype=packed, cache_tokens=cache_tokens)
        backend._loaded_as, backend._model_name = (place, rounded), os.fspath(name)
        return backend

    def logits(self, rows: Sequence[Row]) -> Tensor:
        return self.last_logits(rows, [1] * len(rows))

    @torch.inference_mode()
    def last_logits(self, rows: Sequence[Row], counts: Sequence[int]) -> Tensor:
        try:
            return self._runner.last_logits(rows, counts)
        except (MemoryError, RuntimeError):
            with explained_memory():
                raise

    @torch.inference_mode()
    def release(self, rows: Sequence[Row]) -> None:
        self._runner.release(rows)

    def cached_length(self, tokens: Sequence[int]) -> int:
        return self._runner.cached_length(tokens)

    def footprint(self, tokens: int, rows: int) -> int:
        held = tokens * self._runner.token_bytes + rows * self._runner.row_bytes
        return super().footprint(tokens, rows) + held


def _check_kernel_for(dtype: torch.dtype | None) -> None:
    if dtype is INT4 and not native.expected_kernel():
        message = f"int4 runs only on the native kernel, and there is {native.describe()}"
        raise OptionError(message, hint="use --dtype int8, or a .gguf file")


def _check_is_language_model(model: Any) -> None:
    name = type(model).__name__
    if hasattr(model, "config"):
        families.check_generates(model.config, name)
    if not hasattr(model, "generate"):
        hint = "load it with AutoModelForCausalLM or AutoModelForSeq2SeqLM"
        raise ModelError(f"a {name} does not predict tokens", hint=hint)
