"""boolang: steer a language model with or, and, but not.

Importing this package imports neither torch nor transformers; the names that need them are
loaded on first use.
"""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

from .bytecode.program import Program, loads
from .common.errors import (
    BoolangError,
    BoolangWarning,
    BytecodeError,
    CompileError,
    LimitError,
    ModelError,
    OptionError,
)
from .common.files import FilePath
from .common.limits import MAX_VARIANTS
from .compiler import Compiled, compile_source
from .lexer import escape
from .loader import load_program

if TYPE_CHECKING:
    from .backends.base import Backend, Row
    from .backends.function import FunctionBackend
    from .backends.gguf.backend import LlamaCppBackend
    from .backends.hf.backend import TransformersBackend
    from .backends.tokenizer import Tokenizer
    from .baking import bake
    from .explanation import Explanation
    from .masked import MaskedModel, fill, rewrite, senses
    from .runs import batch
    from .runtime.generation import Completion, Piece
    from .tuning import habits, tune
    from .vm import VM, Scheduler

__version__ = "0.3.0"

_LAZY = {
    "Backend": ".backends.base",
    "Completion": ".runtime.generation",
    "Explanation": ".explanation",
    "FunctionBackend": ".backends.function",
    "LlamaCppBackend": ".backends.gguf.backend",
    "MaskedModel": ".masked",
    "Piece": ".runtime.generation",
    "Row": ".backends.base",
    "Scheduler": ".vm",
    "Tokenizer": ".backends.tokenizer",
    "TransformersBackend": ".backends.hf.backend",
    "VM": ".vm",
    "bake": ".baking",
    "batch": ".runs",
    "fill": ".masked",
    "habits": ".tuning",
    "rewrite": ".masked",
    "senses": ".masked",
    "tune": ".tuning",
}

__all__ = [
    "VM",
    "Backend",
    "BoolangError",
    "BoolangWarning",
    "BytecodeError",
    "CompileError",
    "Completion",
    "Explanation",
    "FunctionBackend",
    "LimitError",
    "LlamaCppBackend",
    "MaskedModel",
    "ModelError",
    "OptionError",
    "Piece",
    "Program",
    "Row",
    "Scheduler",
    "Tokenizer",
    "TransformersBackend",
    "bake",
    "batch",
    "compile",
    "escape",
    "fill",
    "habits",
    "load",
    "loads",
    "rewrite",
    "senses",
    "tune",
]


def compile(source: str, dialect: str | None = None, max_variants: int = MAX_VARIANTS) -> Program:
    """Compile source text. `dialect` overrides the header's."""
    return _warned(compile_source(source, dialect, max_variants))


def load(path: FilePath, dialect: str | None = None, max_variants: int = MAX_VARIANTS) -> Program:
    """The program in a `.bool` or `.boolc` file."""
    return _warned(load_program(path, dialect, max_variants))


def _warned(compiled: Compiled) -> Program:
    for warning in compiled.warnings:
        warnings.warn(warning, stacklevel=3)
    return compiled.program


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
