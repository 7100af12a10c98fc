import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import boolang

from . import graders
from .models import GPT2, SMOL, tiny_folder, toy_backend

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # with a thread a core, xdist's workers stall each other
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers again


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOOLANG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def gpt2():
    return boolang.VM(GPT2, device="cpu")


@pytest.fixture(scope="session")
def smol():
    return boolang.VM(SMOL, device="cpu")


@pytest.fixture(scope="session")
def toy():
    """A VM on made-up logits over bytes: instant, and exact in any batch."""
    return boolang.VM(toy_backend())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random GPT-2 with a chat template, for `--model`."""
    return str(tiny_folder(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def toy_graders(monkeypatch):
    graders.stand_in(monkeypatch)


@pytest.fixture
def cli():
    """Runs the command in this process, and returns click's result."""
    from click.testing import CliRunner

    from boolang.cli import main

    def invoke(*arguments, stdin=None):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], input=stdin)

    return invoke
