"""SentencePiece puts a space before a text's first word. It is no part of a reply."""

import pytest
import torch

import boolang
from boolang import compile

from .tokenizer_kinds import byte_fallback, reciting_vm

ASK = compile(r"\@user Hi")
MISTRAL = (
    "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{% endif %}{% endfor %}"
)


def chat_tokenizer(template=MISTRAL):
    tokenizer = byte_fallback()
    tokenizer.wrapped.chat_template = template
    return tokenizer


def ids(tokenizer, *pieces):
    return tokenizer.wrapped.convert_tokens_to_ids(list(pieces))


def test_a_reply_has_no_space_and_a_continued_message_keeps_its_own():
    tokenizer = chat_tokenizer()
    vm = reciting_vm(tokenizer, ids(tokenizer, "▁no", "▁a"))
    assert vm.generate(ASK)[0].text == "".join(vm.stream(ASK)) == "no a"
    assert vm.generate(compile(r"\@user Hi\@assistant Oh"))[0].text == " no a"


@pytest.mark.parametrize("pieces", [["▁no"], ["n", "o"]])
@pytest.mark.parametrize("constraint", [{"choices": ["yes", "no"]}, {"regex": "[a-z]{2}"}])
def test_a_constraint_allows_the_models_own_token(pieces, constraint):
    tokenizer = chat_tokenizer()
    script = ids(tokenizer, *pieces)
    (reply,) = reciting_vm(tokenizer, script).generate(ASK, greedy=True, **constraint)
    assert (reply.text, reply.token_ids) == ("no", script)


def test_the_dropped_space_does_not_count_as_one_that_a_constraint_asks_for():
    tokenizer = chat_tokenizer()
    script = ids(tokenizer, *["▁no"] * 9)
    assert reciting_vm(tokenizer, script).generate(ASK, choices=[" no"])[0].text == " no"


@pytest.mark.parametrize(
    "template, pieces", [(MISTRAL, ["▁no"]), (MISTRAL + "{{ '\\n' }}", ["n", "o"])]
)
def test_a_reply_is_scored_in_the_models_own_tokens(template, pieces):
    tokenizer = chat_tokenizer(template)
    vm = boolang.VM(boolang.FunctionBackend(lambda _: torch.zeros(tokenizer.size), tokenizer))
    assert vm.prepare_score(ASK, ["no"]).token_ids == [ids(tokenizer, *pieces)]
