"""What llama.cpp must be told of each family of models, from its transformers config."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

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
# The kinds of RoPE that only one architecture reads, since they come as tensors.
_OWN_ROPES = {"llama": "llama3", "phi3": "longrope"}
_PLAIN_YARN = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
# A config's attribute, and the method of the gguf package's writer that takes it.
_SIZES = {
    "vocab_size": "add_vocab_size",
    "max_position_embeddings": "add_context_length",
    "hidden_size": "add_embedding_length",
    "num_hidden_layers": "add_block_count",
    "intermediate_size": "add_feed_forward_length",
    "num_attention_heads": "add_head_count",
    "num_key_value_heads": "add_head_count_kv",
    "rms_norm_eps": "add_layer_norm_rms_eps",
    "attn_logit_softcapping": "add_attn_logit_softcapping",
    "final_logit_softcapping": "add_final_logit_softcapping",
    "attention_multiplier": "add_attention_scale",
    "embedding_multiplier": "add_embedding_scale",
    "residual_multiplier": "add_residual_scale",
    "logits_scaling": "add_logit_scale",
}


def is_known(config: Any) -> bool:
    """Whether `add_sizes` can say all that the config does."""
    if config.model_type not in ARCHITECTURES:
        return False
    kind = (rope := _rope(config))["rope_type"]
    if kind == "yarn":
        return rope.keys() <= _PLAIN_YARN
    return kind in ("default", "linear", _OWN_ROPES.get(ARCHITECTURES[config.model_type]))


def add_sizes(writer: Any, config: Any) -> dict[str, Tensor]:
    """Returns the tensors that the file needs beside the model's weights."""
    import gguf

    for attribute, method in _SIZES.items():
        if (value := getattr(config, attribute, None)) is not None:
            getattr(writer, method)(value)
    if writer.arch in ("gemma2", "gemma3", "phi3"):
        writer.add_sliding_window(config.sliding_window or 0)
    rope = _rope(config)
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_rope_dimension_count(int(head * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])

    kind, trained = rope["rope_type"], rope.get("original_max_position_embeddings", 0)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind in ("yarn", "longrope") or writer.arch == "phi3":
        writer.add_rope_scaling_orig_ctx_len(trained or config.original_max_position_embeddings)
    if kind == "llama3":  # llama.cpp divides each usual frequency by a factor
        usual = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        return {"rope_freqs.weight": usual / ROPE_INIT_FUNCTIONS[kind](config)[0]}
    if kind == "longrope":
        stretch = max(1, rope.get("factor") or config.max_position_embeddings / trained)
        scale = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, trained))
        writer.add_rope_scaling_attn_factors(scale)
        lengths = ("long", "short")
        return {f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in lengths}
    return {}


def row_order(config: Any, name: str, rows: int) -> Tensor:
    """For each row of the weight of this name in llama.cpp, its place in transformers."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    count = next((heads[part] for part in name.split(".") if part in heads), None)
    if count and ARCHITECTURES[config.model_type] in _PERMUTED:
        return torch.arange(rows).view(count, 2, -1).transpose(1, 2).flatten()
    return torch.arange(rows)


def offset(config: Any, name: str) -> float:
    """Gemma's norms add 1 to their weights, and llama.cpp expects that to be done."""
    return float(config.model_type.startswith("gemma") and name.endswith("norm.weight"))


def _rope(config: Any) -> dict[str, Any]:
    return config.rope_parameters.get("full_attention", config.rope_parameters)
