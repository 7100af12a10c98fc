"""A real `boolang serve` on a loopback port, for the server's benchmarks."""

import http.client
import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Served:
    process: subprocess.Popen[str]
    port: int
    log: list[str] = field(default_factory=list)

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port)

    def call(self, path: str, body: dict[str, Any] | bytes | None = None) -> tuple[int, bytes]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(self.connect()) as connection:
            connection.request("GET" if body is None else "POST", path, data)
            response = connection.getresponse()
            return response.status, response.read()


@contextmanager
def serving(*flags: str) -> Iterator[Served]:
    command = [sys.executable, "-m", "boolang", "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            for line in process.stderr:
                if address := re.search(r"http://127\.0\.0\.1:(\d+)/", line):
                    break
                print(line, end="", file=sys.stderr)
            else:
                raise SystemExit("the server did not start")
            served = Served(process, int(address[1]))
            threading.Thread(target=served.log.extend, args=[process.stderr], daemon=True).start()
            yield served
        finally:
            process.kill()
