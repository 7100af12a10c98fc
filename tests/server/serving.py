"""A server on a loopback port of its own, and ways to call it."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

import boolang
from boolang.server.access import Access
from boolang.server.app import Server
from boolang.server.catalogue import Catalogue, load_aliases
from boolang.server.limits import Limits

from ..models import EOS, toy_backend, toy_logits

PATIENCE = 600  # seconds; only a hang takes this long


class Site:
    def __init__(self, port, backend=None):
        self.port, self.backend = port, backend
        self.url = f"http://127.0.0.1:{port}"

    def client(self, api_key="unused"):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, http_client=direct
        )

    def send(self, path, body=None, **headers):
        """The connection, with the request sent. A dict is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        return reply(self.send(path, body, **headers))

    def metric(self, name, **labels):
        with closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"boolang_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_requests(self, count):
        wait_until(lambda: self.call("/health")[1]["requests"] == count)


def reply(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


def wait_until(condition):
    for _ in range(PATIENCE * 100):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def letters(tokens):
    """Made-up logits that spell only lower-case letters, and never end."""
    logits = toy_logits(tokens)
    logits[: ord("a")] = logits[ord("z") + 1 :] = logits[EOS] - 100
    return logits


def letters_vm(function=letters, **settings):
    return boolang.VM(toy_backend(function, **settings))


@contextmanager
def listening(vm, files=None, api_key=None, hosts=(), origins=(), params=(), **limits):
    """The VM, as the model `toy`, and the sources in `files` under their names. It is not run."""
    programs = {
        name: boolang.compile(source) if isinstance(source, str) else source
        for name, source in (files or {}).items()
    }
    aliases = load_aliases(vm, vm._engine.bound, programs.values())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = Site(listener.getsockname()[1], vm.backend)
        catalogue = Catalogue("toy", programs, Limits(**limits), aliases, dict(params))
        site.server = Server(vm, catalogue, listener, Access.of(api_key, hosts, origins))
        yield site


@contextmanager
def serving(*arguments, **settings):
    with listening(*arguments, **settings) as site:
        site.thread = thread = threading.Thread(target=site.server.run, daemon=True)
        thread.start()
        try:
            yield site
        finally:
            site.server.stop()
            thread.join(PATIENCE)
