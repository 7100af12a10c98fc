"""The arithmetic of contextual vectors: ELMo's mix of layers, averages and cosines."""

import torch
from torch import Tensor
from torch.nn import functional

# Raw weights at the embeddings and at the last layer. Those between lie on a straight line.
PROFILES = {"lower": (2.0, -2.0), "even": (0.0, 0.0), "upper": (-2.0, 2.0)}


def profile(name: str, layers: int) -> Tensor:
    return torch.linspace(*PROFILES[name], layers, dtype=torch.float64)


def layer_weights(raw: Tensor) -> Tensor:
    return raw.softmax(-1)


def mix(layers: Tensor, raw: Tensor, gamma: float = 1.0) -> Tensor:
    """gamma · Σ softmax(raw)ⱼ · layerⱼ, from [..., layers, width] to [..., width]."""
    return gamma * (layer_weights(raw) @ layers)


def average(vectors: Tensor, shares: Tensor) -> Tensor:
    """The one vector that stands for [senses, width] when they occur in these proportions."""
    return shares / shares.sum() @ vectors


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """Between every row of [..., m, width] and every row of [..., n, width]: [..., m, n]."""
    return (functional.normalize(a, dim=-1) @ functional.normalize(b, dim=-1).mT).clamp(-1, 1)


def separation(vectors: Tensor) -> Tensor:
    """One minus the mean cosine of the pairs of rows of [..., senses, width]."""
    first, second = torch.triu_indices(vectors.shape[-2], vectors.shape[-2], offset=1)
    return 1 - cosines(vectors, vectors)[..., first, second].mean(-1)
