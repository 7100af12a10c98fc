"""A checkpoint's safetensors files: their type, their identity, and leaving them mapped."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import torch
from safetensors import safe_open
from torch import nn
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_files

from .adapters import optional_file

_TYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Files(NamedTuple):
    dtype: torch.dtype | None  # of every matrix, if they agree
    stamp: tuple[object, ...]  # it changes with any write to them or to the config


def find_files(name: str, revision: str | None) -> Files | None:
    """Downloads them if need be. None if the weights are in another format."""
    if single := optional_file(name, SAFE_WEIGHTS_NAME, revision):
        paths = [single]
    elif index := optional_file(name, SAFE_WEIGHTS_INDEX_NAME, revision):
        shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        # The cache names a folder for its commit. Given that, stored shards need no request.
        paths = cast(list[str], cached_files(name, shards, revision=Path(index).parent.name))
    else:
        return None
    # A fine-tune's config often names the type of its base, so only the files can tell.
    types = set()
    for path in paths:
        with safe_open(path, "pt") as file:
            tensors = map(file.get_slice, file.keys())
            types |= {each.get_dtype() for each in tensors if len(each.get_shape()) > 1}
    types -= {"BOOL", "U8", "I64"}  # masks and positions
    stamp = (*map(_stamp, paths), _stamp(Path(paths[0]).with_name(CONFIG_NAME)))
    return Files(_TYPES.get(types.pop()) if len(types) == 1 else None, stamp)


def _stamp(path: str | Path) -> tuple[object, ...]:
    """A copy can keep a file's size and mtime, but not its ctime."""
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def matrices_in(dtype: torch.dtype) -> Iterator[None]:
    """A model that this thread loads has its matrices in `dtype`, and all else in its own type.

    transformers leaves a weight mapped from its file if its parameter is of the file's type. To
    load the whole model in that type would round its constants too, such as Gemma's scale.
    """
    thread = threading.get_ident()

    def narrow(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        is_empty_matrix = parameter.is_meta and parameter.ndim == 2
        if is_empty_matrix and parameter.is_floating_point() and threading.get_ident() == thread:
            parameter.data = parameter.data.to(dtype)

    with nn.modules.module.register_module_parameter_registration_hook(narrow):
        yield
