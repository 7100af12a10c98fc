import pytest

from boolang.backends.hf import native

CPU_CODES = ("torch", "kernel")  # the implementations of a CPU's linear layers
# --torch-only leaves out the tests that choose their own, and those that use neither.
_CHOOSING_FIXTURES = {"cpu_code", "cpu_codes", "with_kernel"}
_UNAFFECTED = {"test_devices.py", "gguf", "native", "trie"}


def pytest_addoption(parser):
    parser.addoption(
        "--torch-only",
        action="store_true",
        help="Turn the native kernel off, as on a GPU, in the tests that it affects.",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("torch_only", False):
        items[:] = [
            item
            for item in items
            if _UNAFFECTED.isdisjoint(item.path.parts[-2:])
            and _CHOOSING_FIXTURES.isdisjoint(item.fixturenames)
        ]


def _use(code, monkeypatch):
    monkeypatch.setenv(native.SETTING, "" if code == "kernel" else "off")
    if code == "kernel" and not native.kernel():
        pytest.skip(native.describe())
    return code


@pytest.fixture
def torch_only(monkeypatch):
    """The code that a GPU runs, on the CPU: no native kernel."""
    _use("torch", monkeypatch)


@pytest.fixture
def with_kernel(monkeypatch):
    _use("kernel", monkeypatch)


@pytest.fixture(autouse=True)
def _torch_only_if_asked(request):
    if request.config.getoption("torch_only", False):
        request.getfixturevalue("torch_only")


@pytest.fixture(params=CPU_CODES)
def cpu_code(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture
def cpu_codes(monkeypatch):
    """Switches to each in turn, within one test. The kernel is last, since its lack is a skip."""
    return lambda: (_use(code, monkeypatch) for code in CPU_CODES)
