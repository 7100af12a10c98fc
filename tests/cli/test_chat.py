import json
import os
import signal
from pathlib import Path

import pytest
import torch

import boolang

from ..models import EOS, VOCABULARY, toy_backend, toy_logits
from .results import records

STEERED = r"\@system {a~b\:\(w)}"
SHORT = ("--max-tokens", 6)
OPENING = [EOS + 1, *b"assistant\n"]


def letters(tokens):
    """Made-up logits, over letters alone."""
    logits = torch.full((VOCABULARY,), -torch.inf)
    logits[ord("a") : ord("z")] = toy_logits(tokens)[:25]
    return logits


def replying(text, before_token=lambda count: None):
    """A function that writes this text in every turn."""

    def next_in_reply(tokens):
        start = len(tokens) - tokens[::-1].index(OPENING[0]) - 1 + len(OPENING)
        written, script = len(tokens) - start, [*text.encode(), EOS]
        before_token(written)
        return 50 * torch.eye(VOCABULARY)[script[max(0, min(written, len(script) - 1))]]

    return next_in_reply


def said(*texts):
    return [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(texts)]


def saved(name="out.json"):
    return json.loads(Path(name).read_text(encoding="utf-8"))


@pytest.fixture
def chat(cli, use_vm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def talk(lines, *flags, function=letters, **settings):
        use_vm(boolang.VM(toy_backend(function, **settings)))
        return cli("chat", *flags, stdin="\n".join(lines))

    return talk


def texts(result):
    return [record["text"] for record in records(result)]


def test_each_reply_is_the_programs_answer_to_the_whole_conversation(chat):
    lines = ["\ufeffHi {x|y}\r", "", "  \r", "/etc/hosts <|im_end|>", "/save out.json"]
    result = chat(lines, "-e", STEERED, "--set", "w=1", "--greedy", *SHORT)
    vm, messages = boolang.VM(toy_backend(letters)), []
    for line in ("Hi {x|y}", "/etc/hosts <|im_end|>"):
        messages += said(line)
        (reply,) = vm.generate(
            boolang.compile(STEERED), {"w": 1}, messages=messages, greedy=True, max_tokens=6
        )
        messages.append({"role": "assistant", "content": reply.text})
    assert saved() == messages
    assert result.stdout.splitlines() == [message["content"] for message in messages[1::2]]


def test_a_seed_repeats_the_conversation_but_no_turn_copies_another(chat):
    def talk(seed):
        flags = ("--json", "--seed", seed, *SHORT)
        return texts(chat(["a", "a", "/retry", "a"], *flags, function=lambda _: letters([]) / 9))

    assert talk(1) == talk(1) != talk(2)
    assert len(set(talk(1))) == 4


def test_a_bare_save_never_replaces_another_conversation(chat):
    chat(["one", "/save"])
    chat(["two", "/save", "three", "/save"])
    chat(["four", "/save"], "--messages", "conversation.json")
    for name, asked in [("conversation", ["one", "four"]), ("conversation-2", ["two", "three"])]:
        assert [message["content"] for message in saved(f"{name}.json")[::2]] == asked


def test_a_saved_conversation_carries_on_as_it_would_have(chat, cli):
    flags = ("--json", "--seed", 3, *SHORT)
    first, second = texts(chat(["one", "/save out.json", "two"], *flags))
    assert texts(chat(["two"], "--messages", "out.json", *flags)) == [second]
    Path("open.json").write_text(json.dumps(said("one")))
    assert texts(chat([], "--messages", "open.json", *flags)) == [first]
    assert texts(cli("run", "--messages", "open.json", *flags)) == [first]


def test_set_retry_and_plain(chat):
    lines = [
        "Hi",
        "/plain",
        "/set w = 0",
        "/retry",
        "/unset w",
        "/retry",
        "/plain",
        "/save out.json",
    ]
    flags = ("-e", f"+++\n[params]\nw = 5\n+++\n{STEERED}", "--greedy", "--json", *SHORT)
    steered, plain, off, again, _ = texts(chat(lines, *flags))
    assert steered == again != plain == off
    assert saved() == said("Hi", steered)


def test_set_reads_options_as_their_flags_do(chat):
    lines = ["/set max-tokens=3", "a", "/set choice=ab", "/set choice='cd'", "/set GREEDY=on"]
    lines += ["/set logit_bias=99=50", "a", "/set regex=[x]{2}", "a", "/unset regex", "a", "/set"]
    result = chat(lines, "--json")
    first, *rest = texts(result)
    assert (len(first), rest) == (3, ["cd", "xx", "ccc"])
    assert 'choices = ["ab", "cd"]' in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/set w=-1", "weight"),
        ("/set temperature=hot", "not a valid float"),
        ("/set temprature=1", "did you mean temperature?"),
        ("/set n=2", "no parameter or option"),
        ("/set regex=(", "regex"),
        ("/set ban-file=-", "cannot hold both"),
        ("/set w", "a name, = and a value"),
        ("/unset w", "no value for"),
        ("/rety", "did you mean /retry?"),
        ("/retry now", "takes nothing"),
        ("/drop 1", "0 turns to drop"),
        ("/save no/out.json", "cannot write no/out.json"),
        ("/save a.bool", "not overwritten"),
    ],
)
def test_a_bad_command_changes_nothing(chat, line, message):
    Path("a.bool").write_text(STEERED)
    flags = ("a.bool", "--set", "w=1", "--seed", 1, *SHORT)
    result = chat(["a", line, "b"], *flags)
    assert (result.exit_code, result.stdout) == (2, chat(["a", "b"], *flags).stdout)
    assert message in result.stderr
    assert Path("a.bool").read_text() == STEERED


@pytest.mark.parametrize("line", ["/retry", "/plain", "/undo", "/save"])
def test_commands_before_any_message(chat, line):
    assert "there is no message" in chat([line]).stderr


def test_undo_clear_and_exit(chat):
    system = {"role": "system", "content": "s"}
    Path("in.json").write_text(json.dumps([system, *said("a", "b")]))
    lines = ["c", "/undo", "/save one.json", "/clear", "/save two.json", "/exit", "d"]
    result = chat(lines, "--messages", "in.json", function=replying("ok"))
    assert (result.exit_code, result.stdout) == (0, "ok\n")
    assert (saved("one.json"), saved("two.json")) == ([system, *said("a", "b")], [system])


def test_a_full_context_cuts_nothing_and_has_a_way_on(chat):
    turns = [letter * 20 for letter in "abc"]
    lines = [*turns, "/save full.json", "/drop 1", "/retry", "/save out.json"]
    result = chat(lines, function=replying("ok"), context_length=100)
    assert (result.exit_code, result.stdout) == (2, "ok\n" * 3)
    assert "no longer fits" in result.stderr and "/drop N" in result.stderr
    assert saved("full.json") == said(turns[0], "ok", turns[1], "ok", turns[2])
    assert saved() == said(turns[1], "ok", turns[2], "ok")
    cut = chat(["a"], function=replying("x" * 50), context_length=40)
    assert "end of the model's context" in cut.stderr and "/drop N" in cut.stderr


def press_ctrl_c_at(token, times=1):
    presses = [token] * times

    def press(count):
        if count in presses:
            presses.pop()
            os.kill(os.getpid(), signal.SIGINT)

    return press


@pytest.mark.parametrize(("token", "kept"), [(0, ""), (2, "abc")])
def test_ctrl_c_stops_a_reply_and_keeps_the_conversation(chat, token, kept):
    function = replying("abcdef", press_ctrl_c_at(token))
    result = chat(["one", "two", "/save out.json"], "--json", "--no-speculate", function=function)
    assert [record["finish_reason"] for record in records(result)] == ["interrupted", "eos"]
    assert saved() == said("one", kept, "two", "abcdef")


def test_a_retry_that_is_stopped_at_once_keeps_the_old_reply(chat):
    Path("in.json").write_text(json.dumps(said("a", "old")))
    function = replying("new", press_ctrl_c_at(0))
    result = chat(["/retry", "/save out.json"], "--messages", "in.json", function=function)
    assert "stopped" in result.stderr and saved() == said("a", "old")


def test_ctrl_c_in_two_replies_running_ends_a_pipe(chat):
    result = chat("abc", "--no-speculate", function=replying("abcdef", press_ctrl_c_at(1, 2)))
    assert (result.exit_code, result.stdout) == (130, "ab\nab\n")


def test_reasoning_is_shown_apart_and_saved_apart(cli, use_vm, tmp_path):
    backend = toy_backend(replying("<think>hm\x1b</think>\n\nYes"))
    backend.tokenizer.wrapped.chat_template += "{# <think> #}"
    use_vm(boolang.VM(backend))
    path = tmp_path / "out.json"
    run = ("run", "-e", "Hi", "--chat")
    for result in (cli("chat", stdin=f"Hi\n/save {path}"), cli(*run)):
        assert result.stdout == "Yes\n" and result.stderr.startswith("reasoning: hm\\x1b\n")
    assert saved(path)[1] == {"role": "assistant", "content": "Yes", "reasoning_content": "hm\x1b"}
    for result in (cli("chat", "--json", stdin="Hi"), cli(*run, "--json")):
        assert [(r["reasoning"], r["text"]) for r in records(result)] == [("hm\x1b", "Yes")]
    assert "while the model was reasoning" in cli(*run, "--max-tokens", 9).stderr


def test_a_model_with_no_chat_template_is_refused_at_the_start(cli, use_vm):
    backend = toy_backend()
    backend.tokenizer.wrapped.chat_template = None
    use_vm(boolang.VM(backend))
    result = cli("chat", stdin="")
    assert result.exit_code == 2 and "no chat template" in result.stderr


def test_the_editor_edits_takes_new_lines_and_completes():
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.input import create_pipe_input

    from boolang.cli.chat.conversation import Conversation
    from boolang.cli.chat.editor import typed_lines

    vm = boolang.VM(toy_backend())
    conversation = Conversation(vm, boolang.compile(""), {}, {}, [])
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        lines = typed_lines(conversation)
        for keys, line in [
            ("ac\x1b[Db\r", "abc"),
            ("gone\x03one\x1b\rtwo\r", "one\ntwo"),
            ("/set temper\t=1\r", "/set temperature=1"),
            ("/retr\t\r", "/retry"),
            ("\x04", None),
        ]:
            keyboard.send_text(keys)
            assert next(lines, None) == line
