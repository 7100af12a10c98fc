"""Tiny random models, with each kind of tokenizer that a GGUF file can hold."""

import functools
import io
import json

from transformers import AutoTokenizer

from ..models import CHAT_TEMPLATE, tiny_model
from ..paths import ROOT

SMOL3 = "HuggingFaceTB/SmolLM3-3B"
TEXT = "Hello, I've lost  my card no. 12345!\n\n  Café 蛇 😀 isn'T a/b\n"


def checkpoint(folder, family, tokenizer, template=None, **settings):
    """`tokenizer` is a hub name, or the name of a class for a new SentencePiece one."""
    folder.mkdir()
    if "/" in tokenizer:
        loaded = _from_hub(tokenizer)
        loaded.save_pretrained(folder)
    else:
        _write_sentencepiece(folder, tokenizer)
        loaded = AutoTokenizer.from_pretrained(folder)
        loaded.backend_tokenizer.save(str(folder / "tokenizer.json"))
    if template or not loaded.chat_template:
        (folder / "chat_template.jinja").write_text(template or CHAT_TEMPLATE, encoding="utf-8")
    ids = {f"{name}_token_id": getattr(loaded, f"{name}_token_id") for name in ("bos", "eos")}
    sizes = {"vocab_size": len(loaded) + 5, "max_position_embeddings": 2048, "pad_token_id": None}
    tiny_model(family, **ids | sizes | settings).save_pretrained(folder)
    return folder


@functools.cache
def _from_hub(name):
    return AutoTokenizer.from_pretrained(name)


@functools.cache
def _pieces(adds_space):
    import sentencepiece

    lines = (ROOT / "boolang/baking/elsewhere.txt").read_text(encoding="utf-8").splitlines()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        add_dummy_prefix=adds_space,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _write_sentencepiece(folder, kind):
    """As the hub has them: the chat markers are added after training."""
    is_llama = kind == "LlamaTokenizer"
    (folder / "tokenizer.model").write_bytes(_pieces(is_llama))
    special = dict(enumerate(["<unk>", "<s>", "</s>"]))
    special |= dict(enumerate(["<|im_start|>", "<|im_end|>"], 700))
    settings = {
        "tokenizer_class": kind,
        "added_tokens_decoder": {n: {"content": t, "special": True} for n, t in special.items()},
        "add_bos_token": True,
        "legacy": True,
        **{"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
        **{"pad_token": "<unk>", "mask_token": "<unk>"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
