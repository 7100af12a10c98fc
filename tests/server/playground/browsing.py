"""Ways to visit the playground, and to come between it and its server."""

import socket
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress

import pytest
from playwright.sync_api import expect

from ..serving import PATIENCE, letters, letters_vm, serving

TIMEOUT = 120_000  # milliseconds: long enough for a busy machine
expect.set_options(timeout=TIMEOUT)

OWN = {"seed": 1, "max_tokens": 16}  # the page's seed, and the length that `site` allows

in_both = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)


_idle_tabs = defaultdict(list)


@contextmanager
def _tab(browser, settings):
    """A blank tab. A new one costs more than most tests, so one that ended well is used again."""
    idle = [] if settings else _idle_tabs[browser]
    page = idle.pop() if idle else browser.new_context(**settings).new_page()
    page.set_default_timeout(TIMEOUT)
    with ExitStack() as unless_kept:
        unless_kept.callback(page.context.close)
        yield page
        if not settings:
            page.evaluate("document.onvisibilitychange = null; sessionStorage.clear()")
            page.goto("about:blank")
            idle.append(page)
            unless_kept.pop_all()


@contextmanager
def visiting(browser, site, address="#source=", **settings):
    """A page, which must end with no script error and no call to anyone else."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security" in line.text and faults.append(line.text),
        "request": lambda sent: site.url in sent.url or faults.append(sent.url),
    }
    with _tab(browser, settings) as page:
        for event, listener in listeners.items():
            page.on(event, listener)
        page.goto(f"{site.url}/{address}")
        yield page
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
    assert not faults


def expect_texts(page, vm, program, params=None, **options):
    for side, own in (("plain", program.first_variant()), ("steered", program)):
        values = {name: value for name, value in (params or {}).items() if name in own.parameters}
        (completion,) = vm.generate(own, values, **OWN | options)
        expect(page.locator(f"#{side}")).to_have_text(completion.text)
    expect(page.locator("#stop")).to_be_disabled()
    assert page.inner_text("#steered") == completion.text  # as it would be copied
    expect(page.locator(".outdated:visible")).to_have_count(0)


@contextmanager
def stalling_site(**limits):
    """A server whose model stalls after three tokens of a one-letter prompt, until `site.go()`."""
    gate = threading.Event()
    vm = letters_vm(lambda tokens: (len(tokens) < 5 or gate.wait(PATIENCE)) and letters(tokens))
    with serving(vm, max_output_tokens=OWN["max_tokens"], **limits) as site:
        site.go = gate.set
        try:
            yield site
        finally:
            gate.set()


class Relay:
    """A port that passes bytes on to a site, and hangs up on everyone while it is cut."""

    def __init__(self, site):
        self.site, self._sockets = site, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.site = None
        while self._sockets:
            with self._sockets.pop() as each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if not (site := self.site):
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", site.port))
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    @staticmethod
    def _pass_on(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
