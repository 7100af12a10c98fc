import csv
import gc
import itertools
import json
import math
import tracemalloc

import pytest
import torch

import boolang
from boolang import BoolangWarning, ModelError, OptionError, batch

from ..models import VOCABULARY, toy_backend, toy_logits

PROGRAM = boolang.compile(r"A \(animal){~ with legs} is")


def animals(count):
    return ({"animal": f"snake {number}"} for number in range(count))


def in_order(records):
    return sorted(records, key=lambda record: record["row"])


def test_each_record_is_what_generate_gives_for_that_row(tiny):
    vm = boolang.VM(tiny)
    records = in_order(batch(vm, PROGRAM, animals(70), max_tokens=6, seed=3))
    assert [record["row"] for record in records] == list(range(70))
    for record in records[::7]:
        (alone,) = vm.generate(PROGRAM, record["input"], max_tokens=6, seed=record["seed"])
        assert (record["text"], record["token_ids"]) == (alone.text, alone.token_ids)
        assert record["finish_reason"] == alone.finish_reason


def test_a_sample_depends_on_the_seed_and_the_row_alone(toy):
    rows = [{"animal": "snake"}] * 20
    narrow = boolang.VM(toy_backend())
    narrow.backend.max_rows = 6
    whole = in_order(batch(toy, PROGRAM, rows, max_tokens=5, seed=1))
    assert in_order(batch(narrow, PROGRAM, rows, max_tokens=5, seed=1)) == whole
    assert in_order(batch(toy, PROGRAM, rows, max_tokens=5, seed=1, skip=range(15))) == whole[15:]
    other = list(batch(toy, PROGRAM, rows, max_tokens=5, seed=2))
    assert len({record["seed"] for record in whole + other}) == 40
    assert len({record["text"] for record in whole}) > 10


def test_the_headers_options_apply_and_n_gives_a_list(toy):
    program = boolang.compile("+++\nseed = 4\nn = 3\nmax-tokens = 2\n+++\n\\(animal)")
    (record,) = batch(toy, program, animals(1))
    assert [len(sample["token_ids"]) for sample in record["samples"]] == [2, 2, 2]
    assert list(batch(toy, program, animals(1))) == [record]


def test_rows_share_passes_and_finished_ones_make_room():
    def ends_at_once_after_x(tokens):
        logits = torch.zeros(VOCABULARY)
        logits[256 if tokens[-1] == ord("x") else ord("a")] = 50
        return logits

    vm = boolang.VM(toy_backend(ends_at_once_after_x))
    vm.backend.max_rows = 4
    rows = [{"text": "long"}] + [{"text": "x"}] * 30
    records = list(batch(vm, boolang.compile(r"\(text)"), rows, max_tokens=10))
    assert len(records) == 31
    assert vm.backend.calls == [4] * 10
    assert not vm.backend.live


def test_a_common_prefix_is_computed_once(tiny, monkeypatch):
    from boolang.backends.trie.prefixes import PrefixTrie

    vm, fed, plan = boolang.VM(tiny), [], PrefixTrie.plan

    def counted(trie, *rows):
        planned = plan(trie, *rows)
        fed.extend(len(branch.tokens) for branch in planned.branches)
        return planned

    monkeypatch.setattr(PrefixTrie, "plan", counted)
    program = boolang.compile("x" * 200 + r"\(id)")
    list(batch(vm, program, ({"id": number} for number in range(300)), max_tokens=1))
    assert 200 < sum(fed) <= 201 + 3 * 300


@pytest.mark.parametrize("row", [{"animal": "snake"}, {}])
def test_an_endless_iterable_is_read_only_as_needed(row):
    vm, counter = boolang.VM(toy_backend()), itertools.count()
    records = batch(vm, PROGRAM, (row for _ in counter), max_tokens=1)
    assert len(list(itertools.islice(records, 10))) == 10
    records.close()
    assert next(counter) < 300
    assert not vm.backend.live


def test_memory_does_not_grow_with_the_rows():
    logits = toy_logits([])
    vm = boolang.VM(toy_backend(lambda tokens: logits))
    vm.backend.max_rows = 8

    def peak(count):
        tracemalloc.start()
        for _ in batch(vm, PROGRAM, animals(count), max_tokens=1, greedy=True):
            vm.backend.calls.clear()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    gc.disable()  # a full collection empties Python's free lists, whose refilling looks like growth
    try:
        list(batch(vm, PROGRAM, animals(800), max_tokens=1, greedy=True))  # fills them
        assert peak(800) < peak(200) + 150_000
    finally:
        gc.enable()


def test_bad_rows_become_records_and_the_job_goes_on():
    def nan_after_bang(tokens):
        return toy_logits(tokens) * (math.nan if ord("!") in tokens else 1)

    vm = boolang.VM(toy_backend(nan_after_bang, context_length=40))
    bad = [{}, {"animal": None}, {"animal": math.nan}, {"animal": "x" * 50}, {"animal": [1]}]
    bad += ["snake", {"animal": "!"}, {"Animal": "a", "ANIMAL": "b"}]
    rows = [*bad, *[{}] * 600, {"animal": "snake"}]
    records = in_order(batch(vm, PROGRAM, rows, max_tokens=2))
    causes = ["no value for animal"] * 3 + ["context of 40", "text or a number", "must map names"]
    for record, cause in zip(records, [*causes, "gave NaN", "could each be"], strict=False):
        assert cause in record["error"]
    assert [record["row"] for record in records] == list(range(len(rows)))
    assert [record["row"] for record in records if "text" in record] == [len(rows) - 1]


def test_a_rows_value_comes_before_params_and_params_before_the_header(toy):
    program = boolang.compile("+++\n[params]\na = 'A'\nb = 'B'\n+++\n\\(a)\\(b)\\(first_name)")
    rows = [{"First Name ": "x", "id": 7}, {"first_name": "{y|z}", "b": 5}]
    records = in_order(batch(toy, program, rows, {"b": "-"}, greedy=True, max_tokens=4))
    for record, row, text in zip(records, rows, ["A-x", "A5{y|z}"], strict=True):
        (plain,) = toy.generate(boolang.compile(boolang.escape(text)), greedy=True, max_tokens=4)
        assert (record["input"], record["token_ids"]) == (row, plain.token_ids)


def test_a_column_can_be_a_weight(toy):
    program = boolang.compile(r"a~b\:\(w)")
    good, bad = in_order(batch(toy, program, [{"w": "2"}, {"w": "1,5"}], continuation=" c"))
    assert good["scores"][0]["logprob"] == toy.score(program, [" c"], {"w": 2})[0]
    assert "is a weight" in bad["error"]


def test_scores_are_those_of_the_vm(toy):
    rows = [{"animal": "snake", "Ending": " long"}, {"animal": "owl"}]
    good, bad = in_order(batch(toy, PROGRAM, rows, score="ending", continuation=[" no"]))
    expected = toy.score(PROGRAM, [" long", " no"], {"animal": "snake"})
    assert good["scores"] == [
        {"continuation": " long", "logprob": expected[0], "tokens": 5},
        {"continuation": " no", "logprob": expected[1], "tokens": 3},
    ]
    assert bad["error"] == "no value for ending"


@pytest.mark.parametrize(
    "typed",
    [
        ["mud", "1.50"],
        ("mud", "1.50"),
        '["mud", 1.50]',
        "['mud', '1.50']",
        "mud | 1.50",
        "mud\n1.50",
    ],
)
def test_choices_are_scored_and_the_winner_is_named(toy, typed):
    (record,) = batch(toy, PROGRAM, [{"animal": "owl", "Options": typed}], choices="options")
    expected = toy.score(PROGRAM, [" mud", " 1.50"], {"animal": "owl"})
    assert [score["logprob"] for score in record["scores"]] == expected
    assert record["winner"] == ("mud" if expected[0] > expected[1] else "1.50")


@pytest.mark.parametrize("typed", ["a, b", "['a' 'b']", "[a, b]", [], [["a"]], ["a", " "], 5])
def test_a_cell_that_is_not_a_list_of_choices(toy, typed):
    (record,) = batch(toy, PROGRAM, [{"animal": "owl", "options": typed}], choices="options")
    assert "options" in record["error"]


@pytest.mark.parametrize(
    "source, options, space",
    [
        (r"\(q)", {}, " "),
        ("\\(q)\n{}", {}, ""),
        (r"\(q)", {"chat": True}, ""),
        (r"\@user \(q)", {}, ""),
        (r"\@user \(q)\@assistant", {}, ""),
        (r"\@user \(q)\@assistant It is", {}, " "),
    ],
)
def test_a_choice_gets_a_space_after_text(toy, source, options, space):
    rows = [{"q": "Why", "choices": ["a", " b"]}]
    (record,) = batch(toy, boolang.compile(source), rows, choices="choices", **options)
    assert [score["continuation"] for score in record["scores"]] == [f"{space}a", " b"]


TALK = [
    {"role": "user", "content": "Hi {a|b}"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]


@pytest.mark.parametrize(
    "source, others",
    [
        (r"\@system Be {kind~rude}", {}),
        (r"\@system Be {\(tone)~rude}", {"tone": "kind"}),
        (r"\@user {\(document) ~}\(input)", {"document": "News"}),
    ],
)
@pytest.mark.parametrize("messages", [TALK, json.dumps(TALK)])
def test_a_column_of_messages(toy, source, others, messages):
    program, options = boolang.compile(source), {"greedy": True, "max_tokens": 4}
    rows = [{"Messages": messages, **others}, {"messages": [{"content": "Hi"}], **others}]
    good, bad = in_order(batch(toy, program, rows, **options))
    assert good["text"] == toy.generate(program, others, messages=TALK, **options)[0].text
    assert bad["error"] == "message 1 has no role"
    (scored,) = batch(toy, program, [rows[0] | {"choices": ["a", "b"]}], choices="choices")
    expected = toy.score(program, ["a", "b"], others, messages=TALK)
    assert [score["logprob"] for score in scored["scores"]] == expected


def test_messages_stay_data_where_another_column_gives_the_prompt(toy):
    (expected,) = batch(toy, PROGRAM, [{"animal": "owl"}], seed=1, max_tokens=3)
    with pytest.warns(BoolangWarning, match="messages is not used, since animal"):
        (record,) = batch(toy, PROGRAM, [{"animal": "owl", "messages": TALK}], seed=1, max_tokens=3)
    assert record["text"] == expected["text"]


def test_a_rule_and_a_named_model_reach_the_scores():
    vm = boolang.VM(toy_backend(), models={"small": toy_backend(lambda t: toy_logits(t[1:]))})
    program, way = boolang.compile(r"{~\[model small]}\(animal)"), {"rule": "whole", "per": "char"}
    (record,) = batch(vm, program, animals(1), continuation=" is", **way)
    assert [record["scores"][0]["logprob"]] == vm.score(program, [" is"], record["input"], **way)


def test_a_list_of_choices_is_a_constraint(toy):
    records = batch(toy, PROGRAM, animals(8), choices=["yes", "no"], seed=0)
    assert {record["text"] for record in records} == {"yes", "no"}


def test_a_readers_surplus_cells_are_no_columns_value(toy):
    rows = csv.DictReader(["id", "1,surplus"])
    (record,) = batch(toy, boolang.compile(r"\(none)\(animal)"), rows, {"none": "a"})
    assert record["error"] == "no value for animal"


def test_each_kind_of_warning_is_given_once(toy):
    rows = [{"text": text, "next": "b"} for text in ("a ", "b ", "c", "d")]
    with pytest.warns(BoolangWarning) as caught:
        list(batch(toy, boolang.compile(r"\(text)"), rows, {"txet": ""}, score="next"))
    expected = ["does not use the parameter txet", "row 0: variant 0 ends in", "no space before"]
    for warning, text in zip(caught, expected, strict=True):
        assert text in str(warning.message)


@pytest.mark.parametrize(
    "program, rows, options, message",
    [
        ("source", [], {}, "expected a Program"),
        (boolang.compile("R&D"), [], {}, "no parameters"),
        (PROGRAM, "rows.csv", {}, "many rows"),
        (PROGRAM, {"animal": "a"}, {}, "many rows"),
        (PROGRAM, [], {"max_token": 1}, "unknown option"),
        (PROGRAM, [], {"score": "a", "temperature": 1}, "no effect on scores"),
        (PROGRAM, [], {"rule": "whole"}, "no effect on generation"),
        (PROGRAM, [], {"score": 5}, "list of texts"),
        (PROGRAM, [], {"start_token": "two"}, "must be one token"),
        (boolang.compile(r"\(a)~b\:\(w)"), [], {"params": {"w": "x"}}, "is a weight"),
    ],
)
def test_a_bad_job_is_refused_at_the_call(toy, program, rows, options, message):
    with pytest.raises(OptionError, match=message):
        batch(toy, program, rows, **options)


def test_a_fault_of_the_model_is_not_blamed_on_the_rows():
    vm = boolang.VM(toy_backend())
    vm.tokenizer.wrapped.chat_template = None
    with pytest.raises(ModelError, match="no chat template"):
        batch(vm, PROGRAM, animals(1), chat=True)


def test_a_row_that_makes_the_backend_raise_fails_alone(toy):
    def fragile(tokens):
        if ord("!") in tokens[:3]:
            raise RuntimeError("broken")
        return toy_logits(tokens)

    program, rows = boolang.compile(r"\(x)~"), [{"x": text} for text in ("a", "b!", "c")]

    def run(vm):
        records = boolang.batch(vm, program, rows, max_tokens=3, seed=0)
        return sorted(records, key=lambda record: record["row"])

    found, expected = run(boolang.VM(toy_backend(fragile))), run(toy)
    assert found[1]["error"] == "RuntimeError: broken" and found[::2] == expected[::2]


def test_a_backend_that_fails_on_everything_ends_the_job():
    def dead(tokens):
        raise RuntimeError("the device is gone")

    with pytest.raises(RuntimeError, match="gone"):
        list(boolang.batch(boolang.VM(toy_backend(dead)), boolang.compile(r"\(x)"), [{"x": "a"}]))


@pytest.mark.parametrize("source", [r"\@system S", "\\@system S\n\\@user \\(input)"])
def test_a_column_can_hold_the_users_message(toy, source):
    def text(row):
        (record,) = batch(toy, boolang.compile(source), [row], greedy=True, max_tokens=4)
        return record["text"]

    wanted = text({"messages": [{"role": "user", "content": "Hi"}]})
    assert text({"id": 7, "Message": "Hi"}) == text({"prompt": "Hi", "text": "no"}) == wanted
    with pytest.warns(BoolangWarning, match="the only column"):
        assert text({"Customer says": "Hi"}) == wanted
