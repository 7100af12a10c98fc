"""One program over many rows. Nothing in here imports torch, so a table is checked at once."""

from .runner import batch

__all__ = ["batch"]
