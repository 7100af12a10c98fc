"""A program's own settings: what its header says, and its bytecode keeps."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .classifier import FIT_AGAIN, Classifier
from .display import listed
from .errors import OptionError, did_you_mean
from .limits import MAX_DIGITS, MAX_NESTING, has_too_many_digits
from .options import RULES, checked, flag_name, resolve_options
from .terms import NAME, check_dialect

BAN_FILE = "ban-file"  # in source alone: compiling adds the file's bans to `ban`
CLASSIFIER = "classifier"  # a file's name in source, and what that file holds in bytecode
_KEYS = ["model", "dialect", "models", "params", "labels", CLASSIFIER, "tuned"]
_KEYS += map(flag_name, RULES)
_SOURCE_KEYS = [*_KEYS, BAN_FILE]
_TUNED_TEXTS = ("habits", "instead", "avoid", "avoid-regex", "want")
_TUNED_KEYS = [*_TUNED_TEXTS, "grader", "thresholds", "fitted", "handwritten"]


@dataclass(frozen=True)
class Header:
    model: str | None = None
    dialect: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, str] = field(default_factory=dict)
    models: Mapping[str, str] = field(default_factory=dict)
    labels: str | tuple[str, ...] = ()
    """What `batch` and `tune` choose among: texts, or the column that lists each row's."""
    tuned: Mapping[str, Any] | None = None
    """What `tune` wrote the program for, under the table's own keys. It changes no token."""
    files: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    """The files that were read for it."""
    classifier: Classifier | None = None
    """What `batch` turns the scores of `labels` into probabilities with."""

    @property
    def is_suggested(self) -> bool:
        """Whether what stands in braces is steering that `tune` added to the user's prompt."""
        return self.tuned is not None and not self.tuned.get("handwritten")

    def to_table(self) -> dict[str, Any]:
        """The settings under their header keys."""
        options = {flag_name(name): value for name, value in self.options.items()}
        table = {"model": self.model, "dialect": self.dialect, **options}
        table["labels"] = self.labels or None
        table[CLASSIFIER] = self.classifier and self.classifier.to_table()
        table["models"] = dict(self.models) or None
        table["params"] = dict(self.params) or None
        table["tuned"] = None if self.tuned is None else dict(self.tuned)
        return {key: value for key, value in table.items() if value is not None}

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> "Header":
        settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
        if len(settings) < len(table):
            raise OptionError("the header sets one key twice, in two spellings")
        for name, value in settings.items():
            if (key := flag_name(name)) not in _KEYS:
                hint = did_you_mean(key, _SOURCE_KEYS) or f"the keys are {listed(_SOURCE_KEYS)}"
                raise OptionError(f"unknown header key {key:.60}", hint=hint)
            _check_size(key, value)
        model, dialect = settings.pop("model", None), settings.pop("dialect", None)
        if model is not None and not (isinstance(model, str) and model):
            raise OptionError("model must be a name in quotes")
        if dialect is not None:
            check_dialect(dialect)
        params = _defaults(settings.pop("params", {}))
        models = _models(settings.pop("models", {}))
        labels = _labels(settings.pop("labels", ()))
        tuned = _tuned(settings.pop("tuned")) if "tuned" in settings else None
        fitted = Classifier.from_table(settings.pop(CLASSIFIER)) if CLASSIFIER in settings else None
        options = {name: checked(name, value) for name, value in settings.items()}
        resolve_options(options)  # refuses those that cannot stand together
        return cls(model, dialect, options, params, models, labels, tuned).with_classifier(fitted)

    def with_classifier(self, classifier: Classifier | None) -> "Header":
        if classifier and classifier.labels != self.labels:
            raise OptionError("the classifier was fitted to other labels", hint=FIT_AGAIN)
        return replace(self, classifier=classifier)


def _check_size(key: str, value: object) -> None:
    """Refuse what could be read but not written again, in bytecode or in a message."""
    level = [value]
    for _ in range(MAX_NESTING):
        if any(map(has_too_many_digits, level)):
            raise OptionError(f"{key} holds a number past the limit of {MAX_DIGITS:,} digits")
        level = [
            inner
            for holder in level
            if isinstance(holder, dict | list)
            for inner in (holder.values() if isinstance(holder, dict) else holder)
        ]
        if not level:
            return
    raise OptionError(f"{key} is nested deeper than the limit of {MAX_NESTING}")


def _labels(labels: object) -> str | tuple[str, ...]:
    if labels == () or (isinstance(labels, str) and labels.strip()):
        return labels  # type: ignore[return-value]
    texts = tuple(labels) if isinstance(labels, list | tuple) else ()
    if len(texts) < 2 or not all(isinstance(text, str) for text in texts):
        message = "labels must be a list of two texts or more, or the name of a column"
        raise OptionError(message, hint='as in labels = ["yes", "no"]')
    return texts


def _tuned(table: object) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise OptionError("tuned must be a table: a [tuned] line, then key = value lines")
    try:
        tuned = json.loads(json.dumps(table, allow_nan=False))
    except (TypeError, ValueError):
        raise OptionError("[tuned] can hold no date, time, inf or nan") from None
    for key, value in tuned.items():
        if key not in _TUNED_KEYS:
            hint = did_you_mean(key, _TUNED_KEYS) or f"its keys are {listed(_TUNED_KEYS)}"
            raise OptionError(f"unknown key {key:.60} in [tuned]", hint=hint)
        if key in _TUNED_TEXTS and not _is_list_of(value, str):
            raise OptionError(f"{key} in [tuned] must be a list of texts")
    if not isinstance(tuned.get("grader", ""), str):
        raise OptionError("grader in [tuned] must be a name in quotes")
    if not isinstance(tuned.get("handwritten", False), bool):
        raise OptionError("handwritten in [tuned] must be true or false")
    if "thresholds" in tuned:
        thresholds, habits = tuned["thresholds"], tuned.get("habits", ())
        if not _is_list_of(thresholds, int, float) or len(thresholds) != len(habits):
            raise OptionError("thresholds in [tuned] must be a list of numbers, one for each habit")
    return tuned


def _is_list_of(value: object, *kinds: type) -> bool:
    return isinstance(value, list) and all(type(each) in kinds for each in value)


def _models(models: object) -> dict[str, str]:
    if not isinstance(models, dict):
        raise OptionError(
            'models must be a table: a [models] line, then name = "MODEL" lines',
            hint="the key for the main model is model",
        )
    for name, model in models.items():
        if not NAME.fullmatch(name) or not (isinstance(model, str) and model):
            raise OptionError(
                f"the model called {name:.60} is not valid",
                hint='a name is letters, digits and _, as in small = "distilbert/distilgpt2"; '
                "other keys go above the [models] line",
            )
    return dict(models)


def _defaults(params: object) -> dict[str, str]:
    if not isinstance(params, dict):
        raise OptionError("params must be a table: a [params] line, then name = value lines")
    for name, value in params.items():
        if not NAME.fullmatch(name) or type(value) not in (str, int, float):
            raise OptionError(
                f"the default of {name:.60} is not valid",
                hint="a name is letters, digits and _, and a value is text in quotes or a number",
            )
    return {name: str(value) for name, value in params.items()}
