"""llama.cpp with the GGUF adapter, against transformers with the PEFT one."""

import pytest
import torch

from ..models import tiny_model

llama_cpp = pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")
peft = pytest.importorskip("peft")

from boolang.baking import gguf_adapter  # noqa: E402

from ..backends.gguf import files  # noqa: E402

TOKENS = list(b"Lost card")
TOLERANCE = 3e-2  # llama.cpp's attention is in half precision


def interleave(writer, tensors):
    """What llama.cpp's converter does to a Llama: a head's two halves take turns."""
    for name, weight in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            order = [
                head + i for head in range(0, len(weight), 8) for i in (0, 4, 1, 5, 2, 6, 3, 7)
            ]
            tensors[name] = weight[order]


def error_of(family, folder):
    model = tiny_model(family) if family == "llama" else files.twin(family)
    edit = interleave if family == "llama" else None
    base = files.write_gguf(folder / "base.gguf", model, edit=edit)
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    gguf_adapter.write_gguf(folder, model.config, folder / "adapter.gguf")
    with torch.no_grad():
        expected = adapted(input_ids=torch.tensor([TOKENS])).logits[0]
        with adapted.disable_adapter():
            assert (
                adapted(input_ids=torch.tensor([TOKENS])).logits[0] - expected
            ).abs().max() > 0.5

    settings = {"logits_all": True, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    engine = llama_cpp.Llama(base, lora_path=str(folder / "adapter.gguf"), n_ctx=2048, **settings)
    engine.eval(TOKENS)
    return (torch.tensor(engine.scores[: len(TOKENS)]) - expected).abs().max()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma2", "phi3"])
def test_llama_cpp_gives_the_logits_of_peft(family, tmp_path):
    assert error_of(family, tmp_path) < TOLERANCE


def test_they_would_differ_with_the_query_and_key_weights_left_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_adapter, "_PERMUTED", ())
    assert error_of("llama", tmp_path) > 10 * TOLERANCE
