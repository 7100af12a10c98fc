r"""A program that `tune` wrote: its `[tuned]` table, its `\(system)` and its plain prompt."""

import json
import math

import pytest

import boolang
from boolang import compile

from ..paths import GOLDEN
from .test_conversations import PLAIN, chat, read, vm_with

OWN = "+++\nparams = {system = 'Own.'}\n+++\n"
STEERED = r"\@system \(system){ Yes.~ No.}"
TUNED = "+++\n[tuned]\n+++\n"
SYSTEM = {"role": "system", "content": "R&D {x}"}


@pytest.mark.parametrize(
    "messages, params, system",
    [
        (chat("Hi"), None, "Own. Yes."),
        ([SYSTEM, *chat("Hi")], None, "R&D {x} Yes."),
        ([SYSTEM, SYSTEM, *chat("Hi")], None, "R&D {x}\n\nR&D {x} Yes."),
        ([SYSTEM, *chat("Hi")], {"system": "Named."}, "Named. Yes.\n\nR&D {x}"),
    ],
)
@pytest.mark.parametrize("ending", ["", "\n\\@user \\(input)"])
def test_the_callers_system_message_fills_the_parameter(messages, params, system, ending):
    first = read(OWN + STEERED + ending, messages, params=params)[0]
    assert first == f"[system]{system}[user]Hi[assistant]"


@pytest.mark.parametrize(
    "messages, params",
    [([SYSTEM | {"content": ""}, *chat("Hi")], {}), (chat("Hi"), {"system": ""})],
)
def test_an_empty_one_alone_is_no_message(messages, params):
    variants = read(r"\@system \(system){Yes.~}", messages, params=params)
    assert variants == ["[system]Yes.[user]Hi[assistant]", "[user]Hi[assistant]"]


def test_with_no_default_it_is_asked_for():
    with pytest.raises(boolang.OptionError, match="--system FILE"):
        read(STEERED, chat("Hi"))


@pytest.mark.parametrize(
    "source, plain",
    [
        (STEERED, r"\@system Own."),
        (r"\@system \(system){ Never apologise.}", r"\@system Own."),
        ("\\@system \\(system){\n\\@user a~}\n\\@user b{ c}", "\\@system Own.\n\\@user b"),
        (r"{\@system a~\@system b}", ""),
        ("a{b}c~d", "ac"),
    ],
)
def test_the_plain_prompt_is_what_stands_outside_the_braces(source, plain):
    program = compile(TUNED + source)
    for each in (program, boolang.loads(program.dumps())):
        assert each.plain().variants({"system": "Own."}) == [plain]
    assert program.first_variant().loads == compile(source).plain().loads == program.loads[:1]


def test_it_has_no_bans_and_the_table_survives():
    program = boolang.load(GOLDEN / "v3-tuned.boolc")
    assert (program.plain().header.options, program.header.options["ban"]) == ({}, ("as an AI",))
    assert program.header.tuned["fitted"] == {"weights": [1, -0.5]}
    assert boolang.loads(compile(TUNED).dumps()).header.tuned == {}
    assert compile("+++\nban = 'a'\n+++\n").plain().header.options == {"ban": ("a",)}
    assert compile("").header.tuned is None


@pytest.mark.parametrize(
    "line, words",
    [
        ("habit = ['a']", "did you mean habits"),
        ("habits = 'a'", "list of texts"),
        ("grader = 1", "name in quotes"),
        ("habits = ['a']\nthresholds = [1, 2]", "one for each habit"),
        ("fitted = 2020-01-01", "no date"),
    ],
)
def test_a_bad_table(line, words):
    with pytest.raises(boolang.CompileError, match=words):
        compile(f"+++\n[tuned]\n{line}\n+++\n")


@pytest.mark.parametrize("changes", [{"header": {}}, {"plain": [{"param": "x"}]}, {"plain": "a"}])
def test_a_damaged_plain_prompt(changes):
    with pytest.raises(boolang.BytecodeError):
        boolang.loads(json.dumps(json.loads(compile(TUNED + "a").dumps()) | changes))


@pytest.mark.parametrize("source", [STEERED, r"\@system \(system){ Yes.}"])
def test_tokens_are_measured_against_it_and_none_changes(source):
    vm, call = vm_with(PLAIN), {"messages": [SYSTEM, *chat("Hi")], "seed": 0, "max_tokens": 4}
    program = compile(TUNED + source)
    explanation, piece = vm.explain(program, **call), next(vm.stream(program, logprobs=0, **call))
    assert explanation.text == vm.generate(compile(source), **call)[0].text
    plain = float(vm.logprobs(compile(""), messages=call["messages"])[piece.token_id])
    assert piece.plain_logprob == pytest.approx(plain)
    assert explanation[0].plain == pytest.approx(math.exp(plain))
    assert "the wording of variant 0" in explanation.sentences[0]
    assert "<td>the wording of variant 0</td>" in explanation.to_html()
