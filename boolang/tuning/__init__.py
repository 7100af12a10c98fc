"""Choose a program's settings on some rows of a table, and measure the gain on the others."""

from .phrases import habits
from .study import tune

__all__ = ["habits", "tune"]
