"""Any schema gives a grammar, which takes the schema's values and, if nothing is lost, no other."""

import functools
import json
import random
import re

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

pytest.importorskip("fastapi")

from boolang import OptionError  # noqa: E402
from boolang.common.json_grammar import json_rule  # noqa: E402
from boolang.runtime.constraints import Constraint  # noqa: E402
from boolang.runtime.model import Model  # noqa: E402
from boolang.server.api.tool_fields import Function  # noqa: E402
from boolang.server.schemas import enforceable  # noqa: E402
from boolang.server.tools.calling import Calling  # noqa: E402
from boolang.server.tools.syntax import learn_syntax  # noqa: E402

from ..models import EOS  # noqa: E402
from .chat_models import ChatBackend  # noqa: E402

FAMILIES = ["tags", "xml", "quoted"]


class Family:
    """A grammar for one tool, followed with no model."""

    def __init__(self, name):
        self.model = Model(ChatBackend(name))
        self.tokenizer = self.model.tokenizer
        self.syntax = learn_syntax(self.model.backend)

    def compile(self, lark):
        return Constraint.compile(lark, self.model.byte_vocabulary, [EOS], [False])

    def tool(self, parameters, strict=False):
        function = Function(name="f", parameters=parameters, strict=strict)
        tool, lost = function.for_grammar(self.syntax.notation)
        lark, _, warnings = Calling(self.syntax, [tool], "required", False, None, lost).grammar()
        return tool, self.compile(lark), [warning.message for warning in warnings]

    def written(self, arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self.tokenizer.wrapped.apply_chat_template([turn], tokenize=False)
        return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")

    def read(self, tool, text):
        (call,), rest = self.syntax.read(text, [tool])
        assert not rest
        return json.loads(call.arguments)

    def passed(self, parameters, arguments):
        """What comes back if the model writes these, or None if the grammar stops it."""
        tool, constraint, _ = self.tool(parameters)
        text = arguments if isinstance(arguments, str) else self.written(arguments)
        for token in self.tokenizer.encode(text, special=True):
            if not constraint.allowed()[token]:
                return None
            constraint.push(token)
        return self.read(tool, text) if constraint.allowed()[EOS] else None

    def at_random(self, constraint, seed):
        """A whole match, or None if it runs long. It likes the characters that end things."""
        chance, tokens = random.Random(seed), []
        while len(tokens) < 150:
            allowed = constraint.allowed()[:-1].nonzero().flatten().tolist()
            if EOS in allowed:
                return self.tokenizer.decode(tokens, special=True)
            weights = [20 if t > EOS or t in b'"]},\n<' else 32 <= t < 127 or 1e-9 for t in allowed]
            ahead = re.search(r"<[/a-z]*$", self.tokenizer.decode(tokens[-12:]))
            rest = "</parameter>".removeprefix(ahead[0]) if ahead else ""
            closing = [token for token in rest[:1].encode() if token in allowed]
            tokens += closing or chance.choices(allowed, weights)
            constraint.push(tokens[-1])
        return None


family = functools.cache(Family)


def taking(**properties):
    return {"type": "object", "properties": properties}


_KEYS = st.sampled_from(["a", "ab", "B", "type", "x-y", "a[0]", "$ref"])
_JUNK = st.sampled_from([None, True, 7, -1, 1.5, "x", [], [1], {}, {"a": 1}, float("nan")])
_NUMBERS = st.sampled_from([0, 1, -3, 10, 0.5, 2**53, 2**63, -(2**63), 2**64, 1e308, 1e-300])
_SIZES = st.sampled_from([0, 1, 2, 2**31, 2**63])
_TYPES = st.sampled_from(["string", "integer", "number", "boolean", "null", "array", "object"])
_VALUES = st.sampled_from(["a", "", "True", 1, 2.5, True, None, ["a"], {"k": [None]}])
_PATTERNS = st.sampled_from(
    [r"^(?!\.)[\w.]+$", r"\bx", "^[^[]+$", r"(a)\1", "^[ab]{2}$", "^a", "("]
)
_PLAIN = {
    "type": _TYPES | st.lists(_TYPES, max_size=3, unique=True),
    "enum": st.lists(_VALUES, max_size=3),
    "const": _VALUES,
    "required": st.lists(_KEYS, max_size=2, unique=True),
    "pattern": _PATTERNS,
    "format": st.sampled_from(["date", "int64", "uri-reference", "colour"]),
    "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/no", "other.json", "#x"]),
    "uniqueItems": st.booleans(),
    "description": st.just("A thing."),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "multipleOf"], _NUMBERS),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "maxProperties"], _SIZES),
}


def _schemas(keywords):
    """One value in ten is of no use to its keyword."""
    pairs = st.tuples(st.sampled_from(sorted(keywords)), st.integers(0, 9)).flatmap(
        lambda drawn: st.tuples(st.just(drawn[0]), _JUNK if drawn[1] == 5 else keywords[drawn[0]])
    )
    return st.lists(pairs, max_size=4).map(dict)


def _around(inner):
    tables, lists = st.dictionaries(_KEYS, inner, max_size=3), st.lists(inner, max_size=3)
    holding = {
        **dict.fromkeys(["items", "additionalProperties", "not", "if", "contains"], inner),
        **dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lists),
        **dict.fromkeys(["properties", "$defs"], tables),
        "patternProperties": st.dictionaries(_PATTERNS, inner, max_size=2),
    }
    return st.builds(lambda a, b: a | b, _schemas(_PLAIN), _schemas(holding))


_PARTS = st.recursive(_schemas(_PLAIN) | st.booleans(), _around, max_leaves=6)
SCHEMAS = _around(_PARTS) | st.builds(
    lambda parts: taking(**parts) | {"required": [*parts]},
    st.dictionaries(_KEYS, _PARTS, max_size=3),
)


def check_strict(compile_strictly, warnings):
    """It refuses by name the first thing that would be passed over."""
    if lost := re.match(r"in .*?, not enforced: ([^,]*)", "".join(warnings[:1])):
        with pytest.raises(OptionError, match=f"{re.escape(lost[1])} cannot be enforced"):
            compile_strictly()
    else:
        compile_strictly()


def check_value(value, schema):
    validator = jsonschema.Draft202012Validator
    if validator(validator.META_SCHEMA).is_valid(schema):
        validator(schema).validate(value)


@settings(max_examples=100)
@given(SCHEMAS, st.sampled_from(FAMILIES))
def test_any_parameters_give_a_grammar(schema, name):
    tool, constraint, warnings = family(name).tool(schema)
    check_strict(lambda: family(name).tool(schema, strict=True), warnings)
    if text := family(name).at_random(constraint, 0):
        arguments = family(name).read(tool, text)
        if not warnings:
            check_value(arguments, schema)


@settings(max_examples=50)
@given(SCHEMAS)
@example({"$ref": "#"})
def test_any_response_format_gives_a_grammar(schema):
    fitted, warnings = enforceable(schema, False, "it")
    check_strict(lambda: enforceable(schema, True, "it"), [each.message for each in warnings])
    tags = family("tags")
    text = tags.at_random(tags.compile(f"start: {json_rule(fitted)}"), 0)
    if text and not warnings:
        check_value(json.loads(text), schema)


TEXT, NUMBER = {"type": "string"}, {"type": "number"}
ZOD_POINT = taking(x=NUMBER, y=NUMBER) | {"additionalProperties": False}
TREE = taking(tag=TEXT, parts={"type": "array", "items": {"$ref": "#"}, "maxItems": 2})
MANY = taking(**{f"k{i:02}": NUMBER for i in range(70)})


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (taking(a=TEXT, b=NUMBER, c=TEXT) | {"required": ["b"]}, {"c": "x", "a": "y", "b": 1}),
        (taking(maxItems=NUMBER, maximum=NUMBER), {"maximum": 1, "maxItems": 2}),
        (taking(at={"type": "array", "items": ZOD_POINT}), {"at": [{"y": 1, "x": 2}, {}]}),
        (taking(a=ZOD_POINT, b={"$ref": "#/properties/a"}), {"b": {"y": 1, "x": 2}}),
        (TREE, {"parts": [{"parts": [], "tag": "b"}], "tag": "a"}),
        (taking(a=taking(x=NUMBER)), {"a": {"more": [None], "x": 1}}),
        ({"type": "object"}, {"any": "x", "thing": [1, {"b": True}]}),
        (MANY, {"k69": 1, "k03": 2}),
        (MANY | {"required": [*MANY["properties"]]}, dict.fromkeys(MANY["properties"], 0)),
        (taking(a=TEXT, b=TEXT) | {"oneOf": [{"required": [k]} for k in "ab"]}, {"b": "x"}),
        (taking(a=TEXT) | {"allOf": [taking(b=NUMBER)]}, {"b": 1, "a": "x"}),
        ({"anyOf": [taking(a=TEXT), taking(b=NUMBER)]}, {"b": 1}),
        (taking(**{"a[0]": TEXT, "xml:lang": TEXT}), {"xml:lang": "en", "a[0]": "{a:1}"}),
        (taking(on={"type": "boolean"}, n={"type": ["integer", "null"]}), {"on": True, "n": None}),
        (taking(a={"enum": ["x", False, ["y"]]}, b=TEXT), {"a": False, "b": "False"}),
        (taking(a={"enum": ["x", False, ["y"]]}), {"a": ["y"]}),
        (taking(a=TEXT | {"nullable": True}, b=TEXT), {"a": None, "b": "None"}),
        (
            taking(**dict.fromkeys("abc", {"anyOf": [TEXT, NUMBER]})),
            {"a": 4.5, "b": "07", "c": "NaN"},
        ),
        (taking(a={"anyOf": [TEXT, {"type": "integer", "minimum": 9}]}), {"a": "5"}),
        (taking(a={"anyOf": [{"not": {}}, TEXT]}), {"a": "5"}),
        (taking(a={"anyOf": [TEXT, {"type": "array"}]}, b={}), {"a": ["x"], "b": 7}),
        (taking(a={"type": "array", "items": [NUMBER, TEXT]}), {"a": [1, "x"]}),
        (
            taking(a={"patternProperties": {"(?=x)": {}}, "additionalProperties": False}),
            {"a": {"x": 1}},
        ),
    ],
)
def test_arguments_come_back_as_they_were_written(name, schema, arguments):
    assert json.dumps(family(name).passed(schema, arguments), sort_keys=True) == json.dumps(
        arguments, sort_keys=True
    )


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (taking(a=TEXT, b=TEXT) | {"required": ["a"]}, {"b": "x"}),
        (taking(a=TEXT), {"b": "x"}),
        (taking(a=ZOD_POINT), {"a": {"z": 1}}),
        (taking(a=taking(x=NUMBER)), {"a": {"x": "one"}}),
        (TREE, {"parts": [{}, {}, {}]}),
        (taking(a=TEXT, b=TEXT) | {"anyOf": [{"required": [k]} for k in "ab"]}, {}),
        (taking(a={"type": "integer", "minimum": -(2**63), "maximum": 5}), {"a": 6}),
        (taking(a={"type": "array", "items": NUMBER, "uniqueItems": True}), {"a": ["x"]}),
    ],
)
def test_the_rest_of_a_schema_still_holds(name, schema, arguments):
    assert family(name).passed(schema, arguments) is None


def test_cdata_is_unwrapped_only_where_the_template_wraps():
    assert "CDATA" in family("cdata").written({"a": "<b>"})
    assert family("cdata").passed(taking(a=TEXT), {"a": "<b>"}) == {"a": "<b>"}
    assert family("xml").passed(taking(a=TEXT), {"a": "<![CDATA[]]>"}) == {"a": "<![CDATA[]]>"}


@pytest.mark.parametrize(
    ("name", "field"),
    [
        (
            "xml",
            {
                "open_pattern": "<function=(?P<name>f)>",
                "close": "</function>",
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
            },
        ),
        (
            "quoted",
            {
                "open_pattern": "call:(?P<name>f)",
                "close": "[ID]",
                "content": "json",
                "content_args": {"unquoted_keys": True, "string_delims": [["[Q]", "[Q]"]]},
            },
        ),
    ],
)
def test_transformers_reads_a_call_alike(name, field):
    schema = taking(a={"type": "boolean"}, b=NUMBER, c=TEXT, d={"type": "array"})
    text = family(name).written({"d": [1, {"k": "v"}], "c": "7", "b": 7.5, "a": True})
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    template = {"start_anchor": "?", "fields": {"call": field | {"transform": call}}}
    tools = [Function(name="f", parameters=schema).for_template()]
    parsed = family(name).tokenizer.wrapped.parse_response(text, template, prefix="", tools=tools)
    assert family(name).passed(schema, text) == parsed["call"]["function"]["arguments"]


def test_no_argument_comes_twice():
    text = family("tags").written({"a": 1, "b": 2})
    assert family("tags").passed(taking(a=NUMBER, b=NUMBER), text) == {"a": 1, "b": 2}
    assert family("tags").passed(taking(a=NUMBER, b=NUMBER), text.replace('"b"', '"a"')) is None


def test_a_schema_too_deep_to_compile_keeps_its_outer_levels():
    deep = TEXT
    for _ in range(100):
        deep = taking(a=deep)
    assert family("tags").passed(taking(n=NUMBER, a=deep), {"n": 1}) == {"n": 1}
    assert family("tags").passed(taking(n=NUMBER, a=deep), {"n": "x"}) is None


def test_a_one_of_that_a_key_tells_apart_is_enforced():
    pets = [{"properties": {"pet": {"const": pet}}} for pet in ("cat", "dog")]
    schema = {"type": "object", "required": ["pet"], "oneOf": pets}
    assert enforceable(schema, True, "it")[1] == []


def test_a_notation_names_what_it_cannot_enforce():
    schema = taking(a=TEXT | {"pattern": "^a$", "maxLength": 3})
    assert family("tags").tool(schema, strict=True)[2] == []
    for name in ("xml", "quoted"):
        assert family(name).tool(schema, strict=True)[2][0].endswith(": maxLength, pattern")


DRAFT_7 = "http://json-schema.org/draft-07/schema#"
SEVEN = {"const": 7}


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": SEVEN}},
        {"$ref": "#it", "$defs": {"a": SEVEN | {"$anchor": "it"}}},
        {"$schema": DRAFT_7, "$ref": "#it", "definitions": {"a": SEVEN | {"$id": "#it"}}},
        {"$id": "urn:root", "$ref": "urn:root#/$defs/a", "$defs": {"a": SEVEN}},
        {"$id": "https://a.example/x/y", "$ref": "z", "$defs": {"a": SEVEN | {"$id": "/x/z"}}},
        {
            "allOf": [{"$id": "inner", "$ref": "#/$defs/a", "$defs": {"a": SEVEN}}],
            "$defs": {"a": {"const": 8}},
        },
        {"$ref": "#/$defs/a", "$defs": {"a": SEVEN, "malformed": {"properties": 1, "$id": 2}}},
    ],
)
def test_a_reference_leads_where_the_standard_says(schema):
    fitted, _ = enforceable(schema, True, "it")
    tags = family("tags")
    assert tags.at_random(tags.compile(f"start: {json_rule(fitted)}"), 0).strip() == "7"


BIG = 2**53 + 1  # the first integer that a float cannot hold


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"k": [value]}])
def test_a_large_integer_is_exact(name, wrap):
    right, wrong = wrap(BIG), wrap(BIG - 1)
    for schema in ({"const": right}, {"enum": [right, "x"]}, {"oneOf": [{"const": right}, False]}):
        assert family(name).passed(taking(a=schema), {"a": right}) == {"a": right}
        assert family(name).passed(taking(a=schema), {"a": wrong}) is None


@pytest.mark.parametrize("name", FAMILIES)
def test_a_large_bound_is_exact_or_named(name):
    schema = taking(a={"type": "integer", "minimum": BIG, "maximum": BIG + 2})
    assert family(name).passed(schema, {"a": BIG}) == {"a": BIG}
    assert family(name).tool(schema)[2] or family(name).passed(schema, {"a": BIG - 1}) is None
