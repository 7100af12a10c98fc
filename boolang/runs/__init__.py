"""Candidates and rows in, replies out. It imports no torch, so a table is checked at once."""

from .batching import batch

__all__ = ["batch"]
