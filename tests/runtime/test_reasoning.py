"""A reasoning model's thoughts stand apart from its answer, and only the answer is steered."""

import pytest
import torch

import boolang
from boolang import compile

from ..models import CHAT_TEMPLATE, byte_tokenizer, scripted_vm
from .tokenizer_kinds import reciting_vm

THINK = ["<think>", "</think>"]
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
MUSE = ["<|start|>", "<|message|>", "<|eom|>"]
SOLAR = ["<|begin|>", "<|think|>", "<|content|>", "<|end|>"]
INKLING = ["<|message_model|>", "<|content_thinking|>", "<|content_text|>", "<|end_message|>"]
KIMI = ["<|open|>", "<|sep|>", "<|close|>"]
ASK = compile(r"\@user Hi")


def tokenizer_with(markers, special=False, opening=""):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.add_tokens(markers, special_tokens=special)
    tokenizer.chat_template = CHAT_TEMPLATE.replace("assistant\n", "assistant\n" + opening)
    return boolang.FunctionBackend(None, tokenizer).tokenizer


def writing(text, *arguments):
    tokenizer = tokenizer_with(*arguments)
    return reciting_vm(tokenizer, tokenizer.encode(text, special=True))


@pytest.mark.parametrize(
    "text, arguments",
    [
        ("<think>\nHm, é.\n</think>\n\nYes <b>", [THINK]),
        ("\n<think>Hm, é.</think>Yes <b>", [THINK, True]),
        ("Hm, é.\n</think>\n\nYes <b>", [THINK, False, "<think>\n"]),
        ("Hm, é.</think> Yes <b>", [[], False, "<think>"]),
        ("<seed:think>Hm, é.</seed:think>Yes <b>", [["<seed:think>", "</seed:think>"]]),
        ("[THINK]Hm, é.[/THINK]Yes <b>", [["[THINK]", "[/THINK]"], True]),
        ("<|channel>thought\nHm, é.<channel|>Yes <b>", [["<|channel>", "<channel|>"], True]),
        (
            "<|channel|>analysis<|message|>Hm, é.<|end|><|start|>assistant<|channel|>final"
            "<|message|>Yes <b>",
            [HARMONY, True],
        ),
        ("<think>\nHm, é.\n</think>\n\nYes <b>", [[]]),  # Phi-4-mini-reasoning
        (
            " to=self<|message|>Hm, é.<|eom|><|start|>assistant to=user<|message|>Yes <b>",
            [MUSE, True, "<|start|>assistant"],
        ),
        (
            "<|think|>Hm, é.<|end|><|begin|>assistant<|content|>Yes <b>",
            [SOLAR, True, "<|begin|>assistant"],
        ),
        (
            "<|message_model|><|content_thinking|>Hm, é.<|end_message|><|message_model|>"
            "<|content_text|>Yes <b><|end_message|>",
            [INKLING, True],
        ),
        (
            "Hm, é.<|close|>think<|sep|><|open|>response<|sep|>Yes <b><|close|>response<|sep|>"
            "<|close|>message<|sep|>",
            [KIMI, True, "<|open|>think<|sep|>"],
        ),
        ("Hm, é.</ifm|think_fast>Yes <b>", [[], False, "<ifm|think_fast>\n"]),
        ("Hm, é.\n[BEGIN FINAL RESPONSE]\nYes <b>", [[], False, "Here are my reasoning steps:\n"]),
    ],
)
def test_reasoning_stands_apart(text, arguments):
    vm = writing(text, *arguments)
    options = {"ban": "Hm", "stop": ",", "greedy": True, "max_tokens": 200}
    (completion,) = vm.generate(ASK, **options)
    assert (completion.reasoning, completion.text) == ("Hm, é.", "Yes <b>")
    pieces = list(vm.stream(ASK, **options))
    assert ("".join(piece.reasoning for piece in pieces), "".join(pieces)) == ("Hm, é.", "Yes <b>")


@pytest.mark.parametrize(
    "text, arguments, reasoning, answer",
    [
        (" Yes <think>", [THINK], None, " Yes <think>"),
        (" <", [THINK], None, " <"),
        ("Yes", [THINK, False, "<think>\n\n</think>\n\n"], None, "Yes"),
        ("\nYes", [THINK, False, "</think>"], None, "Yes"),
        ("<think>Hm <", [THINK], "Hm <", ""),
        ("<|channel|>final<|message|>Yes", [HARMONY, True], None, "Yes"),
        (" to=user<|message|>Yes", [MUSE, True, "<|start|>assistant"], None, "Yes"),
        ("Yes<|close|>response<|sep|>", [KIMI, True, "<|open|>response<|sep|>"], None, "Yes"),
        ("<|channel|>commentary to=python<|message|>1+1", [HARMONY, True], "1+1", ""),
        ("<thin ice", [[]], None, "<thin ice"),
    ],
)
def test_a_sample_may_have_only_one_of_them(text, arguments, reasoning, answer):
    (completion,) = writing(text, *arguments).generate(ASK, greedy=True)
    assert (completion.reasoning, completion.text) == (reasoning, answer)


def test_a_closing_marker_is_no_end_though_the_model_lists_it_as_one():
    text = "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>Yes<|end|>More"
    vm = writing(text, HARMONY, True)
    vm.backend.eos_ids |= {vm.tokenizer.special_spellings["<|end|>"]}
    (completion,) = vm.generate(ASK, greedy=True)
    assert (completion.reasoning, completion.text) == ("Hm", "Yes")


def test_gpt_oss_commentary_is_part_of_the_answer():
    parts = {"analysis": "Hm", "commentary": "One moment.", "final": "Yes"}
    written = (f"<|channel|>{channel}<|message|>{text}" for channel, text in parts.items())
    vm = writing("<|end|><|start|>assistant".join(written), HARMONY, True)
    vm.backend.eos_ids |= {vm.tokenizer.special_spellings["<|end|>"]}
    (completion,) = vm.generate(ASK, greedy=True, max_tokens=200)
    assert (completion.reasoning, completion.text) == ("Hm", "One moment.\n\nYes")


def test_a_ban_takes_back_what_could_have_been_an_opener():
    (completion,) = writing("<th>", []).generate(ASK, ban_regex=["<"], greedy=True, max_tokens=5)
    assert completion.token_ids[0] != ord("<")


def test_unknown_markers_get_a_warning_unless_the_tokenizer_declares_them():
    tokenizer = tokenizer_with([], False, "{% if enable_thinking %}{% endif %}")
    script = tokenizer.encode("(Hm) Yes")
    with pytest.warns(boolang.BoolangWarning, match="reasoning is not separated"):
        reciting_vm(tokenizer, script)
    tokenizer.wrapped.response_template = {"fields": {"thinking": {"open": "(", "close": ")"}}}
    (completion,) = reciting_vm(tokenizer, script).generate(ASK, greedy=True)
    assert (completion.reasoning, completion.text) == ("Hm", "Yes")


def test_under_a_constraint_a_sample_cannot_end_in_its_reasoning():
    (completion,) = writing("<think>Hm", THINK).generate(ASK, choices=["no"], max_tokens=4)
    assert completion.finish_reason == "length"


def test_a_model_with_no_markers_writes_them_as_text():
    text = "<think>a</think>b"
    assert scripted_vm(text).generate(compile(""))[0] == boolang.Completion(
        text, [*text.encode(), 256], "eos"
    )


@pytest.mark.parametrize("source", [r"\@user \(x)", r"\@system Use <think>.\@user \(x)"])
def test_a_marker_in_a_message_opens_no_reasoning(source):
    (completion,) = writing("Yes", THINK).generate(compile(source), {"x": "<think>"})
    assert (completion.reasoning, completion.text) == (None, "Yes")


@pytest.mark.parametrize(
    "options, answer",
    [({}, "yy"), ({"ban": ["y", "xy"], "backtrack": False}, "xx"), ({"choices": ["no"]}, "no")],
)
def test_steering_bans_and_constraints_start_with_the_answer(options, answer):
    tokenizer = tokenizer_with(THINK)
    script = tokenizer.encode("<think>xx</think>\nxx<|im_end|>", special=True)

    class Model(boolang.Backend):
        """It would a little rather write x than y, and far rather under the negative."""

        def logits(self, rows):
            logits = torch.full((len(rows), tokenizer.size), -30.0)
            for row, line in zip(rows, logits, strict=True):
                line[wanted := script[len(row.output)]] = 0
                if wanted == ord("x"):
                    line[ord("y")] = -9 if ord("!") in row.prompt else -1
            return logits

    (completion,) = boolang.VM(Model(tokenizer)).generate(
        compile(r"\@user {~!}"), greedy=True, **options
    )
    assert (completion.reasoning, completion.text) == ("xx", answer)


QWEN = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}<think>\n\n</think>\n\n{% endif %}{{ m.content }}",
)
ALWAYS_OPEN = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n").replace(
    "{{ m.content }}", "{% if m.role == 'assistant' %}<think>\n{% endif %}{{ m.content }}"
)


@pytest.mark.parametrize(
    "template, before_answer",
    [
        (CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"), "assistant\n"),
        (QWEN, "assistant\n<think>\n\n</think>\n\n"),
        (QWEN.replace("assistant\n", "assistant\n<think>\n"), "assistant\n<think>\n\n</think>\n\n"),
        (ALWAYS_OPEN, "assistant\n<think>\n</think>\n\n"),
    ],
)
def test_text_is_scored_where_the_answer_stands(template, before_answer):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(THINK)
    tokenizer.chat_template = template

    def knows_only_after_reasoning(tokens):
        logits = torch.zeros(len(tokenizer))
        logits[ord("Y" if tokenizer.decode(tokens).endswith(before_answer) else "N")] = 50
        return logits

    vm = boolang.VM(boolang.FunctionBackend(knows_only_after_reasoning, tokenizer))
    program = compile(r"\@user {\(q)|Well?}")
    assert vm.score(program, ["Y", "N"], {"q": "Hi"}) == pytest.approx([0, -50], abs=1e-3)
    (record,) = boolang.batch(vm, program, [{"q": "Hi", "c": ["N", "Y"]}], choices="c")
    assert record["winner"] == "Y"
    # Token ids may hold a sample's own reasoning, so they follow the prompt as it is.
    assert vm.score(program, [[ord("N")]], {"q": "Hi"}) == pytest.approx([0], abs=1e-3)
