"""Fits a classifier to labelled rows: to the program's scores of them, and to their words."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..common.classifier import Classifier, centred, terms_of
from ..runs.runner import row_seed
from ..scoring.scorer import Outcome

# From the simplest, which wins a tie. Each has the parts of the one before.
WAYS = ("a scale", "a scale and offsets", "a scale, offsets and the rows' words")

_FOLDS = 10
_WORDS_C = 10  # scikit-learn's default of 1 gives nearly every short text the commonest label
_MOST_WEIGHTS = 200_000  # of terms, for all labels together: the file stays at a few megabytes
# The standard deviations of normal priors. They keep a fit on a few rows from being sure.
_SCALE_PRIOR, _OFFSET_PRIOR = 3.0, 1.5
_DIGITS = 5

Array = np.ndarray[Any, Any]


class Fit(NamedTuple):
    classifier: Classifier
    way: str
    loss: float
    """Nats a row. It and `outcomes` are of rows that were left out of the fit, a fold at a time."""
    outcomes: list[Outcome]


class Fitter:
    """The words are learned once, and serve for every setting of the program."""

    def __init__(
        self, labels: Sequence[str], texts: Sequence[str], golds: Sequence[int], seed: int
    ) -> None:
        self._labels, self._golds = tuple(labels), np.array(golds)
        # Each label's rows are dealt out in turn, so the folds are alike.
        order = sorted(range(len(golds)), key=lambda row: (golds[row], row_seed(seed, row)))
        dealt = np.argsort(order) % _FOLDS
        self._folds = [dealt == fold for fold in np.unique(dealt)]
        self.trained = _trained(self._labels, texts, self._golds)
        """From the words alone."""
        # What the words say of rows that they were not learned on tells how far to trust them.
        self._word_logits, every = np.zeros((len(golds), len(labels))), np.array(texts, object)
        for fold in self._folds:
            others = _trained(self._labels, every[~fold], self._golds[~fold])
            shares = [others.probabilities([0] * len(labels), text) for text in every[fold]]
            self._word_logits[fold] = np.log(shares) - others.offsets

    def fit(self, scores: Sequence[Sequence[float | None]]) -> Fit:
        """The way whose probabilities are best in cross-validation."""
        own = np.array([centred(each) for each in scores])
        words = self._word_logits - self._word_logits.mean(1, keepdims=True)
        fits = [self._fit(own[None], WAYS[0]), self._fit(own[None], WAYS[1])]
        return min([*fits, self._fit(np.stack([own, words]), WAYS[2])], key=lambda fit: fit.loss)

    def _fit(self, parts: Array, way: str) -> Fit:
        """`parts` is (part, row, label)."""
        from scipy.special import log_softmax

        golds, logits = self._golds, np.zeros(parts.shape[1:])
        for fold in self._folds:
            scales, offsets = _blend(parts[:, ~fold], golds[~fold], has_offsets=way != WAYS[0])
            logits[fold] = np.tensordot(scales, parts[:, fold], 1) + offsets
        logprobs = log_softmax(logits, 1)
        outcomes = [
            {"score": float(row.argmax() == gold), "confidence": float(np.exp(row.max()))}
            for row, gold in zip(logprobs, golds, strict=True)
        ]
        (scale, *trust), offsets = _blend(parts, golds, has_offsets=way != WAYS[0])
        terms = {
            term: _rounded([frequency, *np.multiply(trust[0], weights)])
            for term, (frequency, *weights) in (self.trained.terms.items() if any(trust) else ())
        }
        classifier = Classifier(self._labels, _rounded([scale])[0], _rounded(offsets), terms)
        return Fit(classifier, way, -float(logprobs[np.arange(len(golds)), golds].mean()), outcomes)


def _blend(parts: Array, golds: Array, has_offsets: bool) -> tuple[Array, Array]:
    """A scale of 0 or more for each part, and an offset for each label, by maximum a posteriori."""
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    count, rows, labels = parts.shape
    if not rows:
        return np.zeros(count), np.zeros(labels)
    # Standardised, so that the priors suit any program, whatever its bias for a label.
    means = parts.mean(1, keepdims=True) * has_offsets
    spreads = np.sqrt(np.square(parts - means).mean((1, 2))) + 1e-3
    parts, truth = (parts - means) / spreads[:, None, None], np.eye(labels)[golds]
    precisions = np.repeat([_SCALE_PRIOR, _OFFSET_PRIOR], [count, labels]) ** -2.0

    def loss(values: Array) -> tuple[float, Array]:
        logprobs = log_softmax(np.tensordot(values[:count], parts, 1) + values[count:], 1)
        errors = np.exp(logprobs) - truth
        gradient = np.concatenate([np.tensordot(parts, errors), errors.sum(0)])
        total = precisions @ values**2 / 2 - (truth * logprobs).sum()
        return total, gradient + precisions * values

    bounds = [(0, None)] * count + [(None, None) if has_offsets else (0, 0)] * labels
    values = minimize(loss, np.zeros(count + labels), jac=True, bounds=bounds).x
    scales = values[:count] / spreads
    return scales, values[count:] - scales @ means[:, 0]


def _trained(labels: Sequence[str], texts: Any, golds: Array) -> Classifier:
    """TF-IDF and logistic regression."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression

    counts = np.bincount(golds, minlength=len(labels))
    if np.count_nonzero(counts) < 2 or not any(map(terms_of, texts)):
        return Classifier(labels, 0, np.log(counts + 0.5).tolist(), {})
    vectorizer = TfidfVectorizer(analyzer=terms_of, max_features=_MOST_WEIGHTS // len(labels))
    model = LogisticRegression(C=_WORDS_C, max_iter=1000)
    model.fit(vectorizer.fit_transform(texts), golds)
    # Of two labels only the second has weights, and a label with no row has none.
    weights = np.zeros((len(labels), len(vectorizer.idf_)))
    offsets = np.where(counts, 0.0, -30.0)
    fitted = model.classes_[-len(model.coef_) :]
    weights[fitted], offsets[fitted] = model.coef_, model.intercept_
    rows = np.column_stack([vectorizer.idf_, weights.T]).tolist()
    terms = dict(zip(vectorizer.get_feature_names_out(), rows, strict=True))
    return Classifier(labels, 0, offsets.tolist(), terms)


def _rounded(numbers: Any) -> list[float]:
    return [round(float(number), _DIGITS) for number in numbers]
