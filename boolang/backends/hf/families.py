"""What a model's config and modules say about how it can be run. docs/models.md has the table."""

import math
from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING
from transformers.pytorch_utils import Conv1D

from ...common.errors import ModelError

# The test suite shows these equal to separate passes on their path, so they need no probe at load.
TRIE_FAMILIES = frozenset(
    {"gpt2", "ctrl", "gpt_neox", "opt", "llama", "mistral", "mixtral", "phi", "phi3"}
    | {"qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3", "gemma3_text"}
    | {"granite", "olmo2", "smollm3", "gemma4", "gemma4_text", "gpt_oss", "glm4", "olmo3"}
    | {"ministral3", "mistral3", "qwen3_vl"}
)
PADDED_FAMILIES = frozenset(
    {"gpt_neo", "gptj", "bloom", "mpt", "falcon", "mamba", "mamba2", "falcon_mamba"}
    | {"lfm2", "jamba", "qwen3_next", "qwen3_5", "qwen3_5_text"}
)
ENCODER_DECODER_FAMILIES = frozenset({"t5", "mt5", "bart", "pegasus"})  # not their decoders alone
UNCACHED_FAMILIES = frozenset({"openai-gpt", "xlnet", "xlm"})

_SCALED_EMBEDDINGS = {"Gemma2TextScaledWordEmbedding", "Gemma3TextScaledWordEmbedding"}
_TRIE_LAYERS = {"full_attention", "sliding_attention"}
# Padding would shift any other kind, such as one that attends in blocks of positions.
_PADDED_LAYERS = _TRIE_LAYERS | {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_PADDED_LAYERS |= {"attention", "mamba", "mlp", "moe"}


def is_masked(config: Any) -> bool:
    """Whether the family can fill a gap in a text. XLM and BART can also continue one."""
    own_classes = getattr(config, "auto_map", None) or ()
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING or "AutoModelForMaskedLM" in own_classes


def check_generates(config: Any, name: str) -> None:
    """Refuse BERT's kind, which transformers would load as a causal model without complaint."""
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    brings_decoder = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if is_masked(config) and not (decodes or brings_decoder or config.model_type == "xlm"):
        raise ModelError(
            f"{name} is a masked model, which cannot continue a text",
            hint="use it with fill, rewrite or senses, or choose a causal model",
        )
    if getattr(config.get_text_config(decoder=True), "is_causal", True) is False:
        raise ModelError(
            f"{name} has is_causal=False: it reads a text both ways, and cannot continue one",
            hint="it may be an embedding model: choose a causal language model",
        )


def is_proven(model: Any, listed: Container[str]) -> bool:
    """Whether the model is transformers' own, of a listed family, and causal."""
    config = model.config.get_text_config()
    outer, inner = model.config.model_type, config.model_type  # a vision model holds a text model
    is_listed = outer in listed and (inner in listed or inner == f"{outer}_text")
    return is_listed and is_stock(model) and not sees_ahead(config)


def sees_ahead(config: Any) -> bool:
    """Whether a token can change the states of those before it, as Reformer's hashing does."""
    # In Gemma 4 the value "vision" is for an image's tokens alone.
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return is_bidirectional or "lsh" in (getattr(config, "attn_layers", None) or ())


def may_share_a_trie(model: Any, arguments: Container[str]) -> bool:
    """`arguments` are those of the model's forward pass."""
    config = model.config.get_text_config()
    return (
        may_pad(model)
        and _layer_types(config) <= _TRIE_LAYERS
        and all(name in arguments for name in ("position_ids", "logits_to_keep"))
        # Latent attention caches a small fraction of the keys and values that the trie would.
        and "kv_lora_rank" not in vars(config)
    )


def may_pad(model: Any) -> bool:
    """Whether a token's place in the batch can differ from its position in its text."""
    config = model.config.get_text_config()
    return (
        type(model).forward.__module__.startswith("transformers.")
        and not model.config.is_encoder_decoder
        and _layer_types(config) <= _PADDED_LAYERS
        and not getattr(config, "attn_temperature_tuning", False)  # Llama 4 counts the places
    )


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def can_pack(model: Any) -> bool:
    """Code that we do not know may ask a layer for more than its output and its weight."""
    return is_stock(model) and not is_quantised(model)


def is_quantised(model: Any) -> bool:
    """torchao leaves no mark but the class of the weights."""
    is_marked = getattr(model, "is_quantized", False)
    return is_marked or any(type(weight) is not nn.Parameter for weight in model.parameters())


def is_stock(model: Any) -> bool:
    """Remote code, a subclass or a wrapper may keep a family's name and do something else."""
    return type(model).__module__.startswith("transformers.models.")


def is_stock_linear(module: nn.Module) -> bool:
    is_linear = type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
    return is_linear and _is_plain(module)


def is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_stock_embedding(module: nn.Module) -> bool:
    is_embedding = type(module) is nn.Embedding or type(module).__name__ in _SCALED_EMBEDDINGS
    return is_embedding and module.max_norm is None and _is_plain(module)


def _is_plain(module: Any) -> bool:
    """Quantising libraries keep the layer's class and change its weight's."""
    weight = module.weight
    is_dense = type(weight) is nn.Parameter and type(weight.data) is Tensor and weight.numel() > 0
    return is_dense and weight.is_floating_point() and not is_hooked(module)


def short_rope_length(config: Any) -> int | None:
    """For LongRoPE, the length past which a sequence gets other frequencies throughout.

    Dynamic RoPE changes too, but only past the context length, where nothing runs.
    """
    parameters = getattr(config, "rope_parameters", None) or {}
    for table in (parameters, *parameters.values()):
        if isinstance(table, dict) and table.get("rope_type") == "longrope":
            length = table["original_max_position_embeddings"]
            return length if length < (context_length(config) or math.inf) else None
    return None


def drop_unused_windows(config: Any) -> None:
    """For a listed padded family or encoder-decoder, none of which reads these keys.

    transformers' cache does read them, and would drop keys and values that the model attends to.
    """
    keys = vars(config)
    keys.pop("sliding_window", None)
    keys.pop("attention_chunk_size", None)
    if _layer_types(config) & {"sliding_attention", "chunked_attention"}:
        keys.pop("layer_types", None)


def context_length(config: Any) -> int | None:
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    length = next(filter(None, (getattr(config, name, None) for name in names)), None)
    return length if length and length > 0 else None


def declared_eos_ids(model: Any) -> list[int]:
    ids: list[int] = []
    for source in (
        model.config,
        model.config.get_text_config(),
        getattr(model, "generation_config", None),
    ):
        declared = getattr(source, "eos_token_id", None)
        ids.extend([declared] if isinstance(declared, int) else declared or ())
    return ids


def declared_sampling(model: Any) -> dict[str, Any]:
    """What its generation_config.json sets. transformers leaves all else None."""
    config = getattr(model, "generation_config", None)
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    declared = {name: getattr(config, name, None) for name in names}
    declared["greedy"] = True if getattr(config, "do_sample", None) is False else None
    return {name: value for name, value in declared.items() if value is not None}
