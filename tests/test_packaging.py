"""The built wheel, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import entry_points

import pytest

from .models import SEVEN
from .paths import ROOT


def test_with_no_compiler_the_wheel_still_holds_the_whole_package_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    built = shutil.ignore_patterns("*.pyc", "*.so", "*.dylib", "*.dll")
    shutil.copytree(ROOT / "boolang", source / "boolang", ignore=built)
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {p.relative_to(source).as_posix() for p in source.glob("boolang/**/*") if p.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True, env=os.environ | {"CC": "false"})
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("boolang/")} == files
        wheel.extractall(site)

    command = [sys.executable, "-m", "boolang", "disasm", "-e", SEVEN]
    environment = os.environ | {"PYTHONPATH": str(site)}
    listing = subprocess.check_output(command, cwd=site, env=environment, text=True)
    assert "5: 0 |= 6" in listing
    environment.pop("BOOLANG_KERNEL", None)
    version = subprocess.check_output([*command[:3], "--version"], cwd=site, env=environment)
    assert b"no native kernel: it was not built" in version


@pytest.mark.parametrize("name", ["llama.cpp", "transformers"])
def test_the_built_in_backends_are_entry_points(name):
    assert callable(entry_points(group="boolang.backends")[name].load())
