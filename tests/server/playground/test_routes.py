"""What the playground's routes answer, with no browser."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import boolang

from ...models import GPT2, scripted_vm, toy_backend
from ..chat_models import chat_vm
from ..serving import letters, serving
from .calls import joined, run


def messages(site, **body):
    return [each["message"] for each in site.call("/playground/check", body)[1]["problems"]]


def test_a_program_can_use_only_the_names_that_the_server_bound():
    vm = boolang.VM(toy_backend(letters), models={"small": toy_backend(letters)})
    with serving(vm) as site:
        setup = site.call("/playground/setup")[1]
        titles = [example["title"] for example in setup["examples"]]
        assert setup["names"] == ["small"] and "Two models" in titles and "Judge" not in titles
        events = run(site, source=r"{~\[model small]b}a", max_tokens=2)
        assert r"pushing away from \[model small]" in joined(events, "steered", "record")

        source = '+++\n[models]\nother = "no-such-folder"\n+++\n' + r"{~\[model other]}a"
        assert "other" in messages(site, source=source)[0]
        for route in ("run", "file"):
            status, refusal = site.call(f"/playground/{route}", {"source": source})
            assert status == 400 and "bound" in refusal["error"]["message"]


def test_a_run_warns_of_the_program_and_not_of_its_plain_text():
    vm = boolang.VM(toy_backend(letters), models={"mood": lambda texts, label: [0.5] * len(texts)})
    header = "+++\njudge-top-k = 4\nmax-tokens = 1\n+++\n"
    with serving(vm, {"file": r"a&\[judge mood GOOD]"}) as site:
        assert run(site, source=header + r"a&\[judge mood GOOD]")[0]["warnings"] == []
        (warning,) = run(site, source=header + "a&b")[0]["warnings"]
    assert warning == "judge-top-k has no effect without a judge"


def test_a_header_s_constraint_holds_both_texts(site):
    header = '+++\nchoices = ["yes", "nope"]\n+++\n'
    events = run(site, source=header + "a~b")
    assert {joined(events, side, "text") for side in ("plain", "steered")} <= {"yes", "nope"}
    assert joined(events, "steered", "ending") == "The constraint is met."
    assert "does not meet" in joined(run(site, source=header, max_tokens=1), "steered", "ending")


def test_reasoning_comes_apart_from_the_text():
    backend = scripted_vm("<think>hm</think>ok").backend
    backend.tokenizer.wrapped.chat_template = "<think>"
    with serving(boolang.VM(backend)) as site:
        events = run(site, source=r"~\[last 99]")
    assert [joined(events, "steered", field) for field in ("reasoning", "text")] == ["hm", "ok"]
    assert joined(events, "steered", "html").count("<label") == 3  # o, k and the end


@pytest.mark.parametrize(("family", "length"), [("thinking", "1024"), ("tags", "60")])
def test_a_chat_with_a_reasoning_model_has_room_for_its_answer(family, length):
    def shown(**body):
        fields = site.call("/playground/check", body)[1]["form"]["fields"]
        return next(field["value"] for field in fields if field["name"] == "max_tokens")

    with serving(chat_vm(family)) as site:
        assert shown(source="a") == "60"
        assert shown(source=r"\@user a") == length
        assert shown(source="a", messages=[{"role": "user", "content": "b"}]) == length


def test_what_has_no_effect_or_passes_a_limit_is_named(site):
    assert "n has no effect" in messages(site, source="+++\nn = 2\n+++\na")[0]
    assert "limit of 16" in messages(site, source="a", max_tokens="17")[0]
    strip = {"param": "w", "values": ["1"] * 17}
    status, refusal = site.call("/playground/run", {"source": r"a~b\:\(w)", "strip": strip})
    assert status == 400 and "values under Weights" in refusal["error"]["message"]


def test_a_download_keeps_the_headers_comments_and_spellings(site):
    header = "# Mine\nTop_K = 5  # few\nn = 2\n\n[params]\n# The topic\nt = 'a'\n"
    value = '\x1b\x7f"\\\n+++\n'
    body = {"source": f"+++\n{header}+++\n\\(t)", "top_k": "7", "params": {"t": value}}
    text = site.call("/playground/file", body)[1]["text"]
    assert "# Mine\nTop_K = 7  # few\n" in text and "# The topic" in text
    saved = boolang.compile(text).header
    assert (saved.model, saved.params) == ("toy", {"t": value})
    assert saved.options == {"top_k": 7, "n": 1, "max_tokens": 16, "seed": 1}


@pytest.mark.parametrize(
    "params",
    ["", "params.a = 1", "params = {a = 1}", "params.a = 1\ntop-k = 2\nparams.b = 1", "[tuned]"],
)
def test_a_download_has_the_values_however_the_header_writes_its_own(site, params):
    values = {"a": "x", "b": "y", "é": "z"}
    body = {"source": f"+++\n{params}\n+++\n" + r"\(a)\(b)\(é)", "params": values, "seed": 4}
    saved = boolang.compile(site.call("/playground/file", body)[1]["text"]).header
    assert (saved.model, saved.params, saved.options["seed"]) == ("toy", values, 4)


def test_a_tuned_program_is_compared_with_its_users_own_prompt(site, vm):
    (plain,) = vm.generate(boolang.compile("a"), seed=1, max_tokens=16)
    header = f"+++\nban-regex = ['{plain.text[0]}']\n[tuned]\navoid = ['x']\n+++\n"
    events = run(site, source=header + "a{b~c}")
    assert joined(events, "plain", "text") == plain.text
    assert plain.text[0] not in joined(events, "steered", "text")


def test_every_example_shows_a_difference_on_the_default_model():
    with serving(boolang.VM(GPT2, device="cpu")) as site, ThreadPoolExecutor(16) as pool:
        examples = site.call("/playground/setup")[1]["examples"]
        assert examples[0]["title"] == "But not"  # GPT-2 cannot chat
        runs = pool.map(lambda each: run(site, source=each["source"], max_tokens=4), examples)
        for example, events in zip(examples, runs, strict=True):
            plain, steered = (joined(events, side, "text") for side in ("plain", "steered"))
            assert plain != steered and steered.lstrip(" ")[:1].isalpha(), example["title"]
            assert ("<del" in joined(events, "steered", "html")) == (example["title"] == "Ban")
