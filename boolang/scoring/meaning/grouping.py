"""Groups of sentences that mean the same, across replies: the candidates for a habit."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
from scipy.cluster.hierarchy import fcluster, linkage

from ..soundness import WORD
from .encoders import embed
from .splitting import split

_DISTANCE = 0.55  # in cosine, on average between a group's sentences
_MIN_REPLIES = 3
_CUT, _MIN_WORDS = "...", 4  # of a sentence that is cut short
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
    openings = [" ".join(text.split()[:_MIN_WORDS]) for text in texts]
    _, starts = np.unique(np.array(openings, dtype=object), return_inverse=True)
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
        alike = [texts[i] for i in np.flatnonzero((labels == label) | (starts == starts[best]))]
        group = Group(_without_topic(texts[best], alike), tuple(having.tolist()))
        ranked.append((len(having) * (1 - topicality) * (1 + personal), group))
    return [group for _, group in sorted(_merged(ranked), reverse=True)[:top]]


def _merged(ranked: Sequence[tuple[float, Group]]) -> list[tuple[float, Group]]:
    """Topics divide a habit into groups that begin alike. The shortest sentence stands for all."""
    merged: dict[str, tuple[float, set[int]]] = {}
    for rank, (sentence, replies) in sorted(ranked, key=lambda each: len(each[1].sentence)):
        openings = (each for each in merged if sentence.startswith(each.removesuffix(_CUT)))
        total, having = merged.get(shortest := next(openings, sentence), (0, set()))
        merged[shortest] = total + rank, having.union(replies)
    return [(rank, Group(text, (*sorted(having),))) for text, (rank, having) in merged.items()]


def _cluster(vectors: np.ndarray) -> np.ndarray:
    """Labels from 1. Of many sentences a sample is clustered, and the rest join their nearest."""
    sample = vectors[:: -(-len(vectors) // _MAX_SENTENCES)]
    labels = fcluster(linkage(sample, "average", "cosine"), _DISTANCE, "distance")
    if len(sample) == len(vectors):
        return labels
    nearest = np.array([(sample @ vector).argmax() for vector in vectors])
    return np.where((sample[nearest] * vectors).sum(1) > 1 - _DISTANCE, labels[nearest], 0)


def _without_topic(sentence: str, alike: Sequence[str]) -> str:
    """It ends where the others stop agreeing, or a grader would flag any reply on its subject."""
    counts = Counter(word for text in alike for word in set(WORD.findall(text.casefold())))
    words = list(WORD.finditer(sentence))
    agreement = np.cumsum([counts[word[0].casefold()] / len(alike) - 0.5 for word in words])
    last = int(agreement.argmax())
    is_cut = _MIN_WORDS <= last + 1 < len(words) and agreement[last] > 0
    return sentence[: words[last].end()] + _CUT if is_cut else sentence


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _is_whole(sentence: str) -> bool:
    """Neither cut short nor an item of a list."""
    return bool(regex.fullmatch(r"\p{L}.*[\p{Sentence_Terminal}:]", sentence))
