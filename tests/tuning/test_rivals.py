"""Rivals in tasks that have gold."""

import re

import pytest

import boolang
from boolang import OptionError, tune
from boolang.scoring.split import is_held_out

from ..models import toy_backend, toy_logits
from .test_tune import biased, questions


def prompts_seen(source, rows, **arguments):
    seen = set()

    def noting(tokens):
        seen.add(bytes(token for token in tokens if token < 256).decode(errors="replace"))
        return toy_logits(tokens)

    result = tune(boolang.VM(toy_backend(noting)), boolang.compile(source), rows, **arguments)
    return result, max(seen, key=len)


def test_shots_are_validation_rows_with_every_label():
    rows = [{"q": f"q{n:02}", "gold": "yes" if n > 3 else "NO"} for n in range(20)]
    result, prompt = prompts_seen(r"{\(q)~}:", rows, continuation=["yes", "no"], shots=2)
    *shots, question = prompt.split("\n\n")
    assert sorted(shot[4:] for shot in shots) == [" no", " yes"]
    assert [is_held_out(0, int(each[1:3])) for each in [*shots, question]] == [False, False, True]
    assert ([rival.name for rival in result.rivals], result.rows) == (["2-shot"], 10)


def test_shots_in_a_chat_are_earlier_turns():
    rows = [{"message": f"hi{n}", "gold": "yes"} for n in range(4)]
    _, prompt = prompts_seen(r"\@system S", rows, shots=1, max_tokens=1)
    assert re.fullmatch("system\nS\nuser\nhi.\nassistant\nyes\nuser\nhi.\nassistant\n", prompt)
    with pytest.raises(OptionError, match="3 shots need"):
        prompts_seen(r"\@system S", rows, shots=3)


@pytest.mark.parametrize("task", [{"continuation": ["a", "b"]}, {"choices": ["a", "b"]}])
def test_a_rival_gets_what_it_would_on_its_own(task):
    vm, rival = boolang.VM(toy_backend(biased)), boolang.compile(r"{\(q)~\:9}:")
    result = tune(vm, boolang.compile(r"\(q):"), questions(30), against=[rival], **task)
    alone = tune(vm, rival, questions(30), **task)
    assert result.rivals[0].accuracy == alone.accuracy > result.accuracy
    assert (result.rivals[0].p, result.rivals[0].cost) == (alone.p, None)
