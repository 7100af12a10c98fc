"""Whose options count: the caller's, the header's, a chat model's own, and then boolang's."""

import json
from dataclasses import asdict

import pytest

import boolang
from boolang.common.options import SAMPLERS, Options, resolve_options
from boolang.vm import engine_of

from ..models import byte_tokenizer, tiny_folder

GREEDY = boolang.compile("+++\ngreedy = true\n+++\nOnce")
ONCE = boolang.compile("Once")


def texts(vm, program, **options):
    return [each.text for each in vm.generate(program, n=4, seed=0, max_tokens=8, **options)]


def vm_with_config(folder, chat=True, **config):
    byte_tokenizer().save_pretrained(tiny_folder(folder))
    if not chat:
        (folder / "chat_template.jinja").unlink()
    (folder / "generation_config.json").write_text(json.dumps(config))
    return boolang.VM(folder, device="cpu")


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampling_option_turns_a_weaker_greedy_off(toy, name):
    given = {name: {"temperature": 1, "top_k": 40, "top_p": 0.99, "min_p": 0.01}[name]}
    assert texts(toy, GREEDY, **given) == texts(toy, ONCE, **given) != texts(toy, GREEDY)
    assert texts(toy, GREEDY, greedy=True, **given) == texts(toy, GREEDY)


def test_a_caller_who_gives_every_option_gets_those():
    header = {"ban": ["a"], "top_k": 3}
    wanted = resolve_options(header, {"greedy": True, "temperature": 0.3, "ban": "b"})
    assert (wanted.greedy, wanted.temperature, wanted.ban) == (True, 0.3, ("a", "b"))
    assert resolve_options({"min_p": 0.5}, header, asdict(wanted)) == wanted


def test_a_chat_models_config_is_below_the_header_and_the_caller(tmp_path, tiny):
    own = {"temperature": 1.5, "top_p": 0.5, "repetition_penalty": 1.1}
    vm = vm_with_config(tmp_path, do_sample=True, top_k=-1, min_p=7, max_new_tokens=2, **own)
    usual = boolang.VM(tiny, device="cpu")
    assert (engine_of(vm).defaults, engine_of(usual).defaults) == (own | {"top_k": 0}, {})
    own["top_k"] = 0
    assert texts(vm, ONCE) == texts(usual, ONCE, **own) != texts(usual, ONCE)
    cooler = boolang.compile("+++\ntemperature = 0.2\ntop-p = 0.6\n+++\nOnce")
    own |= {"temperature": 0.2, "top_p": 0.9}
    assert texts(vm, cooler, top_p=0.9) == texts(usual, ONCE, **own)


def test_a_config_that_does_not_sample_is_greedy_until_someone_does(tmp_path):
    vm = vm_with_config(tmp_path, do_sample=False)
    assert texts(vm, ONCE) == texts(vm, GREEDY)
    assert len(set(texts(vm, ONCE, temperature=Options.temperature))) > 1


def test_a_base_models_config_does_not_count(tmp_path):
    assert engine_of(vm_with_config(tmp_path, False, do_sample=True, top_k=2)).defaults == {}


def test_chat_shows_the_models_own_and_set_ends_greedy(cli, tmp_path):
    vm_with_config(tmp_path, do_sample=True, top_k=7)
    lines = "/set top-k=9\n/unset top-k\n/set\n"
    said = cli("chat", "--model", tmp_path, "--greedy", stdin=lines).stderr
    assert "top-k = 9\ntop-k = 7\n" in said and "greedy" not in said
