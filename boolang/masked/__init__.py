"""The operators on masked models, and words' contextual vectors. See docs/masked.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .filling import fill
    from .model import MaskedModel
    from .rewriting import rewrite
    from .word_senses import senses

__all__ = ["MaskedModel", "fill", "rewrite", "senses"]

# Loaded on first use, so that `boolang --help` can read the defaults without torch.
_HOMES = {"MaskedModel": "model", "fill": "filling", "rewrite": "rewriting"}
_HOMES["senses"] = "word_senses"


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"{__name__} has no {name}")
