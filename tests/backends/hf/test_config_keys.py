"""Each path against the model's class, whichever keys its config holds or its class ignores."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from boolang import Row, TransformersBackend
from boolang.backends.hf.native.runner import NativeRunner

from ...models import byte_tokenizer, tiny_model
from .families import assert_equals_separate_passes, build

TOKENIZER = byte_tokenizer()
TOKENS = torch.randint(256, (1, 24), generator=torch.Generator().manual_seed(0))
SLIDING, FULL = "sliding_attention", "full_attention"
ORIGINAL = {"original_max_position_embeddings": 16}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "default", "partial_rotary_factor": 0.5},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 16.0, **ORIGINAL},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        **ORIGINAL,
    },
]
FLAGS = "use_sliding_window tie_word_embeddings attention_bias mlp_bias scale_attn_weights"
FLAGS += " scale_attn_by_inverse_layer_idx reorder_and_upcast_attn"
SCALES = "embedding_multiplier residual_multiplier attention_multiplier logits_scaling"
ACTIVATIONS = ["silu", "gelu_pytorch_tanh", "gelu"]
NATIVE = "gpt2 llama mistral qwen2 qwen3 smollm3 gemma2 gemma3_text phi3 granite olmo2"
EVERY_SCALE = dict.fromkeys(SCALES.split(), 0.6) | {"query_pre_attn_scalar": 3}
EVERY_SCALE |= {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 1.0}
NATIVE_KEYS = {
    "sliding_window",
    "layer_types",
    "use_sliding_window",
    "no_rope_layers",
    *EVERY_SCALE,
}
KEYS = st.fixed_dictionaries(
    {"sliding_window": st.sampled_from([3, 7])},
    optional={
        "layer_types": st.lists(st.sampled_from([SLIDING, FULL]), min_size=2, max_size=2),
        "max_window_layers": st.integers(0, 2),
        "attention_chunk_size": st.just(4),
        "rope_parameters": st.sampled_from(ROPES).map(lambda rope: rope | {"rope_theta": 100.0}),
        "num_key_value_heads": st.sampled_from([1, 4]),
        **dict.fromkeys(["hidden_act", "hidden_activation"], st.sampled_from(ACTIVATIONS)),
        "no_rope_layers": st.lists(st.integers(0, 1), min_size=2, max_size=2),
        **dict.fromkeys(SCALES.split(), st.just(0.6)),
        "query_pre_attn_scalar": st.just(3),
        "activation_function": st.sampled_from(["gelu_pytorch_tanh", "relu"]),
        **dict.fromkeys(["rms_norm_eps", "layer_norm_epsilon"], st.just(0.1)),
        **dict.fromkeys(["attn_logit_softcapping", "final_logit_softcapping"], st.just(1.0)),
        **dict.fromkeys(FLAGS.split(), st.booleans()),
    },
)


@pytest.mark.parametrize("family", NATIVE.split())
@settings(max_examples=8)
@given(keys=KEYS)
@example(keys={"sliding_window": 3, "no_rope_layers": [0, 1], **EVERY_SCALE})
@example(keys={"sliding_window": 3, "layer_types": [FULL, SLIDING], "use_sliding_window": True})
def test_a_pass_computes_what_the_class_does(family, keys, cpu_codes):
    if family.startswith("qwen") and SLIDING in keys.get("layer_types", ()):
        keys = keys | {"use_sliding_window": True}  # without it the class itself fails
    if family == "phi3" and keys.get("rope_parameters", ROPES[0])["rope_type"] != "default":
        keys = keys | {"rope_parameters": ROPES[1] | {"rope_theta": 100.0}}  # it takes no other
    if family == "gemma3_text" and (rope := keys.get("rope_parameters")):
        keys = keys | {"rope_parameters": {FULL: rope, SLIDING: ROPES[0] | {"rope_theta": 9.0}}}
    model = tiny_model(family, attn_implementation="eager", **keys)  # the others cap nothing
    with torch.no_grad():
        expected = model(TOKENS, use_cache=False).logits[0].log_softmax(-1)
    first, *rest = TOKENS[0].tolist()
    for code in cpu_codes():  # its own modules, and the native pass
        backend = TransformersBackend(model, TOKENIZER, pack=code != "torch")
        if code == "kernel" and keys.keys() <= NATIVE_KEYS:  # other keys may rule that pass out
            assert isinstance(backend._runner, NativeRunner)
        got = backend.last_logits([Row((first,), rest)], [len(expected)])
        assert_close(got.log_softmax(-1), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", ["gptj", "bloom", "gpt_neo", "falcon", "mpt", "bart"])
@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window": 3},
        {"attention_chunk_size": 3},
        {"sliding_window": 3, "layer_types": [SLIDING, FULL]},
    ],
    ids=["window", "chunks", "layer types"],
)
def test_a_window_that_the_class_ignores_does_not_cut_the_padded_paths_cache(name, keys):
    model = build(name, **keys)
    backend = TransformersBackend(model, TOKENIZER)
    assert backend.path == "padded"
    rows = [Row(tuple(range(1, 12)), [*range(9)]), Row((5, 6, 7, 8, 9), [*range(9)])]
    backend.logits(rows)
    for row in rows:
        row.output.append(3)
    assert_equals_separate_passes(backend, model, rows, [1, 1])
