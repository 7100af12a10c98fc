"""Token sequences in, logits out. Nothing in here knows the language."""

import ctypes
import os
import sys
import warnings

from ..common.errors import BoolangWarning

_OMP_PAUSE_HARD = 2


def _stop_openmp_threads() -> None:
    """Before a fork. With GNU OpenMP the child would wait for ever for threads that it lacks.

    The parent and the child each start new threads at their next parallel operation.
    """
    if pause := getattr(_gnu_openmp(), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_HARD)


def _use_one_thread_if_stuck() -> None:
    """In the child, where GNU OpenMP is too old to stop its threads."""
    openmp, torch = _gnu_openmp(), sys.modules.get("torch")
    is_old = openmp and not hasattr(openmp, "omp_pause_resource_all")
    if is_old and torch and torch.get_num_threads() > 1:
        torch.set_num_threads(1)
        hint = 'start processes with multiprocessing.get_context("spawn"), or upgrade torch'
        warnings.warn(
            BoolangWarning("a forked process runs on one thread", hint=hint), stacklevel=1
        )


def _gnu_openmp() -> ctypes.CDLL | None:
    """The copy that torch has loaded, if any. Other kinds of OpenMP handle a fork themselves."""
    process = ctypes.CDLL(None)
    is_gnu = hasattr(process, "GOMP_parallel") and not hasattr(process, "kmp_set_stacksize")
    return process if is_gnu else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_use_one_thread_if_stuck)
