"""Groups of sentences that mean the same, across replies: the candidates for a habit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
from scipy.cluster.hierarchy import fcluster, linkage

from .encoders import embed
from .splitting import split

_DISTANCE = 0.55  # in cosine, on average between a group's sentences
_MIN_REPLIES = 3
_MAX_SENTENCES = 4000  # clustering takes memory in their square
_COST_OF_WORD = 0.01  # in cosine: a short example carries less of its topic
_PERSONAL = regex.compile(r"\b(?:I|me|my|we|us|sorry|please|thanks?)\b|[?!]", regex.IGNORECASE)


class Group(NamedTuple):
    sentence: str
    replies: tuple[int, ...]


def groups(replies: Sequence[str], top: int) -> list[Group]:
    """The `top` groups that look most like habits, each with its most typical sentence."""
    found = [(index, each) for index, reply in enumerate(replies) for each in split(reply)]
    if len(found) < _MIN_REPLIES:
        return []
    owners, texts = np.array([index for index, _ in found]), [text for _, text in found]
    vectors = embed(texts)
    labels = _cluster(vectors)
    ranked = []
    for label in np.unique(labels[labels > 0]):
        members = np.flatnonzero(labels == label)
        having = np.unique(owners[members])
        centre = _unit(vectors[members].sum(0))
        whole = [index for index in members if _is_whole(texts[index])]
        if len(having) < _MIN_REPLIES or not whole:
            continue
        # A topic resembles the rest of its replies. A habit turns up whatever they are about,
        # and mostly speaks of the assistant or to the user.
        rest = np.isin(owners, having) & (labels != label)
        topicality = (vectors[rest] @ centre).mean() if rest.any() else 0.0
        best = max(whole, key=lambda i: vectors[i] @ centre - _COST_OF_WORD * texts[i].count(" "))
        personal = np.mean([bool(_PERSONAL.search(texts[index])) for index in members])
        group = Group(texts[best], tuple(having.tolist()))
        ranked.append((len(having) * (1 - topicality) * (1 + personal), group))
    return [group for _, group in sorted(ranked, reverse=True)[:top]]


def _cluster(vectors: np.ndarray) -> np.ndarray:
    """Labels from 1. Of many sentences a sample is clustered, and the rest join their nearest."""
    sample = vectors[:: -(-len(vectors) // _MAX_SENTENCES)]
    labels = fcluster(linkage(sample, "average", "cosine"), _DISTANCE, "distance")
    if len(sample) == len(vectors):
        return labels
    nearest = np.array([(sample @ vector).argmax() for vector in vectors])
    return np.where((sample[nearest] * vectors).sum(1) > 1 - _DISTANCE, labels[nearest], 0)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _is_whole(sentence: str) -> bool:
    """Neither cut short nor an item of a list."""
    return bool(regex.fullmatch(r"\p{L}.*[\p{Sentence_Terminal}:]", sentence))
