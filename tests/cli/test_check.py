import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ..paths import EXAMPLES

ROOT = EXAMPLES.parent


@pytest.fixture
def check(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source, *flags):
        Path("a.bool").write_bytes(source.encode())
        return cli("check", "a.bool", *flags)

    return run


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("one\ntwo {three", "2:5: error: this { is never closed"),
        ("\ufeff+++\r\nseed = 1\r\ntop-k = = 2\r\n+++\r\na", "3:9: error: the header is not valid"),
        ("+++\nseed = 1\nstop = [\n+++\na", "4:1: error: the header is not valid"),
        ("+++\nseed = 1\nTop_P = 2\n+++\na", "3:1: error: top-p must be"),
        ("+++\nseed = 1\nregex = '('\n+++\na", "3:1: error: regex cannot be used"),
        ("+++\nseed = 1\nban_regex = ['(']\n+++\na", "3:1: error: the regex"),
        ("+++\n[json-schema]\ntype = 'thing'\n+++\na", "2:2: error: json-schema cannot be used"),
        ("+++\nban-file = 'none.txt'\n+++\na", "2:1: error: there is no file"),
        ("+++\nlabels = ['one']\n+++\na", "2:1: error: labels must be"),
        ("+++\n[params]\nw = -1\n+++\n\\(q)~b\\:\\(w)", "3:1: error: "),
        ("+++\n[params]\nww = 1\n+++\na~b\\:\\(w)", "3:1: warning: the program does not use"),
        ("+++\nseed = 1\n+++\n\\(q)~{b&c}\\:9", "4:1: warning: the expression cancels itself"),
        ("+++\nstop = 'a'\n[params]\nstop = 1\n+++\na", "4:1: warning: the program does not use"),
        ("one {a~a}", "1:7: warning: both sides"),
    ],
)
def test_a_fault_is_reported_at_its_place(check, source, found):
    result = check(source)
    assert result.stdout.startswith(f"a.bool:{found}")
    assert len(result.stdout.splitlines()) == 1
    assert result.exit_code == (2 if "error" in found else 0)
    assert check(source, "--strict").exit_code == 2


def test_every_file_of_a_folder_is_checked(cli, tmp_path):
    for name in "a.bool", "in/B.BOOL", "in/c.boolc", "in/notes.txt", ".venv/d.bool":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{")
    result = cli("check", tmp_path, tmp_path / "gone.bool")
    names = [Path(line.split(":1:")[0]).name for line in result.stdout.splitlines()]
    assert names == ["a.bool", "B.BOOL", "c.boolc", "gone.bool"]
    assert "4 files, 4 errors" in result.stderr


def test_the_examples_pass_with_no_torch():
    code = "import sys, boolang.cli as c; sys.modules['torch'] = None; c.main(sys.argv[1:])"
    done = subprocess.run(
        [sys.executable, "-c", code, "check", "--strict", EXAMPLES], capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b"")


@pytest.mark.parametrize(
    "command", [["run"], ["disasm"], ["serve"], ["eval", "words", "--words", "a"], ["batch", "x"]]
)
def test_a_table_is_no_program(cli, command):
    table = EXAMPLES / "batch.csv"
    arguments = ["batch", table, table] if "x" in command else [*command, table]
    if command == ["serve"]:
        pytest.importorskip("fastapi")
    result = cli(*arguments)
    assert (result.exit_code, "is a table, and a program goes here" in result.stderr) == (2, True)


def test_the_hook_fails_a_commit_with_a_broken_program(tmp_path):
    pytest.importorskip("pre_commit")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PRE_COMMIT_HOME": str(tmp_path / "cache")}

    def run(folder, *command):
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)

    hooks, project = tmp_path / "hooks", tmp_path / "project"
    hooks.mkdir(), project.mkdir()
    shutil.copy(ROOT / ".pre-commit-hooks.yaml", hooks)
    (project / "bot.bool").write_text("one\ntwo }")
    for folder in hooks, project:
        run(folder, "git", "init")
        run(folder, "git", "add", ".")
        run(
            folder,
            "git",
            "-c",
            "user.name=a",
            "-c",
            "user.email=a@example.com",
            "commit",
            "-m",
            "a",
        )
    done = run(
        project, sys.executable, "-m", "pre_commit", "try-repo", hooks.as_uri(), "--all-files"
    )
    assert (done.returncode, "bot.bool:2:5: error" in done.stdout) == (1, True), done
