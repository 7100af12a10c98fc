"""No test runs a benchmark in full, so these catch the names that one has lost."""

import ast
import importlib
from types import ModuleType

import pytest

from boolang import compile

from .paths import ROOT

SCRIPTS = sorted((ROOT / "benchmarks").glob("[a-z]*.py"))


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.stem)
def test_a_benchmark_imports_and_finds_what_it_takes_from_boolang(path):
    try:
        names = vars(importlib.import_module(f"benchmarks.{path.stem}"))
    except ModuleNotFoundError as error:
        if error.name.startswith(("boolang", "benchmarks", "tests")):
            raise
        pytest.skip(f"needs {error.name}")
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = names.get(node.value.id)
            if isinstance(owner, ModuleType) and owner.__name__.startswith("boolang"):
                assert hasattr(owner, node.attr), f"line {node.lineno}: {ast.unparse(node)}"


def test_the_benchmarks_that_look_inside_a_backend_read_its_cache(tiny, capsys):
    from benchmarks import growth, speed, timing, workloads

    vm, program = timing.endless_vm(tiny), compile("a{b~c}")
    growth._measure(vm, "pair", "a{b~c}", max_tokens=2)
    assert capsys.readouterr().out.split()[:3] == ["pair", "8", "tokens"]
    work = [("pair", program, workloads.variant_tokens(vm, program))]
    assert speed._peaks(tiny, work, "float32")["KV"] > 0
