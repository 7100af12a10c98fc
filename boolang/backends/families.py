"""What a model's config says about how it can be run."""

from typing import Any

# A family is listed once it is known to equal separate passes on the trie. A probe at load would
# not do: a window fault only shows past the window.
TRIE_FAMILIES = frozenset(
    {"gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma2", "gemma3_text"}
    | {"phi", "phi3", "gpt_neox", "opt"}
)
_TRIE_LAYERS = {"full_attention", "sliding_attention"}


def choose_path(model: Any) -> str:
    config = model.config
    on_trie = (
        config.model_type in TRIE_FAMILIES
        and set(getattr(config, "layer_types", None) or ()) <= _TRIE_LAYERS
        and not _rope_depends_on_length(config)
    )
    return "trie" if on_trie else "uncached"


def _rope_depends_on_length(config: Any) -> bool:
    """These take their frequencies from the longest row, so rows would affect each other."""
    parameters = getattr(config, "rope_parameters", None) or {}
    tables = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
    return any(table.get("rope_type") in ("dynamic", "longrope") for table in tables)


def attention_windows(config: Any) -> list[int | None]:
    """How far back each layer sees, or None where it sees everything."""
    window = getattr(config, "sliding_window", None)
    if layer_types := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in layer_types]
    is_windowed = config.model_type in ("mistral", "mixtral", "phi3")
    return [window if is_windowed else None] * config.num_hidden_layers


def context_length(config: Any) -> int | None:
    length = getattr(config, "max_position_embeddings", None)
    return length if length and length > 0 else None


def cache_bytes_per_token(config: Any, itemsize: int) -> int:
    heads = getattr(config, "num_attention_heads", None)
    if not heads:
        return 0
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * kv_heads * width * itemsize


def declared_eos_ids(model: Any) -> list[int]:
    ids: list[int] = []
    for source in (model.config, getattr(model, "generation_config", None)):
        declared = getattr(source, "eos_token_id", None)
        ids.extend([declared] if isinstance(declared, int) else declared or ())
    return ids
