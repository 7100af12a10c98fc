"""Loading from the Hugging Face hub or a folder, with one clear message for each way it fails."""

import copy
import json
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer

from ...common.errors import BoolangError, ModelError, require
from ..devices import ROUNDED
from ..memory import explained_memory
from . import native
from .adapters import Adapter, find_adapter, optional_file, without_wrapper
from .checkpoint import Files, find_files, matrices_in
from .families import can_pack, check_generates
from .sharing import Provenance, checkpoint_id, share_weights
from .sizing import check_fits, default_dtype


def load_pretrained(
    name: str,
    device: torch.device,
    dtype: torch.dtype | None,
    *,
    spread: bool = False,
    trust_remote_code: bool = False,
    model_class: Any = None,
    peers: Sequence[Any] = (),
) -> tuple[Any, Any]:
    """A model and its tokenizer. `spread` places it over every CUDA card.

    With no `dtype` it is float32, unless that does not fit on a GPU. So it is for int8 and int4.
    But matrices that the kernel will pack stay mapped from their files, in the files' type.
    `model_class` is for a model that writes no text. Weights that `peers` hold already are shared.
    """
    settings: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    placement, devices = {}, [device]
    if spread and device.type == "cuda" and torch.cuda.device_count() > 1:
        require("accelerate", "multi-gpu")
        placement = {"device_map": "auto"}
        devices = [torch.device("cuda", card) for card in range(torch.cuda.device_count())]
    with explained_failures(name):
        adapter = None if model_class else find_adapter(name)
        may_map = not (adapter and adapter.needs_a_wide_base())
    base, revision = (adapter.base, adapter.revision) if adapter else (name, None)

    with _as_base_of(adapter), explained_failures(base):
        config = AutoConfig.from_pretrained(base, revision=revision, **settings)
        loader = model_class or _Generator(base, config)
        tokenizer = _tokenizer(
            name if adapter and adapter.has_tokenizer else base, config, settings
        )
        checkpoint = checkpoint_id(base, revision)
        if dtype is None and device.type != "cpu":
            # A checkpoint that is loaded already takes no more room, so it keeps its precision.
            loaded = (p._boolang_dtype for p in peers if p._boolang_checkpoint == checkpoint)
            dtype = next(loaded, None) or default_dtype(
                name, _outline(loader, config, trust_remote_code), devices
            )
        weights = dtype or torch.float32
        dtype = torch.float32 if weights in ROUNDED else weights
        files = None
        if not (model_class or placement):  # which puts on the CPU or the disk what does not fit
            outline = _outline(loader, config, trust_remote_code)
            files = _size_up(base, revision, outline, weights, device, may_map)
        with matrices_in(files.dtype) if files and files.dtype else nullcontext():
            settings |= {"config": config, "revision": revision, **placement}
            model = loader.from_pretrained(base, dtype=dtype, **settings)
    with explained_failures(name):
        provenance = Provenance(model, checkpoint)
        if adapter:
            model = without_wrapper(adapter.attach(model, len(tokenizer)))
        if files and not can_pack(model):
            model.float()
        is_shareable = not (adapter and adapter.rewrites_base) and not placement
        model._boolang_sources = provenance.untouched(model) if is_shareable else {}
        model._boolang_checkpoint, model._boolang_dtype = checkpoint, dtype
        model._boolang_stamp = files and files.stamp
        share_weights(model, [peer for peer in peers if peer._boolang_dtype is dtype])
        return model if placement else model.to(device), tokenizer


def _size_up(
    name: str,
    revision: str | None,
    outline: Any,
    weights: torch.dtype,
    device: torch.device,
    may_map: bool,
) -> Files | None:
    """Refuses a model that will not fit. Returns its files, if the kernel will pack from those."""
    is_plain = can_pack(outline) and not getattr(outline.config, "quantization_config", None)
    may_map = may_map and is_plain and device.type == "cpu" and bool(native.kernel())
    # Before the download, the files' type can only be assumed. Few are wider than this.
    check_fits(name, outline, weights, device, torch.bfloat16 if may_map else None)
    if not may_map or weights not in (torch.float32, *ROUNDED):
        return None
    files = find_files(name, revision)
    stored = files.dtype if files else None
    if stored is not torch.bfloat16:
        check_fits(name, outline, weights, device, stored)
    return files


def _tokenizer(name: str, config: Any, settings: dict[str, Any]) -> Any:
    # mistral-common's tokenizer cannot read special tokens in text, as a chat template needs.
    tokenizer = AutoTokenizer.from_pretrained(name, config=config, mistral_format=False, **settings)
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        hint = "save the tokenizer there too: tokenizer.save_pretrained(folder)"
        raise ModelError(f"{name} has no tokenizer files", hint=hint)
    # A multimodal checkpoint may keep its template where only its processor would look.
    may_have_file = config.sub_configs or os.path.isdir(name)
    if not tokenizer.chat_template and may_have_file:  # noqa: SIM102
        if path := optional_file(name, "chat_template.json"):
            tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"]
    return tokenizer


@contextmanager
def _as_base_of(adapter: Adapter | None) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        if not adapter:
            raise
        message = f"cannot load the base of the adapter {adapter.name}: {error.message}"
        raise ModelError(message, hint=error.hint) from error


class _Generator:
    """Loads a model that writes text, and refuses one that would load but write noise."""

    def __init__(self, name: str, config: Any) -> None:
        check_generates(config, name)
        kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        self._class = getattr(transformers, kind)
        self._is_remote = kind in (getattr(config, "auto_map", None) or ())
        if not (self._is_remote or config.is_encoder_decoder or self._knows(config)):
            self._class = transformers.AutoModelForImageTextToText  # it can run on text alone
        if not (self._is_remote or self._knows(config)):
            raise ModelError(
                f"{name} is a {config.model_type} model, which does not turn text into text",
                hint="choose a causal language model or an encoder-decoder such as T5",
            )

    def from_pretrained(self, name: str, *, config: Any, dtype: torch.dtype, **more: Any) -> Any:
        if config.model_type == "xlnet":  # its forward pass fails in any other type
            dtype = torch.float32
        model, report = self._class.from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **more
        )
        if missing := sorted(report["missing_keys"]):
            raise ModelError(
                f"{name} has no weights for {missing[0]}, so it would write noise",
                hint="it may be a classifier or an embedding model: choose a language model",
            )
        return model

    def _knows(self, config: Any) -> bool:
        return type(config) in self._class._model_mapping

    def from_config(self, config: Any, **options: Any) -> Any:
        return self._class.from_config(config, **options)


def _outline(loader: Any, config: Any, trust_remote_code: bool) -> Any:
    """The model with no storage, whose size can be counted."""
    with torch.device("meta"):
        return loader.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


@contextmanager
def explained_failures(name: str) -> Iterator[None]:
    try:
        with explained_memory():
            yield
    except BoolangError:
        raise
    except Exception as error:
        message, hint = _explain(name, error)
        raise ModelError(message, hint=hint) from error


def _explain(name: str, error: BaseException) -> tuple[str, str | None]:
    causes = [error]
    while cause := causes[-1].__cause__ or causes[-1].__context__:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    detail = str(error).strip().partition("\n")[0]
    give_a_model = (
        "give a Hugging Face name such as openai-community/gpt2, a folder or a .gguf file"
    )
    if os.path.isfile(name):
        return f"{name} is a file, and not a .gguf file", "give the folder that holds the model"
    if os.path.isdir(name):
        if not any(Path(name, each).exists() for each in ("config.json", "adapter_config.json")):
            if file := next(Path(name).glob("*.gguf"), None):
                return f"the folder {name} has no config.json", f"name a file in it, such as {file}"
            return f"the folder {name} has no config.json", give_a_model
    elif caused_by(hub_errors.GatedRepoError):
        hint = f"accept its terms at https://huggingface.co/{name}, and then run: hf auth login"
        return f"{name} is a gated model", hint
    elif caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        return f"there is no model named {name}, or it is private", give_a_model
    elif caused_by(hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled):
        return (
            f"{name} is not downloaded, and huggingface.co cannot be reached or refused it",
            "check the name and the network, or give a local folder",
        )
    if name.upper().endswith("GGUF") and not os.path.isdir(name):
        return f"{name} holds only GGUF files", f"name a quantisation, as in {name}:Q4_K_M"
    if "trust_remote_code=True" in str(error):
        hint = "if you trust its authors, add --trust-remote-code"
        return f"{name} can only run with Python code of its own", hint
    if "does not recognize this architecture" in str(error):
        return (
            f"transformers {transformers.__version__} does not know the architecture of {name}",
            "upgrade transformers; for Transformer-XL, see docs/models.md",
        )
    broken = (SafetensorError, pickle.UnpicklingError, json.JSONDecodeError, UnicodeDecodeError)
    if caused_by(*broken, EOFError) or "PytorchStreamReader" in detail:
        hint = "copy it again, or for a hub model run: hf download --force-download NAME"
        return f"a file of {name} is damaged or incomplete: {detail}", hint
    return f"cannot load {name}: {detail}", None
