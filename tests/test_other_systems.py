"""Windows and macOS, where a mock can stand for what they do differently."""

import io
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import click
import psutil
import pytest
import torch

import boolang
from boolang import BoolangError, ModelError
from boolang.backends import memory
from boolang.backends.gguf.hub import is_hub_name
from boolang.cli import chat, inputs, main, serve, windows
from boolang.common import files

from .paths import ROOT


class _Windows:
    """`sys` as one module sees it. Libraries would fail if they saw it so too."""

    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)


def test_a_program_is_not_expanded_as_a_shell_would(monkeypatch, capsys):
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setenv("COST", "expanded")
    monkeypatch.setattr(sys, "argv", ["boolang", "disasm", "-e", "It is $COST"])
    main.main(prog_name="boolang", standalone_mode=False)
    assert "It is $COST" in capsys.readouterr().out


def test_a_list_of_files_is_expanded(cli, tmp_path, monkeypatch):
    for name in ("a.bool", "[a].bool", "._a.bool"):
        (tmp_path / name).write_text("\0" if name.startswith(".") else "a|b")
    assert "2 files, 0 errors" in cli("check", tmp_path).stderr
    monkeypatch.setattr(windows, "sys", _Windows())
    assert "2 files, 0 errors" in cli("check", tmp_path / "*.bool").stderr
    literal = [str(tmp_path / "[a].bool"), "none*"]
    assert windows.expand_patterns(None, None, literal) == tuple(literal)


def test_redirected_text_is_utf8_unless_python_is_told_otherwise():
    code = """if True:
        import sys
        from boolang.cli import output, windows
        sys.stdout.reconfigure(encoding="cp1252")
        windows.mend_streams()
        output.echo("\\xe9\\u86c7", end="")
    """
    for setting, expected in (("", "é蛇".encode()), ("cp1252", b"\xe9\\u86c7")):
        environment = os.environ | {"PYTHONIOENCODING": setting}
        command = [sys.executable, "-c", code]
        assert subprocess.check_output(command, env=environment, cwd=ROOT) == expected


@pytest.mark.skipif(not hasattr(os, "eventfd"), reason="needs a file that fails with EINVAL")
def test_an_invalid_write_is_a_pipe_whose_reader_has_left():
    with windows._Redirected(os.eventfd(0), "w") as stream, pytest.raises(BrokenPipeError):
        stream.write(b"a")


def test_rows_come_from_a_pipe_that_claims_to_seek(tiny, monkeypatch, capsys):
    class Pipe(io.BufferedReader):
        def seekable(self):
            return True

        def seek(self, *place):
            return 0

        tell = seek

    reader, writer = os.pipe()
    os.write(writer, b"input\none\ntwo\n")
    os.close(writer)
    with Pipe(io.FileIO(reader)) as pipe:
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
        arguments = ["batch", "-e", r"\(input)", "-", "-m", tiny, "--max-tokens", "1"]
        main.main(arguments, standalone_mode=False)
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_a_typed_chat_into_a_file_needs_no_console(cli, tiny, monkeypatch):
    typed = _Windows()
    typed.stdin = SimpleNamespace(isatty=lambda: True, buffer=io.BytesIO(b"Hi\r\n/exit\r\n"))
    monkeypatch.setattr(chat, "sys", typed)
    result = cli("chat", "-m", tiny, "--max-tokens", 1, "--json")
    assert "/exit leaves" in result.stderr
    assert '"turn": 1' in result.stdout


def test_a_file_that_another_program_has_open_is_kept(tmp_path, monkeypatch):
    (path := tmp_path / "table.csv").write_text("old")
    monkeypatch.setattr(Path, "replace", mock.Mock(side_effect=PermissionError(13, "Denied")))
    with pytest.raises(BoolangError, match="another program has it open"):
        files.write_file(path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("path", [r"C:\models\a.gguf", "C:/models/a.gguf", r"\\nas\a=b\c", "D:a"])
def test_a_drive_is_no_quantisation_and_no_name(path):
    assert not is_hub_name(path)
    assert inputs.assignments("--with", [f"small={path}"]) == [("small", path)]


def test_a_header_says_how_to_write_a_path_with_backslashes():
    with pytest.raises(BoolangError, match="single quotes"):
        boolang.compile('+++\nmodel = "C:\\models\\mine"\n+++\na')
    program = boolang.compile("+++\nmodel = 'C:\\models\\mine'\n+++\na")
    assert program.header.model == r"C:\models\mine"


def test_memory_is_measured_and_its_lack_explained(monkeypatch):
    monkeypatch.setattr(psutil, "swap_memory", mock.Mock(side_effect=RuntimeError("PdhAdd")))
    assert memory.free_bytes(torch.device("cpu"), swap=True) > 0
    with pytest.raises(ModelError, match="ran out of memory"), memory.explained_memory():
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes")


@pytest.mark.parametrize(
    "error, reason",
    [
        (socket.gaierror(8, "nodename nor servname provided"), "no such host"),
        (OSError(10048, "Only one usage is permitted"), "Only one usage is permitted"),
    ],
)
def test_a_failure_to_listen_is_explained_whatever_its_number(error, reason, monkeypatch):
    monkeypatch.setattr(socket.socket, "bind", mock.Mock(side_effect=error))
    with pytest.raises(BoolangError) as caught:
        serve._listen("127.0.0.1", 0)
    assert caught.value.message.endswith(f"port 0: {reason}")


def test_ctrl_break_stops_the_server(monkeypatch):
    handlers, server = {}, mock.Mock()
    monkeypatch.setattr(signal, "SIGBREAK", 21, raising=False)
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    serve._stop_on_signals(server, 1)
    handlers[21]()
    server.stop.assert_called_once()


def test_the_server_raises_a_low_limit_on_open_files(monkeypatch):
    resource = pytest.importorskip("resource")
    unlimited, calls = resource.RLIM_INFINITY, []
    monkeypatch.setattr(resource, "setrlimit", lambda kind, limits: calls.append(limits))
    for limits in ((256, unlimited), (256, 500), (1024, 4096), (unlimited, unlimited)):
        monkeypatch.setattr(resource, "getrlimit", mock.Mock(return_value=limits))
        serve._allow_open_files(800)
    assert calls == [(800, unlimited), (500, 500)]
