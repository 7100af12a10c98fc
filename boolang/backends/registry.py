"""From a model's name to its backend."""

from typing import Any

from .base import Backend


def load_backend(name: str, **options: Any) -> Backend:
    from .transformers import TransformersBackend  # slow to import, and not always needed

    return TransformersBackend.from_pretrained(name, **options)
