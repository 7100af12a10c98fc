"""Proposes candidates, reads their comparisons, and saves the winner."""

from .keywords import tune
from .phrases import habits

__all__ = ["habits", "tune"]
