"""Loading from the Hugging Face hub or a folder, with one clear message for each way it fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from huggingface_hub import errors as hub_errors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ..errors import BoolangError, ModelError, require


def load_pretrained(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    spread: bool = False,
    trust_remote_code: bool = False,
    model_class: Any = AutoModelForCausalLM,
) -> tuple[Any, Any]:
    """A model and its tokenizer. `spread` places it over every CUDA card."""
    trust = {"trust_remote_code": trust_remote_code}
    placement = {}
    if spread and device.type == "cuda" and torch.cuda.device_count() > 1:
        require("accelerate", "multi-gpu")
        placement = {"device_map": "auto"}
    with explained_failures(name):
        config = AutoConfig.from_pretrained(name, **trust)
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, **trust)
        model = model_class.from_pretrained(name, config=config, dtype=dtype, **trust, **placement)
        return model if placement else model.to(device), tokenizer


@contextmanager
def explained_failures(name: str) -> Iterator[None]:
    try:
        yield
    except BoolangError:
        raise
    except Exception as error:
        raise _explain(name, error) from error


def _explain(name: str, error: BaseException) -> ModelError:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if not os.path.exists(name):
        if caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            hint = "give a Hugging Face name such as openai-community/gpt2, or a folder"
            return ModelError(f"there is no model named {name}", hint=hint)
        if caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
            return ModelError(
                f"{name} is not downloaded, and huggingface.co cannot be reached or refused it",
                hint="check the name and the network, or give a local folder",
            )
    return ModelError(f"cannot load {name}: {str(error).strip().partition(chr(10))[0]}")
