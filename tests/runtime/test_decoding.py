"""From tokens to text: whole characters, stops and bans."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boolang import compile
from boolang.common.bans import Matcher

from ..models import EOS, scripted_vm
from .tokenizer_kinds import KINDS, reciting_vm

EMPTY = compile("")
TEXTS = st.lists(st.sampled_from(["😀", "\n", "鬱", "é", " ", "a", " cat", "the", ".", "\ufffd"]))


def streamed(tokenizer, prompt, tokens, **options):
    """What the VM writes, and what the tokens add to the tokenizer's decoding of the prompt."""
    vm, program = reciting_vm(tokenizer, tokens), compile(r"\(text)")
    before = vm.prepare(program, {"text": prompt}).prompt_ids
    pieces = vm.stream(program, {"text": prompt}, greedy=True, max_tokens=999, **options)
    return "".join(pieces), tokenizer.decode(before + tokens)[len(tokenizer.decode(before)) :]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(prompt=st.sampled_from(["", "a cat", "a鬱鬱", "😀\n"]), parts=TEXTS)
def test_streamed_text_is_the_tokenizers_decoding_of_the_whole(kind, prompt, parts):
    tokenizer = KINDS[kind]()
    written, expected = streamed(tokenizer, prompt, tokenizer.encode_after("\n", "".join(parts)))
    assert written == expected


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "word_piece", "word_ends"])
@settings(max_examples=60)
@given(data=st.data())
def test_so_is_that_of_any_tokens_at_all(kind, data):
    tokenizer = KINDS[kind]()
    tokens = st.integers(0, tokenizer.size - 1).filter(lambda token: token != tokenizer.eos_id)
    written, expected = streamed(tokenizer, "a cat", data.draw(st.lists(tokens, max_size=12)))
    assert written == expected


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "raw_bytes", "OwnTokenizer"])
@pytest.mark.parametrize("text", ["😀\n\n", "鬱鬱鬱", "a\ufffd"])
def test_a_limit_keeps_every_whole_character(kind, text):
    tokenizer = KINDS[kind]()
    tokens = tokenizer.encode_after("\n", text)
    vm = reciting_vm(tokenizer, tokens + tokenizer.encode_after("\n", "🐍"))
    for limit in (len(tokens), len(tokens) + 1):
        (completion,) = vm.generate(compile("a"), greedy=True, max_tokens=limit)
        assert completion.text == text


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "raw_bytes"])
def test_a_tokens_bytes_join_to_the_text(kind):
    tokenizer, text = KINDS[kind](), " a café 🐍\n蛇"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_after("\n", text))) == text.encode()


@pytest.mark.parametrize(
    "stop, text, count",
    [
        ("<|im_start|>", "a\n", 3),
        ("\n<|im_start|>b", "a", 4),
        ("<|im_start|>c", "a\nbc", 6),
        ("<|im_end|>", "a\nbc", 6),
        ("<|im_start|>bcd", "a\nbc", 6),
    ],
)
def test_a_special_tokens_spelling_is_a_stop(stop, text, count):
    vm = reciting_vm(scripted_vm("").tokenizer, [97, 10, EOS + 1, 98, 99])
    (completion,) = vm.generate(EMPTY, stop=stop)
    assert (completion.text, len(completion.token_ids)) == (text, count)


def test_that_spelling_stops_as_plain_text_too():
    assert scripted_vm("a<|im_start|>b").generate(EMPTY, stop="<|im_start|>")[0].text == "a"


@pytest.mark.parametrize(
    "text, ban, kept",
    [
        ("a Leg", "leg", "a Le"),
        ("two legs here", "two legs", "two leg"),
        ("bootleg", "leg", "bootleg"),
        ("大蛇", "蛇", "大"),
        ("I don’t", "don't", "I don’"),
        ("I don't", "don’t", "I don'"),
        ("I don`t", "don't", "I don`"),
        ("say “hi”", '"hi"', "say “hi"),
    ],
)
def test_bans_work_on_text_across_tokens(text, ban, kept):
    written = scripted_vm(text).generate(EMPTY, greedy=True, backtrack=False, ban=[ban])[0].text
    assert written.startswith(kept) and written.startswith(text) == (kept == text)


@pytest.mark.parametrize(
    "entry, added, is_banned",
    [
        ("apolog*", " Apologies", True),
        ("apolog", " apologies", False),
        ("apolog*", " unapologetic", False),
        ("i am sorr*", " I am sorry.", True),
        ("**", " **bold", True),
        ("*", " star", False),
        ("'", "`", False),
        ("cafe\u0301", " café", True),
        ("STRASSE", " Straße", True),
    ],
)
def test_stems_and_spellings(entry, added, is_banned):
    assert bool(Matcher([entry, "other"]).search("Well," + added)) == is_banned
