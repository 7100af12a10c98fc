import os

import pytest
from hypothesis import HealthCheck, settings

import boolang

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


def pytest_terminal_summary(terminalreporter):
    for report in _forbidden_skips(terminalreporter.config):
        terminalreporter.write_line(f"may not skip in CI: {report.nodeid}", red=True)


def pytest_sessionfinish(session):
    if _forbidden_skips(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _forbidden_skips(config):
    """CI installs every extra, so only a test that needs a GPU may skip there."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if os.environ.get("CI") and reporter else []
    return [report for report in skipped if "GPU" not in str(report.longrepr)]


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
def cli():
    """Runs the command in this process, and returns click's result."""
    from click.testing import CliRunner

    from boolang.cli import main

    def invoke(*arguments, stdin=None):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], input=stdin)

    return invoke
