import pytest

import boolang
from boolang.baking import elsewhere

from ..models import tiny_folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return str(tiny_folder(tmp_path_factory.mktemp("base"), "llama"))


@pytest.fixture(scope="session")
def vm(base):
    return boolang.VM(base, device="cpu")


@pytest.fixture(scope="package", autouse=True)
def few_other_messages():
    """All of them would take longer than the tests' tables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(elsewhere, "TAUGHT", elsewhere.TAUGHT[:6])
        patch.setattr(elsewhere, "TESTED", elsewhere.TESTED[:6])
        yield
