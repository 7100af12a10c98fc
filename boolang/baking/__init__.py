"""Distilling a program into a LoRA adapter. See docs/deploying.md."""

from .pipeline import bake

__all__ = ["bake"]
