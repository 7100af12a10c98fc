"""Every released name, argument, option, flag and route stays."""

from contextlib import closing
from importlib.metadata import entry_points

import pytest

import boolang

from . import surface
from .paths import GOLDEN

RELEASES = sorted(GOLDEN.glob("surface-*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_released_surface_is_still_there(release):
    today = {*surface.python_surface(), *surface.option_surface(), *surface.command_surface()}
    assert [fact for fact in release.read_text().splitlines() if fact not in today] == []


@pytest.mark.parametrize("name", ["llama.cpp", "transformers"])
def test_the_built_in_backends_are_entry_points(name):
    assert callable(entry_points(group="boolang.backends")[name].load())


def test_a_seed_gives_the_released_tokens(toy):
    program = boolang.compile("a{b|c\\:2}{d~e}&f")
    settings = [{}, {"temperature": 1.5, "top_k": 0}, {"cutoff": 0.05, "repetition_penalty": 1.3}]
    samples = [
        completion.token_ids
        for options in settings
        for completion in toy.generate(program, n=2, max_tokens=5, seed=7, **options)
    ]
    assert samples == [
        [24, 6, 223, 158, 198],
        [10, 190, 170, 219, 123],
        [24, 67, 28, 230, 163],
        [10, 190, 170, 13, 123],
        [103, 226, 233, 217, 193],
        [10, 62, 103, 86, 34],
    ]


def test_the_released_routes_answer():
    pytest.importorskip("fastapi")
    pytest.importorskip("openai")
    from .server.serving import letters_vm, serving

    read = ["/", "/health", "/metrics", "/static/main.js", "/playground/setup"]
    read += ["/v1/models", "/v1/models/toy"]
    bodies = {
        "/v1/completions": {"prompt": "a", "max_tokens": 1},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
        "/v1/responses": {"input": "a", "max_output_tokens": 1},
        "/playground/check": {"source": "a"},
        "/playground/file": {"source": "a"},
        "/playground/run": {"source": "a"},
    }
    with serving(letters_vm()) as site:
        for route, body in (dict.fromkeys(read) | bodies).items():
            with closing(site.send(route, body)) as connection:
                assert connection.getresponse().status == 200, route
