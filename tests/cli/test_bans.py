"""Bans in each command, and the files that hold them."""

import json
import os
from pathlib import Path

import pytest

import boolang
from boolang.cli.inputs import read_ban_regexes, read_bans

from ..phrases import replying_vm
from .results import records

HEADER = '+++\nban = ["red"]\nban-regex = ["pink"]\nbacktrack = true\ngreedy = true\n+++\n'
COLOURS = "red", "pink", "blue", "green", "black"


@pytest.fixture(autouse=True)
def colours(tmp_path, monkeypatch, use_vm):
    monkeypatch.chdir(tmp_path)
    use_vm(replying_vm(*COLOURS))
    Path("p.bool").write_text(HEADER + ">")
    Path("blue.txt").write_text("blue")


def saved(text, name="f.txt"):
    Path(name).write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n").encode())
    return name


@pytest.mark.parametrize(
    "text",
    [
        ' a,  b\n\nsay "hi"\t',
        '"a, b"\n"say "hi""',
        '  "a, b",\n\n  "say \\"hi\\"" ,',
        '["a, b", "say \\"hi\\"", " "]',
        '[\n  ["a, b", 28],\n  ["say \\"hi\\"", 0.5]\n]',
    ],
)
def test_each_form_of_a_ban_file(text):
    assert read_bans(saved(text)) == ["a, b", 'say "hi"']


def test_nothing_else_in_a_line_is_special():
    lines = ["[sic]", "# no comment", '"quoted"', "a* b"]
    assert read_bans(saved("\n".join(lines))) == lines


@pytest.mark.parametrize(
    "text",
    ['["]\\s\n\\ba, b', '"["]\\s",\n"\\ba, b"', json.dumps(['["]\\s', "\\ba, b"], indent=1)],
)
def test_each_form_of_a_regex_file(text):
    assert read_ban_regexes(saved(text)) == ['["]\\s', "\\ba, b"]


@pytest.mark.parametrize(
    "text, said",
    [
        ('[["a", 1]]', "note: the numbers in f.txt are not used"),
        ('phrase\n"a"\n"b"', 'warning: the quotes in f.txt are part of its bans, since "phrase"'),
        ("phrase,count\na,1\nb,2", "warning: each line of f.txt is one ban, number and all"),
        ('"a", "b"', "warning: f.txt bans one phrase"),
    ],
)
def test_a_file_that_may_not_mean_what_it_seems_to(cli, text, said):
    result = cli("run", "p.bool", "--ban-file", saved(text))
    assert (result.stdout, result.stderr.count(said)) == ("blue\n", 1)


@pytest.mark.parametrize(
    "flag, text, words",
    [
        ("--ban-file", '["a", "b",]', "f.txt:1:1"),
        ("--ban-file", '{"a": 1}', "is JSON, but not a list"),
        ("--ban-file", '["a", ["b", "c"]]', "entry 2 of f.txt"),
        ("--ban-file", "[]", "f.txt is empty"),
        ("--ban-file", '""', "f.txt is empty"),
        ("--ban-regex-file", '["\\bcat"]', r"write \b as \\b"),
        ("--ban-regex-file", '[\n"\\scat"\n]', "not valid JSON"),
        ("--ban-regex-file", "a\n(", 'the regex "(" is not valid'),
    ],
)
def test_a_bad_file(cli, flag, text, words):
    result = cli("run", "p.bool", flag, saved(text))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--ban-file blue.txt",
        "--ban-regex-file blue.txt",
        "--ban red --ban blue",
        "--ban blue",
        "--ban black --ban-file blue.txt",
        "--ban-regex blue",
    ],
)
def test_flags_and_files_add_to_the_headers_bans(cli, flags):
    result = cli("run", "p.bool", *flags.split())
    assert (result.stdout, "warning" in result.stderr) == ("green\n", False)


def test_so_do_arguments():
    (completion,) = replying_vm(*COLOURS).generate(boolang.load("p.bool"), ban=["blue"])
    assert completion.text == "green"


def test_explain_shows_what_was_taken_back(cli):
    result = cli("explain", "p.bool", "--ban-file", "blue.txt", "--html", "page.html")
    assert result.stdout.endswith("\ngreen\n")
    assert '"red" by the ban "red"; "pink" by the ban "pink"; "blue" by' in result.stdout
    assert ">blue</del>" in Path("page.html").read_text(encoding="utf-8")


def test_batch(cli):
    Path("p.bool").write_text(HEADER + r"\(q)")
    result = cli("batch", "p.bool", "-", "--ban-file", "blue.txt", stdin='{"q": ">"}\n' * 2)
    assert [record["text"] for record in records(result)] == ["green"] * 2


def test_eval_words_counts_stems_and_keeps_each_programs_bans(cli):
    flags = ["--words", "gre*", "--ban-file", "blue.txt", "-n", 4, "--temperature", 0.01, "--json"]
    counts = records(cli("eval", "words", "p.bool", "-e", ">", *flags))
    assert [count["count"] for count in counts] == [4, 0]


def test_chat(cli, use_vm):
    vm = replying_vm(*COLOURS)
    vm.tokenizer.render_chat = lambda messages, continue_last: ">"
    use_vm(vm)
    Path("p.bool").write_text(HEADER)
    lines = f"Hi\n/set ban-regex-file={saved('gr..n')}\n/retry\n/unset ban\n/retry\n"
    result = cli("chat", "p.bool", "--ban-file", "blue.txt", "--json", stdin=lines)
    assert [record["text"] for record in records(result)] == ["green", "black", "red"]


def test_a_note_comes_once_and_after_the_line(cli, use_vm):
    use_vm(replying_vm("a| red| one", "a| blue| one"))
    output = cli("run", "-e", ">", "--ban", "red", "--greedy", "-n", 2).output
    assert output.count("note:") == 1 and "a blue one\nnote: this model keeps no" in output


def test_a_header_names_files_beside_its_own(cli):
    os.makedirs("folder/lists")
    saved('["pink"]', "folder/pink.json")
    saved("blue", "folder/lists/blue.txt")
    source = '+++\nban-file = ["pink.json", "lists/blue.txt"]\nban = "red"\n+++\n>'
    assert cli("run", saved(source, "folder/p.bool"), "--greedy").stdout == "green\n"
    bans = boolang.loads(boolang.load("folder/p.bool").dumps()).header.options["ban"]
    assert bans == ("red", "pink", "blue")


def test_a_tuned_program_keeps_the_bans_of_its_file(cli):
    os.mkdir("folder")
    saved('+++\nban-file = "blue.txt"\n+++\n\\(q)', "p.bool")
    flags = ["--try", "temperature=0,0.01", "--save", "folder/p.bool"]
    rows = "".join(f'{{"q": "{n}>", "gold": "red"}}\n' for n in range(4))
    result = cli("tune", "p.bool", "-", *flags, stdin=rows)
    assert result.exit_code == 0, result.stderr
    assert boolang.load("folder/p.bool").header.options["ban"] == ("blue",)


@pytest.mark.parametrize(
    "value, words",
    [
        ('"none.txt"', "p.bool:2:1: there is no file"),
        ('"."', "there is no file"),
        ("3", "must be a path"),
        ('"f.json"', "f.json:1:1: not valid JSON"),
    ],
)
def test_a_header_that_names_a_bad_file(cli, value, words):
    saved("words", "f.json")
    result = cli("disasm", saved(f"+++\nban-file = {value}\n+++\n", "p.bool"))
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_a_header_reads_nothing_outside_its_folder():
    os.mkdir("folder")
    os.symlink("../blue.txt", "folder/link.txt")
    for name in ("../blue.txt", os.path.abspath("blue.txt"), "link.txt"):
        with pytest.raises(boolang.CompileError, match="outside the program's folder"):
            boolang.load(saved(f"+++\nban-file = '{name}'\n+++\n", "folder/p.bool"))


def test_source_that_is_no_file_reads_none(cli):
    source = '+++\nban-file = "blue.txt"\n+++\n'
    with pytest.raises(boolang.CompileError, match="itself loaded from a file"):
        boolang.compile(source)
    assert "itself loaded from a file" in cli("disasm", "-", stdin=source).stderr
