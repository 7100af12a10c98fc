"""Which models the native pass can run, and the attention that their classes apply."""

from typing import Any

import torch
from torch import nn

from ...trie.attention import AttentionLayer
from .. import families
from .matrix import Matrix


def has_native_pass(model: Any) -> bool:
    """Whether the native pass computes what the model's own modules do."""
    if not all(map(_is_stock, model.modules())) or getattr(model, "is_quantized", False):
        return False
    if not families.is_proven(model, families.TRIE_FAMILIES):
        return False
    if families.short_rope_length(model.config.get_text_config()):
        return False
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return False
    config = model.config
    match type(model).__name__:
        case "GPT2LMHeadModel":
            return (
                config.activation_function in ("gelu_new", "gelu_pytorch_tanh")
                and config.scale_attn_weights
                and not config.scale_attn_by_inverse_layer_idx
            )
        case "LlamaForCausalLM" | "MistralForCausalLM" | "Qwen2ForCausalLM" | "Qwen3ForCausalLM":
            return config.hidden_act == "silu"
    return False


def native_attention_layers(model: Any) -> list[AttentionLayer]:
    """Each layer's window and cache in the native pass.

    A config may hold `sliding_window` and `layer_types` that its class never reads.
    """
    config = model.config
    windows: list[int | None] = [None] * config.num_hidden_layers
    if config.model_type == "mistral":
        windows = [config.sliding_window] * len(windows)
    elif config.model_type in ("qwen2", "qwen3"):
        windows = [layer.self_attn.sliding_window for layer in model.model.layers]
    if config.model_type == "gpt2":
        width = config.hidden_size
    else:
        width = config.num_key_value_heads * model.model.layers[0].self_attn.head_dim
    return [AttentionLayer(window, 2 * width * torch.float32.itemsize) for window in windows]


def _is_stock(module: nn.Module) -> bool:
    if isinstance(getattr(module, "matrix", None), Matrix):  # shared with a model beside it
        return True
    if isinstance(module, nn.Linear):
        return families.is_stock_linear(module)
    is_known = type(module).__module__.startswith(("torch.nn.", "transformers."))
    is_plain = all(type(each) is nn.Parameter for each in module.parameters(recurse=False))
    return is_known and is_plain and not families.is_hooked(module)
