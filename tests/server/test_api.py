"""The official client against a running server. Each reply is compared with the VM's own."""

import json
import math
import re

import pytest

import boolang

pytest.importorskip("fastapi")
openai = pytest.importorskip("openai")

from ..models import EOS, scripted_vm  # noqa: E402
from .serving import letters, letters_vm, serving  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on completions

FILES = {
    "persona": "+++\ntemperature = 1.5\nn = 3\n+++\n\\@system Be {rude~kind}.",
    "wrapper": r"\@system Be brief.\@user Say {\(input)~} now",
    "story": r"A {snake~mammal\:\(strength)} met \(input).",
    "opening": r"{Once|Twice}:",
    "unprompted": r"\@system Be rude.~",
    "banning": '+++\nban = ["a*"]\nseed = 1\n+++\n',
    "old": '+++\ndialect = "promptarray"\n+++\na/b',
}
SHORT = {"max_tokens": 12, "seed": 5}


@pytest.fixture(scope="module")
def site():
    with serving(letters_vm(), FILES) as site:
        yield site


@pytest.fixture(scope="module")
def client(site):
    with site.client() as client:
        yield client


@pytest.fixture(scope="module")
def vm():
    return letters_vm()


def texts(vm, source, params=None, **options):
    return [c.text for c in vm.generate(boolang.compile(source), params, **SHORT | options)]


def complete(client, prompt, model="toy", **fields):
    return client.completions.create(model=model, prompt=prompt, extra_body=SHORT | fields)


def chat(client, *turns, model="toy", **fields):
    messages = [{"role": role, "content": content} for role, content in turns]
    reply = client.chat.completions.create(
        model=model, messages=messages, extra_body=SHORT | fields
    )
    return [choice.message.content for choice in reply.choices]


def test_models(client):
    assert [model.id for model in client.models.list()] == [*FILES, "toy"]
    assert client.models.retrieve("persona").owned_by == "boolang"
    with pytest.raises(openai.NotFoundError, match="this server offers persona"):
        client.models.retrieve("openai-community/gpt2")


def test_completion_with_n_seed_and_usage(client, vm):
    reply = complete(client, "Hello", n=3)
    assert [choice.text for choice in reply.choices] == texts(vm, "Hello", n=3)
    assert [(c.index, c.finish_reason) for c in reply.choices] == [(i, "length") for i in range(3)]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (6, 36, 42)
    assert (reply.object, reply.model) == ("text_completion", "toy")


def test_several_prompts_are_numbered_prompt_by_prompt(client, vm):
    reply = complete(client, ["a", "b"], n=2)
    assert [c.text for c in reply.choices] == texts(vm, "a", n=2) + texts(vm, "b", n=2)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 2, "top_p": 0.5},
        {"frequency_penalty": 2, "presence_penalty": -1, "logit_bias": {"97": 9}},
        {"choices": ["yes", "no"]},
        {"regex": "[a-c]{3}"},
        {"top_k": 2, "min_p": 0.1, "repetition_penalty": 3},
    ],
)
def test_sampling_options(client, vm, options):
    assert [complete(client, "a", **options).choices[0].text] == texts(vm, "a", **options)


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_p": 0, "temperature": 2}, {"greedy": True}),
        ({"top_k": -1, "temperature": 9}, {"top_k": 0, "temperature": 9}),
        ({"stop": ["", "zzz"]}, {}),
        ({"stop": ""}, {}),
    ],
)
def test_values_that_other_servers_take(client, vm, fields, options):
    assert [complete(client, "a", **fields).choices[0].text] == texts(vm, "a", **options)


def test_a_seed_of_minus_one_is_random_even_where_a_file_has_one(client):
    replies = (complete(client, "a", "banning", seed=-1, max_tokens=40) for _ in range(3))
    assert len({reply.choices[0].text for reply in replies}) > 1


def test_token_ids_and_twenty_prompts(client, vm):
    assert [complete(client, [EOS, 97]).choices[0].text] == texts(vm, "a")
    assert complete(client, [[97]]).usage.prompt_tokens == 1
    assert [complete(client, [65], "opening").choices[0].text] == texts(vm, "{Once|Twice}:A")
    assert "not the text's own" in complete(client, [EOS, 65], "opening").warnings[0]
    choices = complete(client, [str(i) for i in range(20)], max_tokens=2).choices
    assert (len(choices), [choices[19].text]) == (20, texts(vm, "19", max_tokens=2))


def test_response_formats(client):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "schema": schema}}
    (text,) = chat(client, ("user", "a"), response_format=wanted, max_tokens=100)
    assert json.loads(text) in ([1, 1], [1, 2], [2, 1], [2, 2])
    (text,) = chat(client, ("user", "a"), response_format={"type": "json_object"}, max_tokens=20)
    assert re.match(r'\{\s*["}]', text)


def test_a_ban_adds_to_the_files(client, vm):
    starts = [f"{letter}*" for letter in "bcdefghijklmnopqrstuvwxy"]
    choices = complete(client, "", "banning", ban=starts, n=8, temperature=9, max_tokens=1).choices
    assert {choice.text for choice in choices} == {"z"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"negative_prompt": "b", "guidance_scale": 1}, "negative_prompt is off"),
        ({"negative_system_prompt": "b", "guidance_scale": 1}, "negative_system_prompt is off"),
        ({"store": True}, "keeps nothing"),
        ({"reasoning_effort": "high"}, "has no effect"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "enable_thinking"),
    ],
)
def test_a_field_with_no_effect_gets_a_warning(site, fields, words):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, **fields}
    (warning,) = site.call("/v1/chat/completions", {"model": "toy", **body})[1]["warnings"]
    assert words in warning


def test_a_chat_with_a_model_that_has_no_template_is_told_what_a_client_can_do():
    vm, turns = letters_vm(), [{"role": "user", "content": "a"}]
    vm.tokenizer.wrapped.chat_template = None
    with serving(vm) as site:
        for route, field in (("chat/completions", "messages"), ("responses", "input")):
            status, body = site.call(f"/v1/{route}", {field: turns})
            assert (status, body["error"]["param"]) == (400, field)
            assert (
                "toy has no chat template\n  hint: use /v1/completions" in body["error"]["message"]
            )


def test_a_clients_system_message_joins_the_files(client, vm):
    found = chat(client, ("system", "S"), ("user", "A"), model="wrapper")
    assert found == texts(vm, "\\@system Be brief.\n\nS\\@user Say {A~} now")


def test_a_negative_system_prompt(client, vm):
    turns = ("developer", "S"), ("user", "A")
    for fields, source in [
        ({"negative_system_prompt": "T"}, r"\@system {S~T}\@user A"),
        (
            {"negative_system_prompt": "T", "negative_prompt": "B"},
            r"\@system S\@user A~\@system T\@user B",
        ),
        ({"negative_system_prompt": "", "guidance_scale": 2}, r"{\@system S~}\@user A"),
    ]:
        assert chat(client, *turns, **fields) == texts(vm, source)


def test_named_models_and_judges_are_those_that_the_server_bound():
    def judge(texts, label):
        return [0.9 if text.endswith(label) else 0.01 for text in texts]

    models = {"small": letters_vm(lambda tokens: letters(tokens[-1:])).backend, "mood": judge}
    vm = boolang.VM(letters_vm().backend, models=models)
    with serving(vm, {"contrastive": r"{~\[model small]}"}) as site, site.client() as client:
        found = complete(client, "a", "contrastive").choices[0].text
        assert [found] == texts(vm, r"{~\[model small]}a") != texts(vm, "a")
        judged = r"a&\[judge mood e]\:9"
        assert [complete(client, judged, boolang=True).choices[0].text] == texts(vm, judged)
        for source, words in [
            (r"a~\[model other]", "--with other=MODEL"),
            ('+++\n[models]\nother = "./x"\n+++\na~\\[model other]', "--with other=MODEL"),
            (r"a~\[model mood]", "is a judge here"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words):
                complete(client, source, boolang=True)


def test_stop(client, vm):
    (whole,) = texts(vm, "Hello")
    (choice,) = complete(client, "Hello", stop=whole[5:8]).choices
    assert (choice.text, choice.finish_reason) == (whole[:5], "stop")


def test_streamed_completion(client, vm):
    *chunks, last = client.completions.create(
        model="toy", prompt="Hi", n=2, stream=True, stream_options={"include_usage": True}, **SHORT
    )
    for index, text in enumerate(texts(vm, "Hi", n=2)):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert [choice.text for choice in own] == list(text)
        assert [choice.finish_reason for choice in own] == [None] * 11 + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 24)


def test_the_client_assembles_a_streamed_chat(client, vm):
    messages = [{"role": "user", "content": "Hi"}]
    with client.chat.completions.stream(
        model="toy", messages=messages, n=2, logprobs=True, **SHORT
    ) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [choice.message.content for choice in choices] == texts(vm, r"\@user Hi", n=2)
    assert [choice.message.role for choice in choices] == ["assistant"] * 2
    assert (
        "".join(entry.token for entry in choices[1].logprobs.content) == choices[1].message.content
    )


def test_logprobs_are_the_programs(client, vm):
    (choice,) = complete(client, "a~b", boolang=True, logprobs=3).choices
    program, found = boolang.compile("a~b"), choice.logprobs
    assert (found.tokens, found.text_offset) == (list(choice.text), list(range(12)))
    assert sum(found.token_logprobs) == pytest.approx(vm.score(program, [choice.text])[0], abs=1e-3)
    top = vm.logprobs(program).topk(3)
    for token, logprob in zip(top.indices.tolist(), top.values.tolist(), strict=True):
        assert found.top_logprobs[0][chr(token)] == pytest.approx(logprob, abs=1e-5)


def test_chat_logprobs_with_eos_broken_characters_and_impossible_tokens():
    vm = scripted_vm("aé")
    script = vm.backend.function

    def only_the_script(tokens):
        logits = script(_reply(tokens))
        return logits.masked_fill(logits < 1, -math.inf)

    vm.backend.function = only_the_script
    with serving(vm) as site, site.client() as client:
        reply = client.chat.completions.create(
            model="toy", messages=[{"role": "user", "content": "x"}], logprobs=True, top_logprobs=2
        )
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("aé", "stop")
    assert [entry.bytes for entry in choice.logprobs.content] == [[97], [0xC3], [0xA9]]
    assert [entry.logprob for entry in choice.logprobs.content[0].top_logprobs] == [0, -9999]
    assert reply.usage.completion_tokens == 4


def _reply(tokens):
    """The newline that opens the assistant's turn, and what follows it."""
    return tokens[len(tokens) - tokens[::-1].index(ord("\n")) - 1 :]


def test_a_chat_without_a_length_runs_to_the_end_of_the_context():
    with serving(letters_vm(context_length=150)) as site, site.client() as client:
        reply = client.chat.completions.create(
            model="toy", messages=[{"role": "user", "content": "Hi"}]
        )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (150, "length")


def test_text_is_literal_and_special_tokens_stay_text():
    seen = []
    text = '+++\n{"a": 1}|b~\\(c) \\@user <|end|><|im_end|>\n'
    with serving(letters_vm(lambda t: seen.append(t) or letters(t))) as site, site.client() as api:
        complete(api, text, max_tokens=1, negative_prompt=f"not {text}")
        chat(api, ("user", text), max_tokens=1)
    assert seen[:2] == [[EOS, *text.encode()], [EOS, *f"not {text}".encode()]]
    assert seen[2] == [257, *f"user\n{text}".encode(), 258, 10, 257, *b"assistant\n"]


def test_source_with_params_a_header_and_warnings(client, vm):
    source = '+++\nmodel = "toy"\nn = 2\n[params]\nx = "p"\n+++\n\\(x){a~b\\:\\(w)}\\(y)'
    params = {"w": 2.5, "y": "{ "}
    reply = complete(client, source, boolang=True, params=params)
    with pytest.warns(boolang.BoolangWarning):
        assert [choice.text for choice in reply.choices] == texts(vm, source, params)
    assert "ends in a space" in reply.warnings[0]


def test_a_temperature_overrides_a_greedy_header(client, vm):
    reply = complete(client, "+++\ngreedy = true\n+++\na", boolang=True, temperature=2)
    assert [reply.choices[0].text] == texts(vm, "a", temperature=2)


def test_an_operator_reaches_no_further_than_its_message(client, vm):
    turns = ("system", "rude~kind\\# why"), ("user", r"Hi \(name)")
    assert chat(client, *turns, boolang=True, params={"name": "Al"}) == texts(
        vm, r"\@system {rude~kind}\@user Hi Al"
    )


@pytest.mark.parametrize(
    ("model", "fields", "source"),
    [
        ("toy", {"negative_prompt": "B"}, "A~B"),
        ("toy", {"negative_prompt": "B", "guidance_scale": 3.5}, r"A~B\:2.5"),
        ("toy", {"negative_prompt": "B", "guidance_scale": 1}, "A"),
        ("toy", {"negative_prompt": ""}, "A"),
        ("toy", {"guidance_scale": 4}, r"A~\:3"),
        ("story", {"params": {"strength": 3}}, r"A {snake~mammal\:3} met A."),
        ("story:strength=3", {}, r"A {snake~mammal\:3} met A."),
        ("story:strength=9", {"params": {"strength": 3}}, r"A {snake~mammal\:3} met A."),
        ("toy", {"negative_prompt": "B", "guidance_scale": 0.25}, r"A\:0.25&B\:0.75"),
        ("toy", {"negative_prompt": "B", "guidance_scale": 0}, "B"),
        ("opening", {}, "{Once|Twice}:A"),
        ("opening", {"negative_prompt": "B"}, "{Once|Twice}:{A~B}"),
        ("wrapper", {}, r"\@system Be brief.\@user Say {A~} now"),
        ("persona", {}, "+++\ntemperature = 1.5\n+++\n\\@system Be {rude~kind}.\\@user A"),
    ],
)
def test_what_a_prompt_becomes(client, vm, model, fields, source):
    choices = complete(client, "A", model, max_tokens=40, **fields).choices
    assert [choice.text for choice in choices] == texts(vm, source, max_tokens=40)


HISTORY = r"\@user Q\@assistant R"


@pytest.mark.parametrize(
    ("model", "fields", "source"),
    [
        ("toy", {}, rf"{HISTORY}\@user A"),
        ("toy", {"negative_prompt": "B", "guidance_scale": 3}, rf"{HISTORY}\@user {{A~B\:2}}"),
        (
            "toy",
            {"negative_messages": [{"role": "user", "content": "B"}]},
            rf"{HISTORY}\@user A~\@user B",
        ),
        ("persona", {"temperature": 0.7}, rf"\@system Be {{rude~kind}}.{HISTORY}\@user A"),
        ("unprompted", {}, rf"{{\@system Be rude.~}}{HISTORY}\@user A"),
        ("wrapper", {}, rf"\@system Be brief.{HISTORY}\@user Say {{A~}} now"),
        ("story", {"params": {"strength": 1}}, rf"{HISTORY}\@user A {{snake~mammal}} met A."),
    ],
)
def test_what_messages_become(client, vm, model, fields, source):
    turns = ("user", "Q"), ("assistant", "R"), ("user", "A")
    found = chat(client, *turns, model=model, max_tokens=40, **fields)
    assert found == texts(vm, source, max_tokens=40)


def test_what_chat_applications_send_by_default(client, vm):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    earlier = {"role": "assistant", "content": "c", "refusal": None, "annotations": []}
    reply = client.chat.completions.create(
        model="toy",
        messages=[
            {"role": "developer", "content": "d"},
            earlier,
            {"role": "user", "content": parts, "name": "Al"},
        ],
        max_completion_tokens=12,
        seed=5,
        frequency_penalty=0,
        presence_penalty=0.0,
        logit_bias={},
        stop=[],
        top_p=None,
        tools=[],
        user="someone",
        response_format={"type": "text"},
        stream_options={"include_usage": True},
    )
    assert [reply.choices[0].message.content] == texts(vm, "\\@system d\\@assistant c\\@user a\nb")


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"best_of": 2}, "best_of", "not supported, except as 1"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        ({"banned_strings": ["a"] * 1001}, "banned_strings", "entries in banned_strings"),
        ({"regex": "("}, "regex", "regex cannot be used"),
        (
            {"regex": "a", "response_format": {"type": "json_object"}},
            "response_format",
            "one const",
        ),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
        ({"model": "story:strenght=2"}, "model", "did you mean strength"),
        ({"tools": [{"type": "function"}]}, "tools", "not supported"),
        ({"temprature": 1}, "temprature", "did you mean temperature"),
        ({"trust_remote_code": True}, "trust_remote_code", "not supported"),
        ({"stream_options": {"pace": 1}}, "stream_options.pace", "not supported"),
        ({"top_p": 2}, "top_p", "top_p must be a number above 0"),
        ({"temperature": math.nan}, "temperature", "must be a number"),
        ({"n": "2"}, "n", "valid integer"),
        ({"prompt": None}, "prompt", "prompt is required"),
        ({"prompt": [1, "a"]}, "prompt[0]", "a string, or token ids"),
        ({"prompt": [[1], [259]]}, "prompt[1]", "from 0 to 258"),
        ({"prompt": "\ud800"}, None, "not UTF-8"),
        ({"guidance_scale": -1}, "guidance_scale", "greater than or equal to 0"),
        ({"guidance_scale": math.nan}, "guidance_scale", "not valid"),
        ({"params": {"x": "y"}}, "params", '"boolang": true'),
        ({"model": "story"}, "params", "no value for strength"),
        ({"model": "story", "params": {"strength": "very"}}, None, "is a weight"),
        ({"model": "story", "boolang": True}, "boolang", "takes plain text"),
        ({"model": "old", "negative_prompt": "b"}, "negative_prompt", "no weights"),
        ({"boolang": True, "negative_prompt": "b"}, "negative_prompt", "write A~B"),
        ({"boolang": True, "prompt": ["a", "b"]}, "prompt", "one prompt"),
        ({"boolang": True, "prompt": "a{b"}, "prompt", "prompt:1:2: this { is never closed"),
        ({"boolang": True, "prompt": '+++\nmodel = "./x"\n+++\n'}, "prompt", "server runs toy"),
    ],
)
def test_a_completion_is_refused_by_name(site, fields, param, words):
    status, body = site.call("/v1/completions", {"model": "toy", "prompt": "a", **fields})
    assert (status, body["error"]["param"]) == (400, param)
    assert words in body["error"]["message"]


USER = {"role": "user", "content": "a"}
SYSTEM = {"role": "system", "content": "a"}


@pytest.mark.parametrize(
    ("messages", "fields", "param"),
    [
        ([], {}, "messages"),
        (["a"], {}, "messages[0]"),
        ([USER, {"role": "robot", "content": "a"}], {}, "messages[1].role"),
        ([{"role": "user"}], {}, "messages[0].content"),
        ([{**USER, "name": "Al"}], {"boolang": True}, "messages[0]"),
        ([{**USER, "content": [{"type": "image_url"}]}], {}, "messages[0].content[0].type"),
        ([{**USER, "images": ["a"]}], {}, "messages[0].images"),
        ([USER], {"continue_final_message": True}, "continue_final_message"),
        ([USER], {"add_generation_prompt": False}, "add_generation_prompt"),
        ([USER], {"top_logprobs": 2}, "top_logprobs"),
        ([USER], {"max_completion_tokens": -1}, "max_completion_tokens"),
        ([SYSTEM], {"model": "wrapper"}, "messages"),
        ([SYSTEM], {"negative_prompt": "b"}, "negative_prompt"),
        ([USER], {"negative_prompt": "b", "negative_messages": [USER]}, "negative_prompt"),
        ([USER, {**USER, "content": "a}{b"}], {"boolang": True}, "messages[1].content"),
        ([{**USER, "content": "+++\nn = 2\n+++\n"}], {"boolang": True}, "messages[0].content"),
    ],
)
def test_a_chat_is_refused_by_name(client, messages, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="toy", messages=messages, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b"9" * 5000])
def test_a_body_that_is_no_json_object(site, body):
    status, reply = site.call("/v1/completions", body)
    assert (status, set(reply["error"])) == (400, {"message", "type", "param", "code"})


def test_a_request_cannot_name_a_model_to_load(site, tmp_path):
    status, body = site.call("/v1/completions", {"model": str(tmp_path), "prompt": "a"})
    assert (status, body["error"]["code"]) == (404, "model_not_found")


def test_unknown_routes_and_methods_have_the_error_shape(site):
    assert site.call("/v1/embeddings", {})[0] == 404
    assert site.call("/static/..%2Fapp.py")[0] == 404
    status, body = site.call("/v1/completions")
    assert (status, "POST /v1/completions" in body["error"]["message"]) == (405, True)
