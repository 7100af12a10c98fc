"""Loading a model for `fill`, `rewrite` and `senses`. Only then is transformers imported."""

import os
from typing import Any

import torch

from ..backends.devices import ROUNDED, choose_device, parse_dtype
from ..bytecode.program import Program
from ..common.errors import OptionError
from .reader import MaskReader, cannot_fill
from .settings import DEFAULT_MASKED_MODEL


class MaskedModel:
    """A model for `fill`, `rewrite` and `senses`. It belongs to one thread at a time.

    A model of another kind, such as GPT-2, loads too, and serves `senses` alone.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MASKED_MODEL,
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from ..backends.hf.loading import load_pretrained

        if not isinstance(model, str | os.PathLike):
            raise OptionError("the model must be a name, a folder or a MaskedModel")
        name = os.fspath(model)
        place = choose_device(device)
        weights = parse_dtype(dtype, place)
        if weights in ROUNDED or name.lower().endswith(".gguf"):
            hint = "use a Hugging Face model in float32, bfloat16 or float16"
            raise OptionError("fill, rewrite and senses run no int8, int4 or .gguf", hint=hint)
        loader = _Loader()
        network, tokenizer = load_pretrained(
            name, place, weights, trust_remote_code=trust_remote_code, model_class=loader
        )
        self._reader = MaskReader(name, network, tokenizer, loader.has_head)

    def __repr__(self) -> str:
        return f"<MaskedModel {self._reader.name}>"


ModelArgument = MaskedModel | str | os.PathLike[str] | None


def reader_for(
    program: Program, model: ModelArgument, predicts: bool, **loading: Any
) -> MaskReader:
    """The given model, or the header's, or the default. A wrong kind is refused unloaded."""
    model = model or program.header.model or DEFAULT_MASKED_MODEL
    if isinstance(model, MaskedModel):
        return model._reader
    if predicts and isinstance(model, str | os.PathLike):
        _check_is_masked(os.fspath(model), loading.get("trust_remote_code", False))
    return MaskedModel(model, **loading)._reader


def _check_is_masked(name: str, trust_remote_code: bool) -> None:
    from transformers import AutoConfig

    from ..backends.hf.families import is_masked
    from ..backends.hf.loading import explained_failures

    with explained_failures(name):
        if name.lower().endswith(".gguf") or not is_masked(
            AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        ):
            raise cannot_fill(name)


class _Loader:
    """Picks the class by the config, and notes whether the checkpoint has a head to predict with.

    Without that check a sentence encoder would load with a random head, and predict noise.
    """

    has_head = False

    def from_config(self, config: Any, **options: Any) -> Any:
        return _auto_class(config).from_config(config, **options)

    def from_pretrained(self, name: str, *, config: Any, **options: Any) -> Any:
        from ..backends.hf.families import is_masked

        network, report = _auto_class(config).from_pretrained(
            name, config=config, output_loading_info=True, **options
        )
        self.has_head = is_masked(config) and not report["missing_keys"]
        return network


def _auto_class(config: Any) -> Any:
    from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

    from ..backends.hf.families import is_masked

    if is_masked(config):
        return AutoModelForMaskedLM
    return AutoModel if config.is_encoder_decoder else AutoModelForCausalLM
