"""llama.cpp's converter, and the servers that the card's commands start, on free local ports."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest

_LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_CONVERT_EACH = """
import runpy, sys
script, *jobs = sys.argv[1:]
sys.path.insert(0, script.rpartition("convert_hf")[0])
for job in jobs:
    sys.argv = [script, job, "--outtype", "f32", "--outfile", job + "/theirs.gguf"]
    runpy.run_path(script, run_name="__main__")
"""


def llama_cpp_source():
    if not (folder := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name a copy of llama.cpp")
    return Path(folder)


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not on the PATH")


def convert(folders):
    """Each gets theirs.gguf. One process does them all, since it starts slowly."""
    script = llama_cpp_source() / "convert_hf_to_gguf.py"
    run([sys.executable, "-c", _CONVERT_EACH, script, *folders])


def run(command, **settings):
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", **settings)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def card_block(folder, start):
    """The code block of the card that starts so."""
    card = (folder / "README.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)\n```$", card)
    return next(block for block in blocks if block.startswith(start))


class Server:
    def __init__(self, program, home):
        require(program)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.log = home / f"{program}.log"
        self.env = os.environ | {
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_MAX_LOADED_MODELS": "1",
            "LLAMA_ARG_PORT": str(self.port),
            "LLAMA_ARG_THREADS": "1",
        }

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        url, headers = f"http://127.0.0.1:{self.port}{route}", {"Content-Type": "application/json"}
        with _LOCAL.open(urllib.request.Request(url, data, headers), timeout=300) as response:
            return json.load(response)

    @contextmanager
    def running(self, command, folder, route):
        """Once `route` answers."""
        with self.log.open("w") as log:
            streams = {"stdout": log, "stderr": log, "cwd": folder, "env": self.env}
            process = subprocess.Popen(["sh", "-c", f"exec {command}"], **streams)
        try:
            while not self._answers(route):
                assert process.poll() is None, self.log.read_text()[-3000:]
                time.sleep(0.05)
            yield self
        finally:
            process.terminate()
            process.wait()

    def _answers(self, route):
        try:
            return bool(self.ask(route))
        except OSError:
            return False
