"""Tool calls, in each way that chat templates write them."""

import json
from contextlib import ExitStack

import jsonschema
import pytest

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from transformers import AutoTokenizer  # noqa: E402

import boolang  # noqa: E402
from boolang.backends.tokenizer import TransformersTokenizer  # noqa: E402
from boolang.server.tools import syntax  # noqa: E402

from ..models import SMOL  # noqa: E402
from .chat_models import ChatBackend, chat_vm  # noqa: E402
from .serving import letters_vm, serving  # noqa: E402


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool(
    "weather",
    type="object",
    properties={
        "city": {"type": "string"},
        "days": {"type": "integer"},
        "note": {"type": ["string", "null"]},
    },
    required=["city"],
)
# Its values are few, so that a model that writes at random comes to an end.
PAINT = tool(
    "paint",
    **{"$defs": {"Colour": {"enum": ["red", "blue"]}}},
    properties={
        "colour": {"$ref": "#/$defs/Colour"},
        "coats": {"type": "integer", "minimum": 1, "maximum": 3},
        "wall": {
            "type": "object",
            "properties": {"is_wet": {"type": "boolean"}},
            "required": ["is_wet"],
            "additionalProperties": False,
        },
    },
    required=["colour", "wall"],
)
NOW = {"type": "function", "function": {"name": "now"}}
QUESTION = [{"role": "user", "content": "Is it wet?"}]
PARIS = {"city": 'Pa"r}is\n<b>', "days": 2}
_JSON = json.dumps(PARIS)
_TAGGED = f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>'
WRITTEN = {
    "tags": _TAGGED,
    "described": _TAGGED,
    "bare": f'{{"name": "weather", "parameters": {_JSON}}}',
    "special": f"[CALL]weather[ID]abc123XYZ[ARGS]{_JSON}",
    "xml": (
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{PARIS['city']}\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
    ),
    "quoted": f"[CALL]call:weather{{city:[Q]{PARIS['city']}[Q],days:2}}[ID]",
}


@pytest.fixture(scope="module")
def sites():
    with ExitStack() as stack:
        started = {}

        def site(family):
            if family not in started:
                started[family] = stack.enter_context(serving(chat_vm(family)))
            return started[family]

        yield site


def ask(site, script="", messages=QUESTION, tools=(WEATHER, NOW), **fields):
    """The choices, which must be the same whole as when the client gathers them from a stream."""
    site.backend.script = script
    request = {"model": "toy", "messages": messages, "tools": tools, "seed": 1, "max_tokens": 300}
    with site.client() as client:
        whole = client.chat.completions.create(**request | fields).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request | fields, stream=True):
            state.handle_chunk(chunk)
    assert list(map(gist, state.current_completion_snapshot.choices)) == list(map(gist, whole))
    return whole


def gist(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return choice.message.content or "", calls, choice.finish_reason


@pytest.mark.parametrize("backtrack", [False, True])
@pytest.mark.parametrize("family", WRITTEN)
def test_bans_leave_a_calls_names_and_markup_alone(sites, family, backtrack):
    names = ["weather", "city", "day", "days", "tool", "call", "name", "function", "param*", "arg*"]
    fields = {"ban": names, "backtrack": backtrack}
    (choice,) = ask(sites(family), WRITTEN[family], extra_body=fields)
    assert gist(choice) == ("", [("weather", PARIS)], "tool_calls")


@pytest.mark.parametrize("backtrack", [False, True])
def test_bans_hold_in_a_calls_values_and_in_prose(sites, backtrack):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "weather"}}\n</tool_call>'
    fields = {"extra_body": {"ban": ["weather"], "backtrack": backtrack}, "max_tokens": 70}
    (choice,) = ask(sites("tags"), call, **fields)
    assert json.dumps(gist(choice)).count("weather") == 1
    (choice,) = ask(sites("tags"), "The weather is.", **fields)
    assert gist(choice)[0].startswith("The ") and "weather" not in gist(choice)[0]


RED_OR_BLUE = {"oneOf": [{"const": "red"}, {"const": "blue"}]}


@pytest.mark.parametrize("family", WRITTEN)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (RED_OR_BLUE, "blue"),
        ({"enum": ["red", "blue"]}, "blue"),
        ({"const": "red"}, "red"),
        ({"type": "string", "pattern": "^(red|blue)$"}, "blue"),
    ],
    ids=["oneOf", "enum", "const", "pattern"],
)
def test_a_banned_value_is_written_only_if_no_other_is_allowed(sites, family, schema, value):
    if "pattern" in schema and family in ("xml", "quoted"):
        schema = {"type": "string", "enum": ["red", "blue"]}  # these enforce no pattern
    parameters = {"properties": {"red": schema}, "required": ["red"]}
    assert painted(sites(family), parameters) == {"red": value}


@pytest.mark.parametrize("family", WRITTEN)
def test_a_ban_steers_a_union_to_its_other_branch(sites, family):
    branches = [{"properties": {"red": {"const": c}}, "required": ["red"]} for c in ("red", "blue")]
    assert painted(sites(family), {"oneOf": branches}) == {"red": "blue"}


def painted(site, parameters):
    """The arguments of a model that wants to give the key red the value red, which is banned."""
    call = {"function": {"name": "paint", "arguments": {"red": "red"}}, "id": "abc123XYZ"}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    text = site.backend.tokenizer.wrapped.apply_chat_template([turn], tokenize=False)
    script = text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")
    paint = tool("paint", **parameters)
    settings = {"tools": [paint], "tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = ask(site, script, extra_body={"ban": ["red"]}, **settings)
    ((_, arguments),) = gist(choice)[1]
    return arguments


@pytest.mark.parametrize(("schema", "value"), [(RED_OR_BLUE, "blue"), ({"const": "red"}, "red")])
def test_the_same_holds_for_a_response_format(sites, schema, value):
    wanted = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    for tools in ([], [NOW]):
        settings = {"tools": tools, "tool_choice": "none", "response_format": wanted}
        (choice,) = ask(sites("tags"), '"red"', extra_body={"ban": ["red"]}, **settings)
        assert json.loads(choice.message.content) == value


@pytest.mark.parametrize("family", WRITTEN)
def test_a_call_is_read_and_goes_back_as_the_model_wrote_it(sites, family):
    site = sites(family)
    (choice,) = ask(site, WRITTEN[family])
    assert gist(choice) == ("", [("weather", PARIS)], "tool_calls")
    assert (choice.message.content, '"name": "now"' in site.backend.prompt) == (None, True)

    call_id = choice.message.tool_calls[0].id
    result = {"role": "tool", "tool_call_id": call_id, "content": "rain"}
    (choice,) = ask(site, '{"wet": 1 < 2}', [*QUESTION, choice.message, result])
    assert gist(choice) == ('{"wet": 1 < 2}', [], "stop")
    turns = f"assistant\n{WRITTEN[family]}<|im_end|>\n<|im_start|>tool weather\nrain"
    assert turns.replace("abc123XYZ", call_id) in site.backend.prompt


@pytest.mark.parametrize("family", WRITTEN)
def test_a_model_that_writes_at_random_is_held_to_tool_choice(sites, family):
    paint = {"type": "function", "function": {"name": "paint"}}
    for choice in ask(sites(family), "No.", tools=[WEATHER, PAINT], tool_choice=paint, n=2):
        text, [(name, arguments)], reason = gist(choice)
        assert (text, name, reason) == ("", "paint", "tool_calls")
        jsonschema.validate(arguments, PAINT["function"]["parameters"])
    (choice,) = ask(sites(family), tools=[NOW], tool_choice="required", parallel_tool_calls=False)
    assert gist(choice) == ("", [("now", {})], "tool_calls")


def test_prose_then_two_calls(sites):
    script = f"Let me <tool_c look.\n\n{_TAGGED}\n{_TAGGED}"
    (choice,) = ask(sites("tags"), script)
    assert gist(choice) == ("Let me <tool_c look.", [("weather", PARIS)] * 2, "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert len(gist(ask(sites("tags"), script, parallel_tool_calls=False)[0])[1]) == 1


def test_a_call_that_is_cut_off_is_left_as_text(sites):
    assert gist(ask(sites("tags"), _TAGGED, max_tokens=9)[0]) == (_TAGGED[:19], [], "length")


def test_none_and_allowed_tools_forbid_what_the_model_wants(sites):
    text, calls, _ = gist(ask(sites("tags"), _TAGGED, tool_choice="none", max_tokens=9)[0])
    assert ("<tool_call>" in text, calls) == (False, [])
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}
    (choice,) = ask(sites("tags"), _TAGGED, tool_choice=only, parallel_tool_calls=False)
    assert gist(choice)[1] == [("now", {})]


def test_with_a_response_format_the_reply_is_a_call_or_json(sites):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["wet"]}}}
    assert gist(ask(sites("tags"), "No.", response_format=wanted, seed=2)[0])[:2] in (
        ('"wet"', []),
        ("", [("now", {})]),
    )
    assert gist(ask(sites("tags"), '"wet"', response_format=wanted)[0])[0] == '"wet"'
    assert gist(ask(sites("tags"), _TAGGED, response_format=wanted)[0])[1] == [("weather", PARIS)]


UNENFORCEABLE = [
    ("pattern", {"type": "string", "pattern": r"^(?!\.)[\w.]+$"}),
    ("pattern", {"type": "string", "pattern": r"\bx"}),
    ("pattern", {"type": "string", "pattern": "^[^[]+$"}),
    ("multipleOf", {"type": "integer", "minimum": 2**63, "multipleOf": 2}),
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("format", {"type": "string", "format": "colour"}),
    ("$ref", {"$ref": "#/no"}),
    ("oneOf", {"oneOf": [{"type": "number"}, {"type": "integer"}]}),
]


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE)
@pytest.mark.parametrize("field", ["tools", "response_format"])
def test_what_cannot_be_enforced_is_named_and_refused_only_if_strict(
    sites, caplog, field, keyword, schema
):
    key = f"k{UNENFORCEABLE.index((keyword, schema))}"  # the log has each warning once

    def call(strict):
        named = {"name": "a", "strict": strict}
        given = {"type": "object", "properties": {key: schema}}
        fields = {
            "tools": [NOW, {"type": "function", "function": named | {"parameters": given}}],
            "response_format": {"type": "json_schema", "json_schema": named | {"schema": given}},
        }
        body = {"messages": QUESTION, "max_tokens": 1, field: fields[field]}
        return sites("tags").call("/v1/chat/completions", body)

    place = f"{keyword} at #/properties/{key}"
    for status, reply in (call(strict=False), call(strict=False)):
        assert (status, reply["warnings"][0].partition("not enforced: ")[2]) == (200, place)
    assert caplog.text.count(place) == 1
    status, reply = call(strict=True)
    assert (status, reply["error"]["param"]) == (400, field)
    assert f"{place} cannot be enforced" in reply["error"]["message"]


@pytest.mark.parametrize("thought", ["Hm.", "I will write <tool_call>, then </tool_call>."])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_reasoning_comes_before_a_call(sites, thought, mode):
    (choice,) = ask(sites("thinking"), f"<think>{thought}</think>\n\n{_TAGGED}", tool_choice=mode)
    assert choice.message.reasoning_content == thought
    assert gist(choice) == ("", [("weather", PARIS)], "tool_calls")


_ANY_OBJECT = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}, _ANY_OBJECT])
@pytest.mark.parametrize(
    "head",
    [
        '<|python_tag|>{"name": "now", "parameters": ',
        '{"type": "function", "name": "now", "parameters": ',
        '{"name":"now","parameters":',
    ],
)
def test_the_ways_in_which_llama_opens_a_call(sites, head, fields):
    (choice,) = ask(sites("bare"), head + "{}}", **fields)
    assert gist(choice) == ("", [("now", {})], "tool_calls")


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "none"}, _ANY_OBJECT])
@pytest.mark.parametrize("text", ['{"name": "Alice"}', '{"name": "now", "age": 3}', '{"nam": 1}'])
def test_json_that_is_no_bare_call_is_an_answer(sites, text, fields):
    assert gist(ask(sites("bare"), text, **fields)[0]) == (text, [], "stop")


def test_a_schema_that_the_template_fails_on_reaches_it_flat(sites):
    assert gist(ask(sites("fussy"), _TAGGED)[0])[1] == [("weather", PARIS)]
    note = {"type": "string", "description": '{"type": ["string", "null"]}'}
    assert f'"note": {json.dumps(note)}' in sites("fussy").backend.prompt


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_backend_knows_its_model_s_shape(kind, tiny, tmp_path):
    if kind == "gguf":
        pytest.importorskip("llama_cpp")
        pytest.importorskip("gguf")
        from ..backends.gguf.files import twin, write_gguf

        tiny = write_gguf(tmp_path / "renamed.gguf", twin())
    assert boolang.VM(tiny, device="cpu").backend._shape == (2, 32)


def test_smollm2_is_known_by_what_it_is():
    def model(shape, context, tokenizer=None):
        backend = ChatBackend("plain")
        backend._shape, backend.context_length = shape, context
        backend.tokenizer = tokenizer or backend.tokenizer
        return backend

    own = TransformersTokenizer(AutoTokenizer.from_pretrained(SMOL))  # every size has the same
    assert syntax.learn_syntax(model((24, 2048), 8192, own)).instructions
    smaller, older = model((32, 960), 8192, own), model((24, 2048), 2048, own)
    for other in (smaller, older, model((24, 2048), 8192)):
        with pytest.raises(boolang.ModelError, match="has no tools"):
            syntax.learn_syntax(other)


def test_smollm2_is_told_of_its_tools_in_the_system_message(monkeypatch):
    monkeypatch.setattr(syntax, "_is_large_smollm2", lambda backend: True)
    call = f'{{"name": "weather", "arguments": {_JSON}}}'
    script = f"<tool_call>[{call}, {call}]</tool_call>"
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    with serving(chat_vm("plain")) as site:
        (choice,) = ask(site, script, messages, model=None)
        assert gist(choice) == ("", [("weather", PARIS)] * 2, "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "4"}
        messages += [choice.message.to_dict(), result]
        site.backend.script = "Yes."
        body = {"messages": messages, "tools": [WEATHER], "negative_system_prompt": "Go on."}
        assert "warnings" not in site.call("/v1/chat/completions", body)[1]
    assert site.backend.prompt.startswith("<|im_start|>system\nBe brief.\n\nYou can call")
    assert '"name": "weather", "description"' in site.backend.prompt
    assert f"{script}<|im_end|>\n<|im_start|>tool\n4\n\nUse this result" in site.backend.prompt


@pytest.mark.parametrize(
    ("family", "fields", "param", "words"),
    [
        ("python", {}, "tools", "a form that the server cannot enforce"),
        ("tags", {"tools": [NOW, NOW]}, "tools", "same name"),
        ("tags", {"tools": [tool("a b")]}, "tools[0].function.name", "pattern"),
        ("tags", {"tools": [], "tool_choice": "required"}, "tool_choice", "no tools"),
        ("tags", {"tool_choice": {"type": "function", "name": "x"}}, "tool_choice", "are now"),
        ("tags", {"regex": "a"}, "tools", "not with choices or a regex"),
    ],
)
def test_refusals(sites, family, fields, param, words):
    body = {"messages": QUESTION, "tools": [NOW], **fields}
    status, reply = sites(family).call("/v1/chat/completions", body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert words in reply["error"]["message"]


def test_a_template_with_no_tools_refuses_them_unless_none_is_to_be_called():
    body = {"messages": QUESTION, "tools": [NOW], "max_tokens": 1}
    with serving(letters_vm()) as site:
        assert "has no tools" in site.call("/v1/chat/completions", body)[1]["error"]["message"]
        assert site.call("/v1/chat/completions", {**body, "tool_choice": "none"})[0] == 200
