import pytest

import boolang

from ..models import tiny_folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return str(tiny_folder(tmp_path_factory.mktemp("base"), "llama"))


@pytest.fixture(scope="session")
def vm(base):
    return boolang.VM(base, device="cpu")
