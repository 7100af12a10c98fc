"""Banned phrases that no reply came near are taught all the same."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import boolang
from boolang.baking import phrases
from boolang.baking.passes import Example, in_passes, losses, phrase_logprobs

from ..models import SMOL, byte_tokenizer, tiny_model, uncached_logprobs

ANY = [[1], [1.0], []]


def logprob(model, prompt, phrase):
    return sum(uncached_logprobs(model, prompt + phrase[:n])[t] for n, t in enumerate(phrase))


def test_a_phrase_is_spelt_as_inside_a_text_and_a_word_is_left_to_the_teacher():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    found = phrases.spellings(["kaleidoscope", "one last tim*", "Dust motes"], tokenizer)
    assert set(map(tokenizer.decode, found)) == {" one last tim", " Dust motes", "Dust motes"}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_loss_of_a_phrase_is_of_its_whole_probability_and_leaves_the_kl_alone(family):
    model, reply = tiny_model(family), Example([5, 6], [7, 8, 9], [ANY] * 3)
    banned = [Example.banned([5, 6, 7], [8, 20]), Example.banned([5, 6], [21, 22, 23])]
    expected = torch.stack([logprob(model, each.prompt, each.reply) for each in banned])
    torch.testing.assert_close(phrase_logprobs(model, banned), expected, atol=1e-4, rtol=0)
    loss = losses(model, [reply, *banned])
    torch.testing.assert_close(loss.divergence, losses(model, [reply]).divergence)
    torch.testing.assert_close(loss.phrases, (expected + 9).exp().log1p().sum())


@pytest.mark.parametrize("family, count", [("llama", 50), ("gpt2", 1)])
def test_phrases_go_where_their_openings_were_likely_and_share_the_replys_pass(family, count):
    model = tiny_model(family)
    targets = [[[1, 30], [0.5, 0.5], []] if n % 4 == 0 else ANY for n in range(400)]
    reply = Example([5, 6], [1] * 400, targets)
    (listed := phrases.Phrases(model)).add([[30, 31, 32], [40, 41]], reply, lambda: None)
    near = listed.near(reply, np.random.default_rng(0))
    assert [each.reply for each in near] == [[30, 31, 32]] * count
    assert len({len(each.prompt) for each in near}) == count
    assert all((len(each.prompt) - 2) % 4 == 0 for each in near)
    assert family == "gpt2" or len(list(in_passes(model, [reply, *near]))) == 1


@pytest.mark.filterwarnings("ignore:no plain reply")
def test_a_bake_makes_a_phrase_unlikely_that_no_reply_had(vm, base, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    pytest.importorskip("gguf")
    monkeypatch.setattr("boolang.baking.passes._PHRASE_MARGIN", 25.0)  # a random model's are rare
    rows = [{"message": f"row {number}"} for number in range(30)]
    options = {"max_tokens": 6, "learning_rate": 0.01, "logit_bias": {ord(" "): 4}, "ban": ["x y"]}
    chat = [{"role": "user", "content": "row 99"}]
    prompt = byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    found = []
    for name in "with", "without":
        program = boolang.compile(r"\@user \(message)")
        boolang.bake(vm, program, rows, tmp_path / name, gguf_type="none", **options)
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name)
        found.append(logprob(model, prompt, list(b" x y")))
        monkeypatch.setattr(phrases, "spellings", lambda *arguments: [])
    assert found[0] < found[1] - math.log(3)
