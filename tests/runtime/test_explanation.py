"""Records against the arithmetic done by hand, and what the page and the sentences make of them."""

import html
import math
import pickle
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import boolang
from boolang import compile
from boolang.explanation.figures import chance, share, times
from boolang.explanation.outline import Outline
from boolang.explanation.sentence import causes, sides

from ..models import EOS, SEVEN, scripted_vm, toy_backend, toy_logits


def predict(text):
    return toy_logits([EOS, *text.encode()]).double().softmax(-1)


def normalised(weights):
    return weights / weights.sum()


def first(vm, source, **options):
    return vm.explain(compile(source), max_tokens=1, seed=3, **options)


def text_of(page):
    return html.unescape(re.sub(r"(?s)<style>.*?</style>|<[^>]*>", "", page))


def test_every_figure_starts_from_the_plain_prompt(toy):
    (record,), (a, b, c) = first(toy, "{a&b}~c"), map(predict, "abc")
    token, steered = record.token_id, normalised((a * b / c.sqrt()) ** (1 / 1.5))
    expected = [float(each[token]) for each in (normalised((a * b).sqrt()), steered)]
    assert [op.calibrated for op in record.ops] == pytest.approx(expected, rel=1e-4)
    assert record.change == pytest.approx(float(steered[token] / a[token]), rel=1e-4)
    for shifts, change in ((record.gained, steered - a), (record.lost, a - steered)):
        assert [shift.token_id for shift in shifts] == change.topk(5).indices.tolist()
        assert shifts[0].before == pytest.approx(float(a[shifts[0].token_id]), rel=1e-4)


@pytest.mark.parametrize("source", [SEVEN, "a&b", r"{a|b\:3}{c~d\:auto}", r"a~\[last 1]b\^0.3"])
@pytest.mark.parametrize("options", [{"balance": True}, {"balance": False, "calibrate": False}])
def test_the_ops_factors_multiply_to_the_change(toy, source, options):
    for record in toy.explain(compile(source), max_tokens=3, seed=0, **options):
        factors = [cause.factor for cause in causes(record) if cause.factor is not None]
        assert math.prod(factors) == pytest.approx(record.change, rel=1e-4)


def test_the_sentence_says_what_moved_a_token_and_by_how_much():
    chances = {"tea": [0.1, 0.5, 0.4], "milk": [0.01, 0.59, 0.4], "rum": [0.9, 0.05, 0.05]}

    def logits(tokens):
        scores = torch.full([259], -math.inf)
        scores[list(b"xyz")] = torch.tensor(chances[bytes(tokens[1:]).split()[1].decode()]).log()
        return scores

    vm = boolang.VM(toy_backend(logits))
    expected = {
        # 0.1² / 0.01 = 1, of 1 + 0.424 + 0.4
        "Some {tea~milk} now": (
            '"x" went from 10% under the plain prompt to 55%: '
            "pushing away from “milk” raised it 5.5×."
        ),
        "Some {rum|tea} now": (
            '"x" went from 90% under the plain prompt to 50%: mixing in “tea” lowered it 1.8×. '
            "In the mix, it came 90% from “rum” and 10% from “tea”."
        ),
        "Some tea {now&later}": '"y" has 50%, as it does under the plain prompt.',
    }
    for source, sentence in expected.items():
        assert first(vm, source, greedy=True).sentences == [sentence]


def test_figures_have_two_digits_and_an_exponent_only_at_the_extremes():
    chances = {0.5: "50%", 2e-5: "0.0020%", 9.99e-6: "0.0010%", 1.23e-6: "0.00012%", 0: "0%"}
    chances |= {1e-9: "0.00000010%", 3e-12: "3e-10%"}
    assert {each: chance(each) for each in chances} == chances
    changes = {1.001: "×1", 1 / 1.04: "÷1.04", 9.96: "×10", 157_304: "×160,000", 1 / 187: "÷190"}
    changes |= {3e12: "×3e+12", 0: "÷∞"}
    assert {each: times(each) for each in changes} == changes
    assert [share(each) for each in (0.5, 0.996, 1)] == ["50%", "over 99%", "100%"]


def test_each_side_s_share_of_a_mix(toy):
    a, b, _ = map(predict, "abc")
    left = float((a / b.sqrt()).sum())
    (uneven,), (even,) = (first(toy, r"{a~b}|c\:3", balance=each) for each in (False, True))
    assert uneven.ops[1].mass == pytest.approx((left / (left + 3), 3 / (left + 3)), rel=1e-4)
    assert even.ops[1].mass == pytest.approx((0.25, 0.75), rel=1e-4)
    assert even.ops[0].mass is None
    page = first(toy, r"{a~b}|c\:3", balance=True).to_html()
    assert re.findall(r">([^>]*), (\S+) of the mix, gave", page) == [
        ("the group of “a”", "25%"),
        ("“c”", "75%"),
    ]


@pytest.mark.parametrize(
    "source, names",
    [
        ("{a|b|c|d}", ["a", "b", "c", "d"]),
        ("{d|{c|a}|b}", ["d", "c", "a", "b"]),
        ("{a|b} and {c|d}", ["a … c", "b … c", "a … d", "b … d"]),
    ],
)
def test_a_mix_is_told_by_each_variant_s_share(toy, source, names):
    explanation = first(toy, source)
    (record,), (sentence,) = explanation, explanation.sentences
    (cause,) = (cause for cause in causes(record) if cause.factor)
    found = sides(explanation._outline(), record, cause)
    assert [side.name for side in found] == [f"“{name}”" for name in names]
    own = torch.stack([predict(text)[record.token_id] for text in explanation.variants])
    own *= torch.tensor([side.mass for side in found])
    assert [side.share for side in found] == pytest.approx(normalised(own).tolist(), rel=1e-4)
    assert sum(side.mass for side in found) == pytest.approx(1)
    assert re.findall("from “(.*?)”", sentence) == [names[i] for i in own.argsort(descending=True)]


@pytest.mark.parametrize("symbol", "|&")
def test_the_written_order_of_equal_operands_changes_no_figure(toy, symbol):
    sentences = (
        first(toy, symbol.join(order), greedy=True).sentences[0] for order in ("abcdef", "afedcb")
    )
    assert len(set(sentences)) == 1


def test_the_auto_weight_at_each_step(toy):
    explanation = toy.explain(compile(r"a~b\:auto"), regex="[a-z]+", max_tokens=3, seed=0)
    for index, record in enumerate(explanation):
        a, b = (predict(start + explanation.text[:index]) for start in "ab")
        divergence = sum((p * (2 * p / (a + b)).log()).sum() for p in (a, b)) / 2
        assert record.ops[0].auto_weight == pytest.approx(float(divergence), abs=1e-4)
        assert f"auto weight {divergence:.2f}" in explanation.to_html()


def test_under_a_constraint_the_figures_are_among_the_allowed_tokens(toy):
    explanation = toy.explain(compile("a~b"), choices=["xk", "yk"], seed=0)
    a, b = (predict(text)[list(b"xy")] for text in "ab")
    chosen = "xy".index(explanation.text[0])
    assert explanation[0].variants[0] == pytest.approx(float(normalised(a)[chosen]), rel=1e-4)
    assert explanation[0].after == pytest.approx(float(normalised(a**2 / b)[chosen]), rel=1e-4)
    assert explanation.sentences[0].startswith("Among the 2 tokens that the constraint allowed")
    assert explanation.sentences[1] == '"k" is the only token that the constraint allowed.'


def test_directives_are_shown_with_their_variants():
    def judge(texts, label):
        return [0.9 if text.endswith(tuple("aeiou")) else 0.1 for text in texts]

    vm = boolang.VM(toy_backend(), models={"small": toy_backend(), "mood": judge})
    source = r"{{~\[model small]\[last \(n)]}one}&\[judge mood VOWEL]"
    explanation = vm.explain(compile(source), {"n": 1}, max_tokens=4, seed=0)
    assert explanation.directives == ["", r"\[model small]\[last 1]", r"\[judge mood VOWEL]"]
    assert all(round(record.variants[2], 4) in (0.1, 0.9) for record in explanation)
    page = text_of(explanation.to_html())
    assert r"pushing away from \[model small]\[last 1]" in page
    assert r"agreeing with \[judge mood VOWEL]" in page and "with mood judge" in page


def test_reasoning_stands_apart_and_is_not_steered():
    backend = scripted_vm("<think>hm</think>ok").backend
    backend.tokenizer.wrapped.chat_template = "<think>"
    explanation = boolang.VM(backend).explain(compile(r"~\[last 99]"), seed=0)
    assert (explanation.reasoning, explanation.text) == ("hm", "ok")
    thought = [record for record in explanation if record.is_reasoning]
    assert "hm" in "".join(record.token for record in thought)
    assert all(not record.ops and record.change == pytest.approx(1) for record in thought)
    assert '<p class="reasoning">hm</p>' in explanation.to_html()


def test_the_page_states_what_repeats_it(toy):
    source = "+++\ntop-k = 7\n+++\n" + r"\@system {\(who)&b}"
    messages = [{"role": "user", "content": "Hello"}]
    explanation = toy.explain(compile(source), {"who": "Ann"}, messages=messages, max_tokens=5)
    seed, page = explanation.options["seed"], text_of(explanation.to_html())
    for fact in (source, "model ToyBackend", f"seed {seed}", "top-k 7", r'\(who) "Ann"', "Hello"):
        assert fact in page
    again = toy.generate(
        compile(source), explanation.params, messages=messages, **explanation.options
    )
    assert again[0].token_ids == [record.token_id for record in explanation]


@pytest.mark.parametrize(
    "source, headings",
    [
        ("a", "token plain"),
        (r"a&b\:0", "token plain steered change v1"),
        ("a&b", "token plain steered change v1 raised lowered"),
        (
            r"{a|b}~c\:auto",
            "token plain steered change 0|=1 mix 0~=2 weight v1 v2 0|=1 raised lowered",
        ),
    ],
)
def test_a_column_that_says_nothing_is_left_out(toy, source, headings):
    assert " ".join(re.findall("<th.*?>(.*?)<", first(toy, source).to_html())) == headings


def test_split_characters_are_shown_whole():
    explanation = scripted_vm("蛇🐍!").explain(compile(r"~\[last 99]"), seed=0)
    subjects = [sentence.split(" has ")[0] for sentence in explanation.sentences]
    assert subjects[:8] == [
        *(f'The {part} of "蛇"' for part in ("start", "middle", "end")),
        *(f'The {part} of "🐍"' for part in ("start", "middle", "middle", "end")),
        '"!"',
    ]
    page = explanation.to_html()
    assert re.findall(r"<label.*?>([^<]*)", page) == ["蛇", "🐍", "!", ""]
    assert "\ufffd" not in page


def test_a_sample_with_no_tokens_has_a_page_and_any_can_be_pickled(toy):
    assert "Cut at max tokens" in toy.explain(compile("a~b"), max_tokens=0).to_html()
    whole = first(toy, "a~b")
    assert pickle.loads(pickle.dumps(whole)) == whole


@pytest.mark.parametrize(
    "source, operands",
    [
        (SEVEN, ["“Greetings”"] * 3 + ["“They”", "{“I” ~ “They”}", "“Welcome”"]),
        ("a snake{~ with legs}.", ["“with legs”"]),
        ("{The paper. ~}The question", ["the text without “The paper.”"]),
        ("text~", ["the empty prompt"]),
        ("{cat~cart~car} x", ["“car”", "{“cart” | “car”}"]),
        ("a~{b|c|d|e}", ["“c”", "“d”", "“e”", "variants 1 to 4"]),
        ("新種の{蛇~哺乳類}です", ["“哺乳類”"]),
        (r"{&{\[model a]~\[model b]}}x", [r"\[model b]", r"{\[model a] ~ \[model b]}"]),
    ],
)
def test_an_op_is_named_by_its_right_side(source, operands):
    outline = Outline.of(compile(source), None)
    assert [outline.operand(index) for index in range(len(outline.joins))] == operands


@given(
    st.lists(st.sampled_from(["{cat|dog}", "{~ not}", "{a&b|c}"]), min_size=1, max_size=3),
    st.booleans(),
)
def test_variants_are_told_apart_however_far_apart_their_groups_lie(groups, has_stranger):
    filler = " and so on" * 50 + ". "
    program = compile(filler + filler.join(groups) + filler + "|Other" * has_stranger)
    outline = Outline.of(program, None)
    registers = range(len(program.loads))
    names = {"".join(part.text for part in outline.parts(each, 6)) for each in registers}
    assert len(names) == len(registers) and max(map(len, names)) < 150


def test_the_page_names_a_model_that_came_as_a_backend(tiny):
    vm = boolang.VM(boolang.TransformersBackend.from_pretrained(tiny, device="cpu"))
    assert html.escape(str(tiny)) in vm.explain(compile("a{b~c}"), max_tokens=1).to_html()
