"""The families that the native pass runs, as data, and whether a model is one of them."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, Literal

from torch import nn

from .. import families
from .matrix import Matrix

ACTIVATIONS = {"silu": 1, "gelu_new": 2, "gelu_pytorch_tanh": 2}  # as products.h numbers them


@dataclass(frozen=True)
class Family:
    """The attribute in which a class keeps each part, or None. The defaults are Llama's.

    A config may hold keys that its class never reads, so only what is named here has an effect.
    """

    # From the model
    body: str = "model"
    logit_divisor: str | None = None
    logit_softcap: str | None = None
    unused: tuple[str, ...] = ()  # modules that text never reaches
    # From the body
    layers: str = "layers"
    final_norm: str = "norm"
    places: str | None = None  # an embedding of positions
    rope: str | None = "rotary_emb"
    embedding_scale: str | None = None
    activation: str = "config.hidden_act"
    kv_heads: str = "config.num_key_value_heads"
    # From a layer
    attention: str = "self_attn"  # which has `head_dim` and `scaling`
    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None  # of each head, or of all together: its size tells
    key_norm: str | None = None
    rotates: str | None = None  # with None, every layer does
    attention_softcap: str | None = None
    attention_out: str = "self_attn.o_proj"
    attention_out_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"  # the same as `up` if it is the first half of that
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_out_norm: str | None = None
    residual_scale: str | None = None
    # Not attributes
    windows: Literal["no layer", "every layer", "by layer type"] = "no layer"
    rope_by_layer_type: bool = False
    norm_offset: float = 0  # that is added to a norm's weights


_QUERY_AND_KEY_NORMS: dict[str, Any] = {
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
}
_GEMMA2 = Family(
    logit_softcap="config.final_logit_softcapping",
    embedding_scale="embed_tokens.embed_scale",
    activation="config.hidden_activation",
    attention_softcap="self_attn.attn_logit_softcapping",
    attention_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
    windows="by layer type",
    norm_offset=1,
)
_GEMMA3 = replace(_GEMMA2, attention_softcap=None, rope_by_layer_type=True, **_QUERY_AND_KEY_NORMS)

FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(windows="every layer"),
    "Qwen2ForCausalLM": Family(windows="by layer type"),
    "Qwen3ForCausalLM": Family(windows="by layer type", **_QUERY_AND_KEY_NORMS),
    "SmolLM3ForCausalLM": Family(windows="by layer type", rotates="self_attn.use_rope"),
    "Gemma2ForCausalLM": _GEMMA2,
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": replace(
        _GEMMA3,
        body="model.language_model",
        logit_softcap=None,
        unused=("model.vision_tower", "model.multi_modal_projector"),
    ),
    "Phi3ForCausalLM": Family(
        qkv=("self_attn.qkv_proj",),
        gate="mlp.gate_up_proj",
        up="mlp.gate_up_proj",
        windows="every layer",
    ),
    "GraniteForCausalLM": Family(
        logit_divisor="config.logits_scaling",
        embedding_scale="embedding_multiplier",
        residual_scale="residual_multiplier",
    ),
    "Olmo2ForCausalLM": Family(
        attention_norm=None,
        attention_out_norm="post_attention_layernorm",
        mlp_norm=None,
        mlp_out_norm="post_feedforward_layernorm",
        **_QUERY_AND_KEY_NORMS,
    ),
    "GPT2LMHeadModel": Family(
        body="transformer",
        layers="h",
        final_norm="ln_f",
        places="wpe",
        rope=None,
        activation="config.activation_function",
        kv_heads="config.num_attention_heads",
        attention="attn",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        gate=None,
        up="mlp.c_fc",
        down="mlp.c_proj",
    ),
}


def part(owner: Any, path: str | None, default: Any = None) -> Any:
    """What a field of a Family names."""
    return default if path is None else attrgetter(path)(owner)


def native_family(model: Any) -> Family | None:
    """The model's family, if the native pass computes what its own modules do."""
    family = FAMILIES.get(type(model).__name__)
    if not family or not families.is_proven(model, families.TRIE_FAMILIES):
        return None
    used = (module for path, module in model.named_modules() if not path.startswith(family.unused))
    if not all(map(_is_stock, used)) or getattr(model, "is_quantized", False):
        return None
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return None
    return family if part(part(model, family.body), family.activation) in ACTIVATIONS else None


def may_shift_logits(model: Any) -> bool:
    """Whether adding one amount to all of the output layer's results changes no probability."""
    family = native_family(model)
    return family is not None and part(model, family.logit_softcap) is None


def _is_stock(module: nn.Module) -> bool:
    if isinstance(getattr(module, "matrix", None), Matrix):  # shared with a model beside it
        return True
    if isinstance(module, nn.Linear):
        return families.is_stock_linear(module)
    is_known = type(module).__module__.startswith(("torch.nn.", "transformers."))
    is_plain = all(type(each) is nn.Parameter for each in module.parameters(recurse=False))
    return is_known and is_plain and not families.is_hooked(module)
