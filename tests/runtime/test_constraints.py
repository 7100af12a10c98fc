"""Whatever the program prefers, an output that ends by itself matches its constraint."""

import json
import re
import zlib

import jsonschema
import pytest
import torch

import boolang
from boolang import compile
from boolang.common.json_grammar import _integers

from ..models import EOS, VOCABULARY, scripted_vm, toy_backend
from .tokenizer_kinds import KINDS, reciting_vm

EMPTY = compile("")
SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"enum": ["café", 'say "no"', None, 1.5]},
    {"type": "string", "pattern": "^[a-c]{2,4}$"},
    {"type": "array", "items": {"type": "string", "maxLength": 2}, "minItems": 1, "maxItems": 2},
    {"anyOf": [{"type": "null"}, {"type": "string", "format": "date"}]},
    {
        "$defs": {"flag": {"type": "boolean"}},
        "type": "object",
        "properties": {"name": {"const": "a cat"}, "ok": {"$ref": "#/$defs/flag"}},
        "required": ["ok"],
        "additionalProperties": False,
    },
]


def noisy_vm(tokenizer):
    def logits(tokens):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(tokens).encode()))
        return torch.randn(tokenizer.size, generator=generator)

    return boolang.VM(boolang.FunctionBackend(logits, tokenizer))


@pytest.mark.parametrize(
    "kind", ["byte_level", "byte_fallback", "metaspace", "raw_bytes", "OwnTokenizer"]
)
def test_samples_under_a_strong_negative_validate(kind):
    vm, ended = noisy_vm(KINDS[kind]()), 0
    for seed, schema in enumerate(SCHEMAS[:2] + SCHEMAS[3:] if kind == "OwnTokenizer" else SCHEMAS):
        program = compile(r"a~b\:9" if seed % 2 else r"~b\:9")
        for sample in vm.generate(program, json_schema=schema, n=17, max_tokens=40, seed=seed):
            if sample.finish_reason == "eos":
                jsonschema.validate(json.loads(sample.text), schema)
                ended += 1
    assert ended >= 100


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "metaspace"])
@pytest.mark.parametrize("source", ["", "a cat"])
def test_choices_and_patterns_are_matched_to_the_letter(kind, source):
    vm, choices = noisy_vm(KINDS[kind]()), ["no", " no", "not", 'a "/\\" b']
    options = {"n": 30, "seed": 0, "temperature": 3}
    assert {c.text for c in vm.generate(compile(source), choices=choices, **options)} == {*choices}
    pattern = r"\w{1,2}/[0-9]( a)?"
    for sample in vm.generate(compile(source), regex=pattern, **options):
        assert sample.finish_reason == "eos" and re.fullmatch(pattern, sample.text)


def test_every_way_of_splitting_a_match_is_allowed():
    tokenizer = KINDS["byte_level"]()
    samples = noisy_vm(tokenizer).generate(
        compile("a"), choices=["the"], n=30, temperature=9, seed=0
    )
    assert {len(sample.token_ids) for sample in samples} == {1, 2, 3}


@pytest.mark.parametrize(
    "options, text, reason",
    [
        ({"regex": "[a-c]+"}, "abc", "eos"),
        ({"regex": "[a-c]+", "max_tokens": 2}, "ab", "length"),
        ({"choices": ["ab"], "max_tokens": 2}, "ab", "eos"),
        ({"choices": ["abcde"], "max_tokens": 4}, "abcd", "length"),
        ({"choices": ["abcde"]}, "abcde", "eos"),
        ({"regex": ""}, "", "eos"),
    ],
)
def test_how_a_constrained_sample_ends(options, text, reason):
    (completion,) = scripted_vm("abc").generate(EMPTY, greedy=True, **options)
    assert (completion.text, completion.finish_reason) == (text, reason)


def test_json_may_be_indented_but_whitespace_cannot_go_on():
    vm = boolang.VM(toy_backend(lambda tokens: -(torch.arange(VOCABULARY) - 10.0).abs()))
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 1}
    (completion,) = vm.generate(EMPTY, json_schema=schema, greedy=True)
    assert completion.text.startswith("[\n") and json.loads(completion.text) == [None]


def test_a_first_word_keeps_its_usual_token_where_its_space_is_dropped():
    tokenizer = KINDS["metaspace"]()
    vm = reciting_vm(tokenizer, the := tokenizer.encode("the"))
    assert vm.generate(EMPTY, choices=["the", "no"])[0] == boolang.Completion("the", the, "eos")


def test_no_special_token_stands_in_for_its_spelling():
    vm = boolang.VM(toy_backend(lambda tokens: torch.arange(float(VOCABULARY))))
    (completion,) = vm.generate(EMPTY, choices=["<|im_start|>"], greedy=True)
    assert completion.text == "<|im_start|>" and max(completion.token_ids) < EOS


def test_a_pydantic_class_stands_for_its_schema(toy):
    pydantic = pytest.importorskip("pydantic")

    class Verdict(pydantic.BaseModel, extra="forbid"):
        is_fair: bool

    (completion,) = toy.generate(compile("a~b"), json_schema=Verdict, seed=0)
    assert isinstance(Verdict.model_validate_json(completion.text).is_fair, bool)


def test_an_argument_replaces_the_headers_constraint(toy):
    program = compile('+++\nchoices = ["yes"]\n+++\na')
    assert toy.generate(program)[0].text == "yes"
    assert toy.generate(program, regex="no")[0].text == "no"


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"regex": "a("}, "regex cannot be used.*unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a{99999}{99999}" * 99999}, "larger than the limit of 1 MiB"),
        ({"choices": ["\ud800"]}, "not UTF-8"),
        ({"json_schema": {"type": "thing"}}, "json-schema cannot be used.*thing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"$ref": "file:///schema.json"}}, "schema.json"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": "{}"}, "must be a JSON schema"),
        ({"choices": ["a"], "regex": "a"}, "one constraint at a time"),
    ],
)
def test_a_bad_constraint_is_refused_with_its_cause(toy, options, cause):
    with pytest.raises(boolang.BoolangError, match=f"(?s){cause}"):
        toy.prepare(EMPTY, **options)


BIG = 2**53 + 1
NEAR_BIG = {"type": "integer", "exclusiveMinimum": BIG, "maximum": BIG + 12}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": [BIG]},
        {"const": {"a": [-(10**30) - 1, "é"]}},
        {"type": "integer", "enum": [BIG, BIG + 2, "a"]},
        NEAR_BIG,
        NEAR_BIG | {"type": ["number", "null"]},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "maximum": -(10**20)},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1, "multipleOf": 2},
        {"type": "array", "items": {"oneOf": [{"const": BIG}, NEAR_BIG]}, "maxItems": 2},
        {
            "$defs": {"id": {"const": BIG}, "flag": {"type": "boolean"}},
            "properties": {
                "a": SCHEMAS[1],
                "id": {"$ref": "#/$defs/id"},
                "b": {"$ref": "#/$defs/flag"},
            },
            "required": ["id"],
        },
    ],
)
def test_an_integer_that_no_float_holds_stays_exact(toy, schema):
    for completion in toy.generate(EMPTY, json_schema=schema, n=8, seed=0):
        jsonschema.validate(json.loads(completion.text), schema)


@pytest.mark.parametrize("low, high", [(-12, 130), (99, 101), (-1000, -990), (0, 0)])
def test_a_range_that_is_spelled_out_holds_just_its_integers(low, high):
    pattern = re.compile(_integers({"type": "integer", "minimum": low, "maximum": high})[2:-2])
    assert [n for n in range(-2000, 2000) if pattern.fullmatch(str(n))] == [*range(low, high + 1)]


@pytest.mark.parametrize(
    "schema",
    [NEAR_BIG | {"multipleOf": 2}, {"anyOf": [{"const": BIG}, {"items": {"$ref": "#"}}]}],
)
def test_where_it_cannot_the_schema_is_refused(toy, schema):
    with pytest.raises(boolang.OptionError, match="cannot be kept exact"):
        toy.generate(EMPTY, json_schema=schema)
