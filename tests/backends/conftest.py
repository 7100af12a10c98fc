import pytest
import torch

from boolang.backends.hf import native


def pytest_addoption(parser):
    parser.addoption(
        "--torch-only",
        action="store_true",
        help="Turn the native kernel and oneDNN off in every backend test, as on a GPU.",
    )


@pytest.fixture
def torch_only(monkeypatch):
    """The code that a GPU runs, on the CPU: no native kernel and no oneDNN."""
    monkeypatch.setenv(native.SETTING, "off")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@pytest.fixture(autouse=True)
def _torch_only_if_asked(request):
    if request.config.getoption("torch_only", False):
        request.getfixturevalue("torch_only")


@pytest.fixture(params=["kernel", "oneDNN", "torch"])
def cpu_code(request, monkeypatch):
    """Each of the three implementations of a CPU's linear layers."""
    if request.param == "torch":
        request.getfixturevalue("torch_only")
    else:
        monkeypatch.setenv(native.SETTING, "" if request.param == "kernel" else "off")
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    if request.param == "kernel" and not native.kernel():
        pytest.skip(native.describe())
    return request.param
