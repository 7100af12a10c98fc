import json
import subprocess
import sys

import pytest

import boolang
from boolang.cli.common import ModelChoice

from ..models import toy_backend
from ..paths import EXAMPLES, GOLDEN
from ..runs.test_command import wait_for_records
from .test_tune import biased, questions

SOURCE = r"{\(q)~\:\(w)}:"
LABELS = ["--continuation", "a", "--continuation", "b"]


@pytest.fixture
def loads(monkeypatch):
    vm, loaded = boolang.VM(toy_backend(biased)), []
    monkeypatch.setattr(ModelChoice, "load", lambda choice: loaded.append(vm) or vm)
    return loaded


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "rows.csv"
    rows = "".join(f"{row['q']};a|b; {row['gold'].upper()}\r\n" for row in questions(30))
    path.write_text(f"A quiz\r\nQ;Options;Gold\r\n{rows}", encoding="utf-8-sig")
    return path


@pytest.fixture
def run(cli, loads, table):
    def invoke(*flags, program=("-e", SOURCE)):
        return cli("tune", *program, table, "--choices", "options", *flags)

    return invoke


def last_line(result):
    return json.loads(result.stdout.splitlines()[-1])


def test_the_report_and_its_json(run):
    flags = ["--try", "w=0,3,9", "--try", "rule=token,Whole"]
    summary, report = last_line(run(*flags, "--json")), run(*flags)
    assert summary["best"] == {"w": 3, "rule": "token"}
    assert (summary["rows"], summary["accuracy"]) == (15, 1)
    assert summary["plain_accuracy"] < 0.6 and summary["p"] < 0.05
    assert (report.exit_code, report.stderr) == (0, "")
    for text in "*100.0%", "w=3 rule=token", '"a" -> "b"', summary["verdict"]:
        assert text in report.stdout


def test_wordings_may_hold_commas_and_line_breaks(run):
    flags = ["--try", 'cue=:,", so:"', "--try", "cue=\n:", "--set", "w=3", "--json"]
    lines = run(*flags, program=("-e", r"{\(q)~\:\(w)}\(cue)")).stdout.splitlines()
    assert [json.loads(line)["setting"]["cue"] for line in lines[:-1]] == [":", ", so:", "\n:"]


def test_a_file_cut_anywhere_carries_on_to_the_same_result(run, tmp_path, loads):
    out = tmp_path / "out.jsonl"
    flags = ["--try", "w=0,3,9", "-o", out, "--json"]
    expected, whole = last_line(run(*flags)), out.read_bytes()
    for size in 50, len(whole) // 3, len(whole) - 400:
        out.write_bytes(whole[:size])
        assert last_line(run(*flags)) == expected
        assert sorted(out.read_bytes().splitlines()) == sorted(whole.splitlines())
    loads.clear()
    assert (last_line(run(*flags)), loads) == (expected, [])
    assert (run(*flags, "--metric", "f1").exit_code, loads) == (0, [])
    for other in ["--seed", 1], ["-m", "other/model"]:
        assert "another job" in run(*flags, *other).stderr


def test_kill_9(cli, tiny, tmp_path):
    table, out = tmp_path / "rows.jsonl", tmp_path / "out.jsonl"
    table.write_text("".join(json.dumps(row) + "\n" for row in questions(200)))
    flags = ["tune", "-e", SOURCE, str(table), *LABELS, "--try", "w=0,9", "-m", tiny, "--json"]
    with subprocess.Popen([sys.executable, "-m", "boolang", *flags, "-o", out]) as process:
        wait_for_records(process, out)
        process.kill()
    begun = out.read_bytes().rpartition(b"\n")[0]
    result = cli(*flags, "-o", out)
    assert out.read_bytes().startswith(begun) and out.read_bytes() != begun + b"\n"
    assert (result.exit_code, last_line(result)) == (0, last_line(cli(*flags)))


@pytest.mark.parametrize("name", ["tune-v1.jsonl", "tune-v2.jsonl"])
def test_an_unfinished_file_is_added_to_and_its_replies_are_used(cli, loads, tmp_path, name):
    out, lines = tmp_path / "out.jsonl", (GOLDEN / name).read_bytes().splitlines(keepends=True)
    # No model would write this, so a figure that rests on it shows that it was used.
    out.write_bytes(begun := b"".join(lines[:-1]).replace(b'"answer": "a"', b'"answer": "b"', 1))
    rows = "".join(json.dumps(row) + "\n" for row in questions(4))
    flags = ["tune", "-e", SOURCE, "-", *LABELS, "--try", "w=0,3", "-o", out, "--json"]
    summary = last_line(cli(*flags, stdin=rows))
    assert out.read_bytes().startswith(begun) and len(loads) == 1
    assert (summary["best"], summary["rows"], summary["accuracy"]) == ({"w": 3}, 2, 1)
    assert summary["choosing_plain_accuracy"] == (0.5 if "v1" in name else 0)
    assert (last_line(cli(*flags, stdin=rows)), len(loads)) == (summary, 1)
    assert "a different input" in cli(*flags, stdin=rows.replace("a3", "a4")).stderr


def test_no_output_replaces_a_file_that_is_read(run, table, tmp_path, loads):
    for name in "other.bool", "text.txt":
        (tmp_path / name).write_text(r"\(q)")
    other, text = tmp_path / "other.bool", tmp_path / "text.txt"
    for flag, path in [
        *(("--against", other), ("--test", text), ("--system", text), ("--avoid-file", text)),
        *(("--ban-file", text), ("--set-file", f"w={text}"), ("--test", table)),
    ]:
        for output in "--save", "-o", "--report":
            result = run("--try", "w=1", flag, path, output, str(path).removeprefix("w="))
            assert (result.exit_code, "is the input" in result.stderr) == (2, True), (flag, output)
    assert (loads, other.read_text(), text.read_text()) == ([], r"\(q)", r"\(q)")


@pytest.mark.parametrize(
    "flags, status, reason",
    [
        (["--try", "w=0,0.1"], 0, "it has 100.0% on the held-out rows"),
        (["--try", "w=0,0.1", "--at-least", 0.9], 1, "below --at-least"),
    ],
)
def test_a_program_is_not_replaced_by_a_worse_one(run, tmp_path, flags, status, reason):
    (path := tmp_path / "mine.bool").write_text(text := f"+++\n[params]\nw = 3\n+++\n{SOURCE}")
    result = run(*flags, "--save", path, program=[path])
    assert (result.exit_code, path.read_text()) == (status, text)
    assert "stays as it is" in result.stderr and reason in result.stderr


def test_saving_changes_only_the_values(run, tmp_path):
    path = tmp_path / "prompt.bool"
    path.write_text(f'+++\n# Mine\nPer = "char"\n\n[params]\nw = 1 # strength\n+++\n{SOURCE}\n')
    tried = ["--try", "w=0,3", "--try", "per=none", "--try", "rule=whole", "-m", "a/b"]
    assert run(*tried, "--save", path, program=[path]).exit_code == 0
    header = (
        '# Mine\nmodel = "a/b"\nrule = "whole"\nlabels = "options"\n\n[params]\nw = 3 # strength'
    )
    assert path.read_text() == f"+++\n{header}\n+++\n{SOURCE}\n"


@pytest.mark.parametrize("name", ["best.bool", "best.boolc"])
def test_a_saved_program_runs_as_it_was_measured(cli, loads, table, tmp_path, name):
    source, flags = "\\(lead){\\(q)~\\:\\(w)}:\n", ["--set", "lead=", "--stop", "\n+++\n"]
    cli("tune", "-e", source, table, "--try", "w=3", *flags, "--save", tmp_path / name)
    saved = boolang.load(tmp_path / name)
    assert saved.variants({"q": "b"}) == ["b:\n", ":\n"]
    assert saved.header.options == {"greedy": True, "stop": ("\n+++\n",)}
    assert saved.header.params == {"lead": "", "w": "3"}


@pytest.mark.parametrize("tried", [["--try", "w=0,3", "--try", "per=none,char"], ["--set", "w=3"]])
def test_the_plot(run, tmp_path, tried):
    pytest.importorskip("matplotlib")
    assert run(*tried, "--plot", tmp_path / "plot.svg").exit_code == 0
    assert "accuracy, %" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--try", "w"], "a name, = and values"),
        (["--try", 'w="1'], "stray quote"),
        (["--try", "w=1", "--gold", "answer"], "no column answer"),
        (["--try", "w=1", "--gold", "answer"], "give --gold COLUMN"),
        (["--try", "w=1", "--gold", "q"], 'rows.csv, counting from 0: the gold "a0"'),
        (["--try", "w=1", "--test", "absent.csv"], "cannot read absent.csv"),
        (["--try", "w=1", "--save", "no/such/folder.bool"], "no folder"),
        (["--try", "w=1", "--save", "both", "-o", "both"], "two outputs"),
        ([], "no column w"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(run, loads, flags, message):
    result = run(*flags)
    assert (result.exit_code, loads) == (2, [])
    assert message in result.stderr


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--choice", "a", "--choice", "c"], 'the gold "b" is none of the choices'),
        (["--gold", "golds"], "did you mean gold?"),
        (["--choices", "options"], 'the row has "q" and "gold"'),
    ],
)
def test_a_row_of_jsonl_is_refused_with_the_remedy(cli, loads, flags, message):
    rows = "".join(json.dumps(row) + "\n" for row in questions(4))
    result = cli("tune", "-e", SOURCE, "-", "--try", "w=0,3", *flags, stdin=rows)
    assert (result.exit_code, loads) == (2, [])
    assert message in result.stderr


def test_a_table_before_the_program(cli, table):
    assert "The program comes first" in cli("tune", table, EXAMPLES / "batch.bool").stderr


def test_the_cookbooks_classifier_gains_on_a_real_model(cli, gpt2, monkeypatch):
    monkeypatch.setattr(ModelChoice, "load", lambda choice: gpt2)
    program = EXAMPLES / "cookbook/sentiment.bool"
    flags = ["--try", "w=1,10", "--json"]
    summary = last_line(cli("tune", program, EXAMPLES / "cookbook/reviews.csv", *flags))
    assert str(summary["best"]["w"]) == boolang.load(program).header.params["w"]
    assert (summary["plain_accuracy"], summary["accuracy"]) == (0.52, 0.8)
    assert summary["p"] < 0.01
