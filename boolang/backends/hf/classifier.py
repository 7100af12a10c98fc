"""A sequence classifier from the hub or a folder: texts and a label in, probabilities out."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ...common.display import listed
from ...common.errors import BoolangWarning, ModelError, OptionError
from ..devices import choose_device
from ..memory import explained_memory
from .families import context_length
from .loading import load_pretrained


class Classifier:
    def __init__(
        self, name: str, device: str | torch.device | None = None, trust_remote_code: bool = False
    ) -> None:
        self._name = name
        self._model, self._tokenizer = load_pretrained(
            name,
            choose_device(device),
            torch.float32,
            trust_remote_code=trust_remote_code,
            model_class=_TrainedClassifier,
        )
        config, tokenizer = self._model.config, self._tokenizer
        self._labels = {str(label): int(index) for index, label in config.id2label.items()}
        self._length = min(tokenizer.model_max_length, context_length(config) or 1 << 30)
        self._has_cut = False
        tokenizer.truncation_side, tokenizer.padding_side = "left", "right"
        if tokenizer.pad_token is None:  # a classifier built on GPT-2 or the like
            tokenizer.pad_token = tokenizer.eos_token
        if config.pad_token_id is None:
            config.pad_token_id = tokenizer.pad_token_id

    def check_label(self, label: str) -> int:
        """The label's index. Its case matters only where it tells two labels apart."""
        alike = [each for each in self._labels if each.casefold() == label.casefold()]
        if label in alike or len(alike) == 1:
            return self._labels[label if label in alike else alike[0]]
        hint = f"its labels are {listed(self._labels)}"
        raise OptionError(f"the judge {self._name} has no label {label}", hint=hint)

    @torch.inference_mode()
    def __call__(self, texts: list[str], label: str) -> Tensor:
        inputs = self._tokenizer(
            texts,
            padding=True,
            truncation=True,
            max_length=self._length,
            split_special_tokens=True,
            return_tensors="pt",
        )
        if not inputs["input_ids"].shape[1]:  # every text is empty, and the tokenizer adds nothing
            return torch.ones(len(texts))
        if inputs["input_ids"].shape[1] >= self._length and not self._has_cut:
            self._has_cut = True
            message = (
                f"the judge {self._name} reads only the last {self._length:,} tokens of a text"
            )
            warnings.warn(BoolangWarning(message), stacklevel=2)
        with explained_memory():
            logits = self._model(**inputs.to(self._model.device)).logits
        logits = logits.cpu()  # callers widen it to float64, which MPS lacks
        is_multi_label = self._model.config.problem_type == "multi_label_classification"
        is_independent = is_multi_label or logits.shape[1] == 1
        probabilities = logits.sigmoid() if is_independent else logits.softmax(-1)
        return probabilities[:, self.check_label(label)]


class _TrainedClassifier:
    """Refuses a model to which transformers would add a random head."""

    @staticmethod
    def from_pretrained(name: str, **settings: Any) -> Any:
        model, report = AutoModelForSequenceClassification.from_pretrained(
            name, output_loading_info=True, **settings
        )
        if report["missing_keys"]:
            hint = "choose one such as distilbert/distilbert-base-uncased-finetuned-sst-2-english"
            raise ModelError(f"{name} is not a trained classifier, so it cannot judge", hint=hint)
        return model.eval()
