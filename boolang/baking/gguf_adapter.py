"""A PEFT adapter as a GGUF file, which llama.cpp and Ollama load."""

import json
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from ..common.errors import require

# Each family's architecture in llama.cpp.
ARCHITECTURES = {
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "granite": "granite",
    "llama": "llama",
    "mistral": "llama",
    "olmo2": "olmo2",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
}
# Here llama.cpp's RoPE turns neighbours, where transformers' pairs the two halves of a head.
_PERMUTED = ("granite", "llama", "smollm3")


def write_gguf(adapter: Path, config: Any, path: Path) -> None:
    """`config` is the base model's."""
    gguf, architecture = require("gguf", "bake"), ARCHITECTURES[config.model_type]
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    alpha = json.loads((adapter / "adapter_config.json").read_bytes())["lora_alpha"]

    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    for key, weight in sorted(load_file(adapter / "adapter_model.safetensors").items()):
        module, half, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        count = heads.get(module.rpartition(".")[2])
        if half == "lora_B" and count and architecture in _PERMUTED:
            halves = weight.reshape(count, 2, -1, weight.shape[1])  # [heads, 2, pairs, rank]
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        writer.add_tensor(f"{names[module]}.weight.{half.lower()}", weight)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
