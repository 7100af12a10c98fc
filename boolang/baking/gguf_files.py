"""The adapter, and the whole model with the adapter in it, as GGUF files."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..common.errors import ModelError
from .gguf_families import ARCHITECTURES, add_sizes, offset, row_order
from .gguf_vocabulary import Vocabulary

_KINDS = gguf.GGMLQuantizationType
_CHUNK_VALUES = 1 << 22  # rounded at a time: an embedding in float32 can take gigabytes


class Adapter:
    """The weights of a saved PEFT adapter, by the name of the weight that each pair changes."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "adapter_config.json").read_bytes())
        self.alpha, self.rank = settings["lora_alpha"], settings["r"]
        self.pairs: dict[str, dict[str, Tensor]] = {}
        for key, weight in sorted(load_file(folder / "adapter_model.safetensors").items()):
            module, half, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
            self.pairs.setdefault(f"{module}.weight", {})[half.lower()] = weight.float()

    def change(self, name: str, rows: Tensor) -> Tensor | float:
        if not (pair := self.pairs.get(name)):
            return 0.0
        return self.alpha / self.rank * pair["lora_b"][rows] @ pair["lora_a"]


class _TensorReader(gguf.GGUFReader):
    """It skips the vocabulary, over which the package spends many seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        kinds, data = gguf.GGUFValueType, self.data.data
        if raw_type != kinds.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        end = orig_offs + 12
        if kind == kinds.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        return end - orig_offs, [], [], [kinds.ARRAY]


def write_adapter(adapter: Adapter, config: Any, path: Path) -> None:
    """`config` is the base model's."""
    with closing(gguf.GGUFWriter(path, ARCHITECTURES[config.model_type])) as writer:
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, adapter.alpha)
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        renamed = _renamer(config)
        for name, pair in adapter.pairs.items():
            ordered = pair["lora_b"][row_order(config, name, len(pair["lora_b"]))]
            for half, weight in (pair | {"lora_b": ordered}).items():
                writer.add_tensor(f"{renamed(name)}.{half}", weight.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def model_bytes(model: Any, precision: str) -> int:
    """The model's weights may be on the meta device."""
    return sum(_bytes(w, _kind(model, w, precision)) for w in model.parameters())


@torch.no_grad()
def write_model(
    model: Any,
    adapter: Adapter,
    vocabulary: Vocabulary,
    path: Path,
    precision: str,
    template: str,
    opening: str,
    sampler: Mapping[str, Any],
    advance: Callable[[], object] = lambda: None,
) -> None:
    """`model` is the base, which is not changed. `opening` is how a prompt's text starts."""
    config, renamed = model.config, _renamer(model.config)
    with closing(gguf.GGUFWriter(path, ARCHITECTURES[config.model_type])) as writer:
        writer.add_type(gguf.GGUFType.MODEL)
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if precision == "F32" else f"MOSTLY_{precision}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        extras = {name: each.float().numpy() for name, each in add_sizes(writer, config).items()}
        ends = model.generation_config.eos_token_id
        vocabulary.add_to(
            writer, config.vocab_size, ends if isinstance(ends, list) else [ends], opening
        )
        writer.add_chat_template(template)
        _add_sampler(writer, sampler)

        for name, values in extras.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        weights = [(n, w, _kind(model, w, precision)) for n, w in model.named_parameters()]
        for name, weight, kind in weights:
            size = _bytes(weight, kind)
            writer.add_tensor_info(renamed(name), weight.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in extras.values():
            writer.write_tensor_data(values)
        for name, weight, kind in weights:
            chunks = (
                weight[rows].float() + adapter.change(name, rows) + offset(config, name)
                for _, rows in _chunks(config, name, weight)
            )
            writer.write_tensor_data(
                np.concatenate([gguf.quantize(c.numpy(), kind) for c in chunks])
            )
            advance()


@torch.no_grad()
def read_weights(path: Path, model: Any) -> None:
    """Give the base model the weights of the file, rounded as they are there."""
    config, renamed = model.config, _renamer(model.config)
    tensors = {tensor.name: tensor for tensor in _TensorReader(path).tensors}
    for name, weight in model.named_parameters():
        stored = tensors[renamed(name)]
        for place, rows in _chunks(config, name, weight):
            values = torch.tensor(gguf.dequantize(stored.data[place], stored.tensor_type))
            weight[rows] = (values - offset(config, name)).to(weight)


def _add_sampler(writer: Any, sampler: Mapping[str, Any]) -> None:
    """llama.cpp takes these as its defaults."""
    writer.add_sampling_sequence(sampler["order"])
    writer.add_sampling_temp(sampler["temperature"])
    writer.add_sampling_top_k(sampler["top_k"])
    writer.add_sampling_top_p(sampler["top_p"])
    writer.add_sampling_min_p(sampler["min_p"])


def _renamer(config: Any) -> Callable[[str], str]:
    architecture = ARCHITECTURES[config.model_type]
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)

    def renamed(name: str) -> str:
        if not (found := names.get_name(name, try_suffixes=(".weight", ".bias"))):
            raise ModelError(f"GGUF has no name for the weight {name}")
        return found

    return renamed


def _kind(model: Any, weight: Tensor, precision: str) -> Any:
    if weight.ndim == 1:
        return _KINDS.F32
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    # Rounding in the output layer goes straight into the logits.
    is_kept = precision.startswith("Q") and any(weight is each for each in ends)
    kind = _KINDS.Q8_0 if is_kept else gguf.GGMLQuantizationType[precision]
    return _KINDS.F16 if weight.shape[1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _bytes(weight: Tensor, kind: Any) -> int:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    return weight.numel() // values * size


def _chunks(config: Any, name: str, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Some rows of the file's tensor, and which they are of the model's."""
    order, step = row_order(config, name, len(weight)), _CHUNK_VALUES // math.prod(weight.shape[1:])
    for start in range(0, len(order), step):
        yield slice(start, start + step), order[start : start + step]
