"""A tiny random model of each family, and checks of it against separate uncached passes."""

import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from boolang import Row

from ...models import EOS, VOCABULARY
from ..reference import separate_pass
from .shrinking import shrunk_model

WINDOW = 6
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON = {
    "vocab_size": VOCABULARY,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    "initializer_range": 0.2,
}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_QWEN = {**_LLAMA, **_MIXED, "use_sliding_window": True}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
_T5 |= {"decoder_start_token_id": 0}
_BART = {"d_model": 32, "init_std": 0.2, "decoder_start_token_id": EOS} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_MAMBA = {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}
_LONG_ROPE = {
    "max_position_embeddings": 256,
    "original_max_position_embeddings": 14,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "original_max_position_embeddings": 14,
        "short_factor": [1.0, 1.0, 1.0, 1.0],
        "long_factor": [2.0, 3.0, 4.0, 5.0],
    },
}
_DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
_VISION = {**_SIZES, "intermediate_size": 16, "image_size": 8, "patch_size": 4}

# A name is the model type, then after a space what sets the case apart. None is for the
# family's default config, shrunk.
FAMILIES = {
    "trie": {
        "gpt2": _SIZES,
        "gpt2 scaled by layer": {**_SIZES, "scale_attn_by_inverse_layer_idx": True},
        "ctrl": {**_SIZES, "dff": 48},
        "gpt_neox": {**_SIZES, "intermediate_size": 48},
        "opt": {**_SIZES, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
        "llama": _LLAMA,
        "llama dynamic RoPE": {**_LLAMA, **_DYNAMIC_ROPE, "max_position_embeddings": 32},
        "llama LongRoPE": {**_LLAMA, **_LONG_ROPE},
        "mistral": {**_LLAMA, "sliding_window": WINDOW},
        "mixtral": {**_LLAMA, "sliding_window": WINDOW, "num_local_experts": 4},
        "phi": _LLAMA,
        "phi3": {**_LLAMA, "sliding_window": WINDOW},
        "phi3 LongRoPE": {**_LLAMA, **_LONG_ROPE},
        "qwen2": _QWEN,
        "qwen2_moe": {**_QWEN, **_EXPERTS, "shared_expert_intermediate_size": 16},
        "qwen3": _QWEN,
        "qwen3_moe": {**_LLAMA, **_EXPERTS, "use_sliding_window": True, "sliding_window": WINDOW},
        "gemma": _LLAMA,
        "gemma2": {**_LLAMA, **_MIXED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
        "gemma3_text": {**_LLAMA, **_MIXED, "query_pre_attn_scalar": 4},
        "gemma3": {
            "text_config": {**_COMMON, **_LLAMA, **_MIXED, "query_pre_attn_scalar": 4},
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
        },
        "granite": {**_LLAMA, "attention_multiplier": 0.5, "logits_scaling": 2.0},
        "olmo2": _LLAMA,
        "smollm3": {**_QWEN, "no_rope_layers": [1, 0]},
        "stablelm unlisted": _LLAMA,
        **dict.fromkeys(["gemma4", "gemma4_text", "gpt_oss", "glm4", "olmo3", "ministral3"]),
        **dict.fromkeys(["mistral3", "qwen3_vl"]),
    },
    "padded": {
        "gpt_neo": {**_SIZES, "attention_types": [[["local", "global"], 1]], "window_size": WINDOW},
        "gptj": {**_SIZES, "rotary_dim": 4},
        "bloom": _SIZES,
        "mpt": _SIZES,
        "falcon": _SIZES,
        "falcon ALiBi": {**_SIZES, "alibi": True, "multi_query": False},
        "mamba": _MAMBA,
        "mamba2": {**_MAMBA, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        "falcon_mamba": _MAMBA,
        "lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]},
        "jamba": {
            **_LLAMA,
            "attn_layer_offset": 1,
            "attn_layer_period": 2,
            "num_experts": 4,
            "mamba_d_state": 4,
            "use_mamba_kernels": False,
        },
        "qwen3_next": {
            **_LLAMA,
            **_EXPERTS,
            "layer_types": ["linear_attention", "full_attention"],
            "shared_expert_intermediate_size": 16,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
        "t5": _T5,
        "mt5": _T5,
        "bart": _BART,
        "pegasus": _BART,
        "bart decoder alone": {**_BART, "is_decoder": True, "is_encoder_decoder": False},
        "lfm2 LongRoPE": {**_LLAMA, **_LONG_ROPE, "layer_types": ["conv", "full_attention"]},
        **dict.fromkeys(
            ["qwen3_5", "qwen3_5_text", "deepseek_v3 unlisted", "llama4_text unlisted"]
        ),
        "marian unlisted": None,
        "inkling_text unlisted": None,
    },
    "uncached": {
        "openai-gpt": _SIZES,
        "xlnet": {"d_model": 32, "n_layer": 2, "n_head": 4, "d_inner": 48},
        "xlm": {**_SIZES, "n_langs": 2, "lang_id": 1, "mask_token_id": 257, "pad_index": 258},
        "xlm causal": {**_SIZES, "causal": True, "pad_index": 258, "init_std": 0.2},
        "gemma3_text bidirectional": {**_LLAMA, "use_bidirectional_attention": True},
    },
}
PATH_OF = {name: path for path, cases in FAMILIES.items() for name in cases}


def build(name, **changes):
    if FAMILIES[PATH_OF[name]][name] is None:
        return shrunk_model(name.split()[0], **changes)
    settings = {**_COMMON, **FAMILIES[PATH_OF[name]][name], **changes}
    config = AutoConfig.for_model(name.split()[0], **settings)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # Only eager attention has everything that a config can ask for, such as soft-capping.
    eager = {"attn_implementation": "eager"} if name == "gemma2" else {}
    torch.manual_seed(0)
    model = kind.from_config(config, **eager).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases start at 0, where they would hide a leak from padding
                weight.add_(0.1 * torch.randn_like(weight))
    return model


def assert_equals_separate_passes(backend, model, rows, counts):
    got = backend.last_logits(rows, counts)
    positions = [
        Row(row.prompt, row.output[: len(row.output) - back])
        for row, count in zip(rows, counts, strict=True)
        for back in reversed(range(count))
    ]
    expected = torch.stack([separate_pass(model, row) for row in positions])
    got, expected = (x[:, :VOCABULARY].log_softmax(-1) for x in (got, expected))
    assert_close(got, expected, atol=1e-3, rtol=0)


def check_long_rows(backend, model):
    """Two turns of a conversation, and then scores: all long enough for states to be saved."""
    text = tuple(torch.randint(256, (120,), generator=torch.Generator().manual_seed(0)).tolist())
    for prompts in (
        [text[:50], text[3:57]],
        [text[:50] + (7,) + text[60:69], text[3:57] + text[60:69]],
    ):
        rows = [Row(prompt, []) for prompt in prompts]
        backend.logits(rows)
        for row in rows:
            row.output.append(7)
        assert_equals_separate_passes(backend, model, rows, [1, 1])
        backend.release(rows)
    rows = [Row(text[70:110], list(text[:length])) for length in (0, 1, 3)]
    rows.append(Row(text[:11], list(text[:2])))
    assert_equals_separate_passes(backend, model, rows, [1, 2, 2, 3])
    backend.release(rows)
