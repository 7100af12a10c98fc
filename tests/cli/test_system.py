"""`--system`, a tuned program's plain prompt, and outputs that name an input."""

import json
from pathlib import Path

import pytest

import boolang

from ..models import toy_backend, toy_logits
from ..runtime.tokenizer_kinds import reciting_vm
from .results import records

PROMPT = 'R&D ~50 {name} {"a": 1} C:\\new \\(x) <|im_end|>'
TUNED = "+++\nban-regex = '[a-m]'\n[params]\nsystem = 'Own.'\n[tuned]\n+++\n"
TUNED += r"\@system \(system){ Yes.~ No.}"
SHORT = ["--seed", 1, "--max-tokens", 20, "--json"]


@pytest.fixture(autouse=True)
def prompts(tmp_path, monkeypatch, use_vm):
    """What the model has read."""

    def logits(tokens):
        read.append(vm.tokenizer.decode(tokens, special=True))
        return toy_logits(tokens)

    read, vm = [], boolang.VM(toy_backend(logits))
    use_vm(vm)
    monkeypatch.chdir(tmp_path)
    Path("system.txt").write_text(PROMPT + "\n")
    Path("tuned.bool").write_text(TUNED)
    log = [{"role": "system", "content": "Old."}, {"role": "user", "content": "Hi"}]
    Path("log.json").write_text(json.dumps(log))
    return read


@pytest.mark.parametrize(
    "command, steering",
    [
        ("run --max-tokens 1", ""),
        ("explain --max-tokens 1", ""),
        ("chat --max-tokens 1", ""),
        ("run tuned.bool --max-tokens 1", " Yes."),
        ("chat tuned.bool --max-tokens 1", " Yes."),
        ("score tuned.bool a", " Yes."),
    ],
)
def test_the_file_is_the_system_message_once_and_literally(cli, prompts, command, steering):
    result = cli(*command.split(), "--system", "system.txt", "--messages", "log.json", stdin="")
    assert (result.exit_code, "warning" in result.stderr) == (0, False), result.stderr
    assert prompts[0].startswith(f"<|im_start|>system\n{PROMPT}{steering}<|im_end|>\n<|im_start|>u")


def test_chat_takes_it_for_a_program_with_no_default(cli):
    result = cli("chat", "-e", r"\@system \(system)", "--system", "system.txt", stdin="/set\n")
    assert (result.exit_code, "system = R&D" in result.stderr) == (0, True), result.stderr


def test_the_plain_reply_is_that_of_the_users_own_prompt(cli):
    (own,) = records(cli("run", "--messages", "log.json", *SHORT))
    flags = ["tuned.bool", "--messages", "log.json", "--ban", "x", *SHORT]
    (compared,) = records(cli("run", *flags, "--compare"))
    steered, plain = records(cli("chat", *flags, stdin="/plain\n"))
    assert own["text"] == compared["plain"]["text"] == plain["text"] != steered["text"]
    assert set(own["text"]) & set("abcdefghijklm")


@pytest.mark.parametrize(
    "command",
    [
        "explain tuned.bool --system in --html",
        "explain tuned.bool --ban-file in --html",
        "explain tuned.bool --ban-regex-file in --html",
        "explain tuned.bool --set-file system=in --html",
        "explain tuned.bool --model in --html",
        "explain banning.bool --html",
        "compile banning.bool -o",
        "compile in -o",
    ],
)
def test_an_output_never_replaces_a_file_that_the_command_reads(cli, prompts, command):
    Path("in").write_text("word")
    Path("link").symlink_to("in")
    Path("banning.bool").write_text("+++\nban-file = 'in'\n+++\n")
    result = cli(*command.split(), "link")
    assert (result.exit_code, "is the input" in result.stderr) == (2, True), result.stderr
    assert (Path("in").read_text(), prompts) == ("word", [])


@pytest.mark.parametrize("command", ["run", "run -n 2", "run --compare", "run --json", "explain"])
def test_a_last_reply_is_continued_and_a_finished_one_is_an_error(cli, use_vm, command):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    Path("log.json").write_text(json.dumps(turns))
    for rest, status in [(", sir", 0), ("", 2), ("\n", 2)]:
        use_vm(reciting_vm(toy_backend().tokenizer, rest.encode()))
        result = cli(*command.split(), "--messages", "log.json")
        assert (result.exit_code, "warning" in result.stderr) == (status, False), result.stderr
        assert ("already answered" in result.stderr, not result.stdout) == (bool(status),) * 2
        assert status or rest in result.stdout
