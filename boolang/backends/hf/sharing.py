"""Models of one checkpoint, such as a base and its adapters, hold its weights once.

A model that boolang loaded notes where each of its parameters came from, in `_boolang_sources`,
and its checkpoint and precision in `_boolang_checkpoint` and `_boolang_dtype`. `_boolang_stamp`
stands for its files as they were then.
One that has taken weights from another is marked `_boolang_shared`, and must not change them.
"""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.utils import cached_file

from .adapters import pinned_modules
from .layers import PackedLayer

Origin = tuple[str, str]  # a checkpoint, and a parameter's name in it


def checkpoint_id(name: str, revision: str | None) -> str:
    """The same for every name of a checkpoint: a hub model's folder is named for its commit."""
    config = cached_file(name, "config.json", revision=revision, local_files_only=True)
    folder = os.path.dirname(config or name)
    return os.path.realpath(folder) if os.path.isdir(name) else os.path.basename(folder)


class Provenance:
    """A model's parameters as they were loaded."""

    def __init__(self, model: nn.Module, checkpoint: str) -> None:
        self._loaded = {
            id(parameter): ((checkpoint, name), parameter, _stamp(parameter))
            for name, parameter in model.named_parameters()
        }

    def untouched(self, model: nn.Module) -> dict[str, Origin]:
        """The source of each parameter that is still as it was, by the name that it has now."""
        return {
            name: entry[0]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if (entry := self._loaded.get(id(parameter))) and entry[2] == _stamp(parameter)
        }


def _stamp(parameter: nn.Parameter) -> tuple[int, int]:
    return parameter.data_ptr(), 0 if parameter.is_inference() else parameter._version


def share_weights(model: Any, peers: Iterable[Any]) -> None:
    """Give up the model's own copy of every weight that a peer holds too."""
    wanted: dict[str, Origin] = dict(model._boolang_sources)
    pinned = pinned_modules(model)
    for peer in peers:
        # A tied embedding and output layer have one source, but are packed as different layers.
        held = {
            (source, _role(name)): name
            for name, source in getattr(peer, "_boolang_sources", {}).items()
        }
        for name, source in list(wanted.items()):
            if name in wanted and (theirs := held.get((source, _role(name)))):
                for taken in _take(model, name, peer, theirs, wanted, pinned):
                    del wanted[taken]
                    model._boolang_shared = True


def _role(name: str) -> str:
    return name.replace(".base_layer", "").replace("base_model.model.", "")


def _take(
    model: Any, name: str, peer: Any, theirs: str, wanted: Iterable[str], pinned: set[nn.Module]
) -> list[str]:
    """Returns the names of the parameters that were replaced."""
    path, _, attribute = name.rpartition(".")
    their_path = theirs.rpartition(".")[0]
    ours, layer = model.get_submodule(path), peer.get_submodule(their_path)
    # Beside a native model, which computes in float32, pinned layers keep their own precision.
    sets_precision = isinstance(ours, nn.Embedding) or not isinstance(layer, PackedLayer)
    if pinned and sets_precision and getattr(layer, attribute).dtype != model._boolang_dtype:
        return []
    if not isinstance(layer, PackedLayer):
        setattr(ours, attribute, getattr(layer, attribute))
        return [name]
    # An adapter's change to a shifted output layer was trained on the unshifted one.
    if ours in pinned or (layer.is_shifted and path != their_path):
        return []
    parts = [part for part, _ in ours.named_parameters()]  # a packed layer holds its bias too
    if all(f"{path}.{p}" in wanted and f"{their_path}.{p}" in peer._boolang_sources for p in parts):
        model.set_submodule(path, layer)
        return [f"{path}.{part}" for part in parts]
    return []
