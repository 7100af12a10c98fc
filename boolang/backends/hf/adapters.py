"""PEFT adapters: finding one's base model, and putting the adapter on it."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.utils import cached_file, find_adapter_config_file

from ...common.errors import ModelError, require

_PER_TOKEN_KINDS = {"LORA", "IA3"}
_CALLING_WRAPPERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.ia3.layer.Linear"}
_WHOLE_MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin")
# Any other way to start a LoRA, such as PiSSA, changes the base's weights whenever it is loaded.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter(NamedTuple):
    name: str
    base: str
    revision: str | None  # of the base
    has_tokenizer: bool
    rewrites_base: bool

    def needs_a_wide_base(self) -> bool:
        """PEFT keeps LoRA's two matrices in float32, and rounds all else to the base's type."""
        names = require("peft", "adapters").load_peft_weights(self.name, "cpu")
        return self.rewrites_base or not all(map(is_lora_weight, names))

    def attach(self, model: Any, token_count: int) -> Any:
        """The model, changed in place, in PEFT's wrapper."""
        peft = require("peft", "adapters")
        self._resize(model, peft.load_peft_weights(self.name, "cpu"), token_count)
        misfit = ModelError(
            f"the adapter {self.name} does not fit {self.base}",
            hint="check base_model_name_or_path in its adapter_config.json",
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "Found missing adapter keys")  # they would be random
            try:
                return peft.PeftModel.from_pretrained(model, self.name, torch_device="cpu")
            except (UserWarning, RuntimeError, ValueError) as error:
                signs = ("missing adapter keys", "size mismatch", "not found in the base model")
                if any(sign in str(error) for sign in signs):
                    raise misfit from error
                raise

    def _resize(self, model: Any, weights: dict[str, Tensor], token_count: int) -> None:
        """Training may have added tokens, and then the adapter holds the whole embedding."""
        embedding = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is embedding)
        wrappers = ("", ".base_layer", ".token_adapter.base_layer")
        endings = tuple(f"{path}{wrapper}.weight" for wrapper in wrappers)
        saved = [len(weight) for name, weight in weights.items() if name.endswith(endings)]
        rows = (
            saved[0] if saved else max(embedding.num_embeddings, self.has_tokenizer * token_count)
        )
        if rows != embedding.num_embeddings:
            model.resize_token_embeddings(rows, mean_resizing=False)


def is_lora_weight(path: str) -> bool:
    return ".lora_A." in path or ".lora_B." in path


def find_adapter(name: str) -> Adapter | None:
    """None for a whole model, even one that has an adapter beside its own weights."""
    if os.path.isfile(name) or any(any(Path(name).glob(each)) for each in _WHOLE_MODEL_FILES):
        return None
    if not (path := find_adapter_config_file(name)):
        return None
    require("peft", "adapters")
    settings = json.loads(Path(path).read_bytes())
    if not (base := settings.get("base_model_name_or_path")):
        hint = "set base_model_name_or_path in its adapter_config.json"
        raise ModelError(f"the adapter {name} does not name its base model", hint=hint)
    if (task := settings.get("task_type")) not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        hint = "choose an adapter for CAUSAL_LM or SEQ_2_SEQ_LM"
        raise ModelError(f"{name} is an adapter for {task}, which writes no text", hint=hint)
    has_tokenizer = optional_file(name, "tokenizer_config.json") is not None
    rewrites_base = settings.get("init_lora_weights", True) not in _HARMLESS_STARTS
    return Adapter(name, base, settings.get("revision"), has_tokenizer, rewrites_base)


def optional_file(name: str, file: str, revision: str | None = None) -> str | None:
    """The path of a model's file, fetched if need be, or None if it has no such file."""
    return cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def without_wrapper(model: Any) -> Any:
    """The model inside a PEFT wrapper, if its adapters do all their work in its layers."""
    if hasattr(model, "get_base_model") and all(map(_is_per_token, model.peft_config.values())):
        return model.get_base_model()
    return model


def _is_per_token(adapter: Any) -> bool:
    is_activated = getattr(adapter, "alora_invocation_tokens", None)
    return adapter.peft_type in _PER_TOKEN_KINDS and not is_activated


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    wrappers: list[Any] = [each for each in model.modules() if _only_calls_its_base(each)]
    # To turn off one that is merged would take it out of the weights.
    active = [each for each in wrappers if not (each.disable_adapters or each.merged)]
    for wrapper in active:
        wrapper.enable_adapters(False)
    try:
        yield
    finally:
        for wrapper in active:
            wrapper.enable_adapters(True)


def pinned_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that must stay as PEFT built them, neither packed nor replaced by shared ones.

    Plain LoRA and IA³ only call the layer that they wrap. Other kinds, such as DoRA and trainable
    tokens, read its weight, its layout or its class.
    """
    wrappers = (each for each in model.modules() if "base_layer" in each._modules)
    return {
        module for each in wrappers if not _only_calls_its_base(each) for module in each.modules()
    }


def _only_calls_its_base(wrapper: nn.Module) -> bool:
    kind = f"{type(wrapper).__module__}.{type(wrapper).__name__}"
    return kind in _CALLING_WRAPPERS and not getattr(wrapper, "lora_variant", None)
