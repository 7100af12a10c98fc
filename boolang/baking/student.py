"""The student: the base model as transformers loads it, with a LoRA adapter from PEFT."""

import copy
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from ..common.errors import ModelError, require
from ..common.files import writing
from ..runs.inputs import warn
from ..tables.stored import CARRIES_ON
from ..vm import choose_device, explained_memory, free_bytes, half_dtype
from .passes import pass_tokens
from .plan import Training

_GIB = 1 << 30
_NOT_TEXT = r".*(vision|visual|audio|multi_modal).*"
_ROUTERS = ("gate", "router")  # of a mixture of experts, which engines do not adapt
_USUAL_PROMPT_TOKENS = 256
_KEPT_VECTORS = 32  # hidden-sized ones that a layer keeps of each token for the backward pass
_LOGIT_BYTES = 16  # a float32 logit, its log-probability and the gradients of both
_ADAPTER_BYTES = 16  # a float32 weight, its gradient and Adam's two moments


class Student:
    """Making one reads only the model's config, and refuses a model that cannot be trained."""

    def __init__(self, name: str, config: Any, settings: Mapping[str, Any], training: Training):
        self.name, self.config, self._training = name, config, training
        self._trusts_code = settings["trust_remote_code"]
        if config.is_encoder_decoder:
            message = f"{name} is an encoder-decoder, and only a causal model can be baked"
            raise ModelError(message, hint="choose one, or serve the program: boolang serve")
        if getattr(config, "quantization_config", None):
            hint = "bake the model that it was made from; an engine can put the adapter on this one"
            raise ModelError(f"{name} is quantised, so it cannot be trained", hint=hint)
        self.device = choose_device(settings["device"])
        asked = str(settings["dtype"]).removeprefix("torch.")
        # float16 would need its loss scaled, so half precision is always bfloat16.
        is_half = asked in ("bfloat16", "float16") or (
            self.device.type == "cuda" and asked != "float32"
        )
        self._has_half = half_dtype(self.device) is torch.bfloat16
        self.dtype = torch.bfloat16 if is_half and self._has_half else torch.float32
        if asked in ("bfloat16", "float16") and not self._has_half:
            warn(f"training is in float32, since {self.device} has no bfloat16")
        try:
            with torch.device("meta"):
                outline = AutoModelForCausalLM.from_config(
                    config, trust_remote_code=self._trusts_code
                )
                self._outline = self._adapted(copy.deepcopy(outline))
        except (ValueError, TypeError) as error:
            detail = str(error).partition("\n")[0]
            message = f"a {config.model_type} model cannot take a LoRA adapter: {detail}"
            raise ModelError(message, hint="serve the program instead: boolang serve") from error
        self.outline = outline
        """The base model, with the shapes of its weights and no values."""

    @staticmethod
    def read_config(name: str, settings: Mapping[str, Any]) -> Any:
        """None if the name is not that of a whole transformers model."""
        try:
            return AutoConfig.from_pretrained(name, trust_remote_code=settings["trust_remote_code"])
        except (OSError, ValueError):
            return None

    def check_fits(self, reply_tokens: int) -> None:
        needed, free = self._bytes(self.dtype, reply_tokens), free_bytes(self.device)
        if needed > free:
            where = f"memory on {self.device}" if self.device.type == "cuda" else "memory"
            can_narrow = self.dtype is torch.float32 and self._has_half
            would_fit = can_narrow and self._bytes(torch.bfloat16, reply_tokens) <= free
            raise ModelError(
                f"training {self.name} needs about {needed / _GIB:,.1f} GiB of {where}, "
                f"and {free / _GIB:,.1f} GiB are free",
                hint="add --dtype bfloat16"
                if would_fit
                else "use a larger machine or a smaller model, or serve the program: boolang serve",
            )

    def _bytes(self, dtype: torch.dtype, reply_tokens: int) -> int:
        config, limit = self.config.get_text_config(), pass_tokens(self.device)
        weights = sum(
            weight.numel() * (_ADAPTER_BYTES if weight.requires_grad else dtype.itemsize)
            for weight in self._outline.parameters()
        )
        # A row that is longer than a pass keeps one vector a layer, and one layer's activations.
        longest, layers = reply_tokens + _USUAL_PROMPT_TOKENS, config.num_hidden_layers
        vectors = max(limit * layers * _KEPT_VECTORS, longest * (layers + _KEPT_VECTORS))
        logits = max(limit, reply_tokens) * config.vocab_size * _LOGIT_BYTES
        return weights + vectors * config.hidden_size * 4 + logits

    def load(self, seed: int) -> Any:
        """With a new adapter, which changes nothing yet."""
        model = self.base()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed % 2**63)
            model = self._adapted(model)
        with explained_memory():
            return model.to(self.device).eval()  # no dropout: the teacher had none

    def save(self, model: Any, folder: Path) -> None:
        config = model.peft_config["default"]
        config.base_model_name_or_path = self.name
        config.target_modules = sorted(config.target_modules)
        with saving(folder):
            model.save_pretrained(folder, save_embedding_layers=False)

    def with_adapter(self, model: Any, adapter: Path) -> Any:
        return require("peft", "bake").PeftModel.from_pretrained(model, adapter, torch_device="cpu")

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.name, trust_remote_code=self._trusts_code)

    def base(self) -> Any:
        """On the CPU, in the type of training."""
        with explained_memory():
            return AutoModelForCausalLM.from_pretrained(
                self.name, dtype=self.dtype, trust_remote_code=self._trusts_code
            )

    def _adapted(self, model: Any) -> Any:
        peft, head = require("peft", "bake"), model.get_output_embeddings()
        layers = {
            name.rpartition(".")[2]: layer
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not head
        }
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self._training.rank,
            lora_alpha=self._training.alpha,
            target_modules=[name for name in layers if name not in _ROUTERS],
            exclude_modules=_NOT_TEXT if self.config.get_text_config() is not self.config else None,
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return peft.get_peft_model(model, config)


@contextmanager
def saving(folder: Path) -> Iterator[None]:
    """safetensors and tokenizers write in Rust, and give the system's error only as text."""
    with writing(folder, CARRIES_ON):
        try:
            yield
        except Exception as error:
            if found := re.search(r"os error (\d+)|code: (\d+)", str(error)):
                number = int(found[1] or found[2])
                raise OSError(number, os.strerror(number)) from error
            raise
