"""Named models, windows and judges, on made-up logits."""

import math

import pytest
import torch
from torch.testing import assert_close

import boolang
from boolang import compile

from ..models import EOS, VOCABULARY, byte_tokenizer, tiny_folder, toy_backend, toy_logits
from .tokenizer_kinds import KINDS


def other_logits(tokens):
    return toy_logits([0, *tokens])


def recording(function=toy_logits, **settings):
    seen = []
    return toy_backend(lambda tokens: seen.append(tokens) or function(tokens), **settings), seen


def test_each_variant_runs_on_its_own_model():
    small = toy_backend(other_logits)
    vm = boolang.VM(toy_backend(), models={"small": small, "same": small})
    a, b = (logits([EOS, 97]).log_softmax(-1) for logits in (toy_logits, other_logits))
    assert_close(vm.logprobs(compile(r"{~\[model small]}a")), (a - b / 2).log_softmax(-1))
    vm.generate(compile(r"{\[model small]|\[model same]|}a"), n=2, max_tokens=1)
    assert small.calls == vm.backend.calls == [1, 2] and not small.live


def test_each_model_has_its_own_template_and_start_token():
    (main, by_main), (small, by_small) = recording(), recording()
    small.tokenizer.wrapped.chat_template = "{{ messages[0].content }}!"
    boolang.VM(main, models={"small": small}).logprobs(compile(r"{~\[model small]}\@user a"))
    assert by_small == [[97, 33]] and by_main[0][0] == EOS + 1


def test_ids_that_only_one_model_has_are_ruled_out():
    larger = byte_tokenizer()
    larger.add_tokens(["extra"])
    wide = boolang.FunctionBackend(lambda tokens: torch.zeros(VOCABULARY + 1), larger)
    program = compile(r"|\[model other]")
    logprobs = boolang.VM(wide, models={"other": toy_backend()}).logprobs(program)
    assert logprobs[VOCABULARY] == -math.inf and logprobs[:VOCABULARY].isfinite().all()
    assert len(boolang.VM(toy_backend(), models={"other": wide}).logprobs(program)) == VOCABULARY


def test_another_vocabulary_is_refused_with_a_token_that_differs():
    other = boolang.FunctionBackend(toy_logits, KINDS["byte_fallback"]())
    with pytest.raises(boolang.ModelError, match="token 0 is '<unk>' to it"):
        boolang.VM(toy_backend(), models={"x": other}).logprobs(compile(r"~\[model x]"))


def test_names_come_from_the_caller_and_then_the_header(tiny, tmp_path):
    other = tiny_folder(tmp_path, "llama")
    program = compile(f"+++\n[models]\nx = '{other}'\n+++\n\\[model x]a")
    plain = boolang.VM(other).logprobs(compile("a"))
    assert_close(boolang.VM(tiny).logprobs(program), plain)

    vm = boolang.VM(tiny, models={"x": f"{tiny}/."})
    assert_close(vm.logprobs(program), vm.logprobs(compile("a")))
    assert vm._engine.load(program)[0]["x"].backend is vm.backend

    locked = boolang.VM(tiny)
    locked._engine.trusts_headers = False
    with pytest.raises(boolang.OptionError, match="only the server can bind"):
        locked.logprobs(program)


@pytest.mark.parametrize(
    "source, models, message",
    [
        (r"~\[model smal]", {"small": "nowhere"}, "did you mean small"),
        (r"~\[model x]", {}, "--with x=MODEL"),
        (r"~\[model x]", {"x": len}, "bound to a function"),
        (r"&\[judge x yes]", {"x": toy_backend()}, "bound to a backend"),
        ("", {"a b": "gpt2"}, "letters, digits"),
        ("", {"x": 3}, "must be bound"),
        ("", ["x"], "must be a dict"),
    ],
)
def test_bad_bindings(source, models, message):
    with pytest.raises(boolang.OptionError, match=message):
        boolang.VM(toy_backend(), models=models).logprobs(compile(source))


def test_a_window_slides_over_the_text_and_the_output_behind_the_start_token():
    backend, seen = recording()
    (sample,) = boolang.VM(backend).generate(compile(r"\[last 3]ab"), max_tokens=5, seed=0)
    tokens = [97, 98, *sample.token_ids]
    assert seen == [[EOS, *tokens[max(end - 3, 0) : end]] for end in range(2, 7)]
    assert not backend.live


def test_a_window_lets_a_text_run_past_the_context():
    vm = boolang.VM(toy_backend(context_length=8))
    (sample,) = vm.generate(compile(r"\[last 7]" + "long " * 9 + "text"), max_tokens=20, seed=0)
    assert sample.finish_reason == "length"
    with pytest.raises(boolang.LimitError, match="context of 8"):
        vm.generate(compile(r"\[last 8]a longer text"))


def test_scoring_slides_the_window_too(toy):
    source = r"{~\[last 2]}abc"
    each = [toy.logprobs(compile(source + "xyz"[:i]))[ord("xyz"[i])] for i in range(3)]
    assert toy.score(compile(source), ["xyz"]) == pytest.approx([float(sum(each))], abs=1e-5)


class Judge:
    """Likes a text the more, the higher its last character."""

    def __init__(self):
        self.calls = []

    def __call__(self, texts, label):
        self.calls.append((texts, label))
        return [min(ord(text[-1]), 255) / 255 for text in texts]


def letter_logits(tokens):
    return toy_logits(tokens) + 50 * torch.tensor([97 <= i <= 122 for i in range(VOCABULARY)])


@pytest.fixture
def judged():
    judge = Judge()
    return boolang.VM(toy_backend(letter_logits), models={"j": judge}), judge


def test_a_judge_weighs_the_likeliest_tokens_and_rules_out_the_rest(judged):
    vm, judge = judged
    logprobs = vm.logprobs(compile(r"a&\[judge j high]So:\:3"), judge_top_k=4)
    top = letter_logits([EOS, 97]).topk(4)
    assert judge.calls == [([f"So:{chr(token)}" for token in top.indices], "high")]
    assert_close(
        logprobs[top.indices], (top.values + 3 * (top.indices / 255).log()).log_softmax(-1)
    )
    assert logprobs.isfinite().sum() == 4


def test_a_judge_is_asked_once_a_step_about_the_output_so_far(judged):
    vm, judge = judged
    explanation = vm.explain(compile(r"{a~b}&\[judge j x]"), max_tokens=3, cutoff=0.01, seed=0)
    assert [texts[0][:-1] for texts, _ in judge.calls] == [explanation.text[:i] for i in range(3)]
    assert explanation[0].variants[2] == pytest.approx(explanation[0].token_id / 255)


def test_a_scored_token_is_always_a_candidate(judged):
    vm, judge = judged
    scores = vm.score(compile(r"a&\[judge j x]"), ["A", "BC"], judge_top_k=2)
    assert all(map(math.isfinite, scores))
    assert sorted(texts[-1] for texts, _ in judge.calls) == ["A", "B", "BC"]


def test_the_candidates_are_among_those_that_a_constraint_allows(judged):
    (sample,) = judged[0].generate(compile(r"a&\[judge j x]"), choices=["12"], judge_top_k=2)
    assert sample.text == "12"


def test_a_judge_of_weight_0_is_not_asked(judged):
    vm, judge = judged
    assert_close(vm.logprobs(compile(r"a&\[judge j x]\:0")), vm.logprobs(compile("a")))
    assert not judge.calls


@pytest.mark.parametrize("answer", [[0.5], [-1, 2], [math.nan] * 2, "yes", None])
def test_a_judge_must_give_probabilities(answer):
    vm = boolang.VM(toy_backend(), models={"j": lambda texts, label: answer})
    with pytest.raises(boolang.ModelError, match="the judge j must return a probability"):
        vm.logprobs(compile(r"a&\[judge j x]"), judge_top_k=2)
