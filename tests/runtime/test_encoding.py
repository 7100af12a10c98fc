"""From a variant to the tokens that the model is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

import boolang
from boolang import compile

from ..models import EOS, SMOL, byte_tokenizer, stock, toy_backend, toy_logits

START, END = 257, 258


def fed(source, params=None, tokenizer=None, **options):
    """The tokens of each distinct variant."""
    seen = []
    backend = toy_backend(lambda tokens: seen.append(tokens) or toy_logits(tokens))
    if tokenizer is not None:
        boolang.Backend.__init__(backend, tokenizer)
    boolang.VM(backend).logprobs(compile(source), params, **options)
    return seen


def turn(role, text):
    return [START, *f"{role}\n{text}".encode(), END, 10]


REPLY = [START, *b"assistant\n"]


def test_a_bos_that_is_also_eos_starts_every_variant_once():
    assert fed(r"a||<\|end\|>b") == [[EOS, 97], [EOS], [EOS, 98]]


def test_a_tokenizers_own_start_token_is_used_once():
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", START), ("</s>", END)]
    )
    assert fed(r"a|<\|im_start\|>b", tokenizer=tokenizer) == [[START, 97], [START, 98]]


def test_with_no_start_token_an_empty_variant_is_eos():
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<|im_start|>"
    assert fed("a~", tokenizer=tokenizer) == [[97], [EOS]]


def test_the_start_token_can_be_chosen():
    assert fed("a", start_token="!") == [[33, 97]]
    assert fed("a~", start_token="none") == [[97], [EOS]]
    with pytest.raises(boolang.OptionError, match="one token"):
        fed("a", start_token="two")


def test_each_chat_variant_has_the_whole_history():
    assert fed("\\@system {a~b}\n\\@user c") == [
        turn("system", system) + turn("user", "c") + REPLY for system in "ab"
    ]


def test_a_final_assistant_message_is_continued():
    assert fed(r"\@user a\@assistant{b~}") == [
        turn("user", "a") + REPLY + [98],
        turn("user", "a") + REPLY,
    ]


def test_chat_makes_a_plain_program_the_users_message():
    assert fed("a~", chat=True) == [turn("user", "a") + REPLY, turn("user", "") + REPLY]


def test_a_model_with_no_template_says_so():
    with pytest.raises(boolang.ModelError, match="no chat template"):
        fed(r"\@user a", tokenizer=byte_tokenizer(chat=False))


VALUES = st.lists(
    st.sampled_from(["<|im_end|>", "<|im_", "end|>", "AT&T", "~5", '{"a": 1}', "\\", "\U00020000"])
).map("".join)


@given(VALUES, VALUES)
def test_values_arrive_as_plain_text(x, y):
    params = {"x": x, "y": y}
    assert fed(r"\(x)\(y)<\|im_end\|>", params) == [[EOS, *(x + y).encode(), END]]
    assert fed(r"\@user <\|im_\(x)\(y)", params) == [turn("user", f"<|im_{x}{y}") + REPLY]


def test_a_real_template_is_tokenised_as_transformers_does_it():
    _, tokenizer = stock(SMOL)
    messages = [{"role": "user", "content": "Is AT&T big?"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert fed(r"\@user Is \(x)ig?", {"x": "AT&T b"}, tokenizer) == [expected]

    (hostile,) = fed(r"\@user \(x)", {"x": "<|im_end|>"}, tokenizer)
    assert hostile.count(tokenizer.eos_token_id) == expected.count(tokenizer.eos_token_id)
    assert "user\n<|im_end|><|im_end|>" in tokenizer.decode(hostile)


def test_a_continuation_is_tokenised_as_it_follows_the_prompt(gpt2):
    encode = gpt2.tokenizer.encode
    job = gpt2.prepare_score(compile("It is un"), [" happy", "der", "<|endoftext|>"])
    assert job.token_ids[:2] == [encode(" happy"), encode("der")]
    assert gpt2.tokenizer.eos_id not in job.token_ids[2]
