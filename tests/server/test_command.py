import json
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("openai")

import boolang  # noqa: E402
from boolang.cli import serve  # noqa: E402
from boolang.server.app import Server  # noqa: E402

from ..models import tiny_folder  # noqa: E402
from .playground.calls import joined, run  # noqa: E402
from .serving import PATIENCE, Site  # noqa: E402

MISSING = "./no-such-model"


@pytest.mark.parametrize(
    ("files", "flags", "words"),
    [
        ({"a.bool": "a{"}, [], "a.bool:1:2: this { is never closed"),
        ({"a.bool": "a", "a.txt": "b"}, [], "both be the model a"),
        ({"a.bool": "a|b|c"}, ["--max-variants", 2], "limit of 2"),
        ({"a.bool": "+++\nmax-tokens = 5000\n+++\n"}, [], "a.bool: 5,000 tokens of output"),
        ({"a.bool": r"a~b\:\(w)"}, ["--set", "w=much"], "a.bool: the parameter w is a weight"),
        ({"a.bool": "a"}, ["--set", "w=1"], "no served file has a parameter w"),
        ({"a.bool": r"a~\[model small]"}, [], "a.bool: no model is bound to the name small"),
        ({f"{n}.bool": f'+++\n[models]\nm = "{n}"\n+++\n' for n in "ab"}, [], "m to both a and b"),
        ({"a.bool": '+++\nregex = "("\n+++\n'}, [], "regex cannot be used"),
        ({}, ["--api-key", ""], "api-key must be"),
        ({}, ["--api-key", "k", "--no-api-key"], "cannot go with a key"),
        ({}, ["--allow-host", "a b"], "allow-host takes a name"),
        ({}, ["--allow-origin", "localhost:3000"], "allow-origin takes a scheme"),
        ({}, ["--max-n", 0], "--max-n"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(cli, tmp_path, files, flags, words):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    paths = [tmp_path / name for name in files]
    result = cli("serve", *paths, *flags, "--port", 0, "--model", MISSING)
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


def test_files_must_agree_on_the_model(cli, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.bool").write_text(f'+++\nmodel = "./{name}"\n+++\n')
    result = cli("serve", *tmp_path.iterdir(), "--port", 0)
    assert (result.exit_code, "a server runs one model" in result.stderr) == (2, True)


def test_a_port_in_use(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("serve", "--port", taken.getsockname()[1], "--model", MISSING)
    assert (result.exit_code, "already in use" in result.stderr) == (2, True)


def test_a_file_that_the_model_cannot_run(cli, tmp_path, tiny):
    (tmp_path / "long.bool").write_text("a" * 300)
    result = cli("serve", tmp_path / "long.bool", "--port", 0, "--model", tiny)
    assert (result.exit_code, "long.bool: variant 0 has" in result.stderr) == (2, True)


def test_a_name_that_no_file_uses_is_loaded_at_the_start(cli, tiny):
    result = cli("serve", "--port", 0, "--model", tiny, "--with", f"small={MISSING}")
    assert (result.exit_code, "small cannot be used as a model" in result.stderr) == (2, True)


@pytest.fixture
def started(cli, tiny, monkeypatch):
    """Runs the command on loopback, with a socket that claims to be on the --host given."""
    running, run = [], Server.run

    def listen(host, port):
        class Claiming(socket.socket):
            def getsockname(self):
                return host, super().getsockname()[1]

            def __exit__(self, *details):  # the server outlives the command, and closes it
                pass

        return Claiming(fileno=socket.create_server(("127.0.0.1", port)).detach())

    def run_apart(server):
        running.append((server, threading.Thread(target=run, args=[server], daemon=True)))
        running[-1][1].start()

    def start(*flags):
        log = cli("serve", "--port", 0, "--model", tiny, *flags).stderr
        return Site(int(re.search(r"playground  http://\S+:(\d+)/", log)[1])), log

    monkeypatch.delenv("BOOLANG_API_KEY", raising=False)
    monkeypatch.setattr(serve, "_listen", listen)
    monkeypatch.setattr(serve, "_stop_on_signals", lambda *arguments: None)
    monkeypatch.setattr(serve, "_log_to_stderr", lambda *arguments: None)
    monkeypatch.setattr(Server, "run", run_apart)
    yield start
    for server, thread in running:
        server.stop()
        thread.join(PATIENCE)


def test_a_server_that_strangers_could_call_makes_a_key_and_prints_it_once(started):
    keys = set()
    for flags in ("--host=0.0.0.0", "--host=192.0.2.1", "--allow-host=*", "--allow-origin=*"):
        site, log = started(flags)
        keys.add(key := re.search(r"API key +(\w{48}) ", log)[1])
        assert log.count(key) == 1 and "0.0.0.0" not in log
        for route in ("/v1/models", "/playground/setup"):
            assert site.call(route)[0] == 401
            assert site.call(route, Authorization=f"Bearer {key}")[0] == 200
        with closing(site.send("/")) as connection:  # the page, which asks for the key
            page = connection.getresponse()
            assert (page.status, key.encode() in page.read()) == (200, False)
    assert len(keys) == 4


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ([], 200),
        (["--host=0.0.0.0", "--no-api-key"], 200),
        (["--host=0.0.0.0", "--api-key=k"], 401),
    ],
)
def test_no_key_is_made_on_loopback_or_against_the_flags(started, flags, status):
    site, log = started(*flags)
    assert (site.call("/v1/models")[0], "API key" in log) == (status, False)
    assert site.call("/v1/models", Authorization="Bearer k")[0] == 200


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--api-key=k"], 200),
        (["--no-api-key"], 403),
        (["--no-api-key", "--allow-host=proxy.example"], 200),
        (["--no-api-key", "--allow-host=*"], 200),
    ],
)
def test_off_loopback_a_key_or_the_host_check_keeps_out_a_rebound_name(started, flags, status):
    site, _ = started("--host=0.0.0.0", *flags)
    page = {"Host": "proxy.example", "Origin": "http://proxy.example", "Authorization": "Bearer k"}
    assert site.call("/v1/models", **page)[0] == status
    assert site.call("/v1/models", Host="192.0.2.1:8000", Authorization="Bearer k")[0] == 200


def test_a_download_names_all_that_repeats_its_run(started, cli, tiny, tmp_path):
    (tmp_path / "little one").symlink_to(tiny)
    site, _ = started("--dtype=int8", f"--with=small={tmp_path}/little one", f"--with=idle={tiny}")
    body = {"source": r"{~\[model small]b}a", "max_tokens": 5}
    text = site.call("/playground/file", body)[1]["text"]
    assert boolang.compile(text).header.models == {"small": "little one"}
    assert str(tmp_path) not in text and "idle" not in text
    assert site.call("/playground/file", {"source": text})[1]["text"] == text
    assert site.call("/playground/check", {"source": text})[1]["problems"] == []

    (file := tmp_path / "program.bool").write_text(text)
    flags = shlex.split(re.search("boolang run program.bool (.*)", text)[1])
    paths = {f"PATH/TO/{Path(tiny).name}": tiny, "small=PATH/TO/little one": f"small={tiny}"}
    assert flags[2:4] == ["--dtype", "int8"]
    result = cli("run", file, "--json", *(paths.get(flag, flag) for flag in flags))
    assert json.loads(result.stdout)["text"] == joined(run(site, **body), "steered", "text")


def test_the_command_serves_a_file_and_sigterm_lets_a_request_finish(tmp_path):
    model = tiny_folder(tmp_path / "tiny", max_position_embeddings=1024)
    persona = tmp_path / "persona.bool"
    header = f"+++\r\nmodel = {json.dumps(str(model))}\r\n+++\r\n"
    persona.write_bytes(f"\ufeff{header}\\@system Be {{\\(mood)~kind}}.\r\n".encode())
    command = ["-m", "boolang", "serve", persona, "--port", "0", "--set", "mood=rude"]
    command += ["--max-shutdown-seconds", str(PATIENCE)]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as server:
        try:
            site = Site(int(re.search(r"http://127.0.0.1:(\d+)/", server.stderr.readline())[1]))
            assert [card["id"] for card in site.call("/v1/models")[1]["data"]] == [
                "persona",
                "tiny",
            ]
            # EOS may end a sample early, but hardly all 16.
            body = {"model": "persona", "prompt": "Hi", "n": 16, "max_tokens": 300, "stream": True}
            with closing(site.send("/v1/completions", body)) as connection:
                response = connection.getresponse()
                server.send_signal(signal.SIGTERM)
                *events, end = response.read().decode().strip().split("\n\n")
            choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
            assert sum(choice["finish_reason"] is not None for choice in choices) == 16
            assert (end, server.wait(PATIENCE)) == ("data: [DONE]", 0)
            log = server.stderr.read()
            assert "Traceback" not in log
            assert re.search(r"POST /v1/completions 200 \S+ model=persona in=\d+ out=\d+", log)
        finally:
            server.kill()
