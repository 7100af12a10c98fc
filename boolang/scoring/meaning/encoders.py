"""The small local models. Each is loaded on first use, and remembers what it has read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ...common.errors import ModelError

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH, _MAX_TOKENS = 32, 256


class _Encoder:
    def __init__(self, name: str, model_class: str) -> None:
        from ...vm import choose_device

        with _loading(name) as transformers:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            model = getattr(transformers, model_class).from_pretrained(name, dtype="float32")
            self.model = model.to(choose_device(None)).eval().requires_grad_(False)
        self._known: dict[Any, np.ndarray] = {}

    def map(
        self, forward: Callable[[Any], Any], texts: Sequence[str | tuple[str, str]]
    ) -> np.ndarray:
        """One row for each text, or pair of texts. Those of like length share a batch."""
        new = [text for text in dict.fromkeys(texts) if text not in self._known]
        settings = {"truncation": True, "max_length": _MAX_TOKENS, "split_special_tokens": True}
        new.sort(key=lambda text: len(self.tokenizer([text], **settings)["input_ids"][0]))
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            inputs = self.tokenizer(batch, padding=True, return_tensors="pt", **settings)
            rows = forward(inputs.to(self.model.device)).cpu().numpy()
            self._known.update(zip(batch, rows, strict=True))
        return np.array([self._known[text] for text in texts])


_encoder = functools.cache(_Encoder)


def embed(texts: Sequence[str]) -> np.ndarray:
    """Unit vectors, whose products are the texts' cosines: [texts, width]."""
    encoder = _encoder(EMBEDDING_MODEL, "AutoModel")

    def pooled(inputs: Any) -> Any:
        states = encoder.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return states.sum(1) / states.sum(1).norm(dim=1, keepdim=True)

    return encoder.map(pooled, texts).reshape(len(texts), encoder.model.config.hidden_size)


@functools.cache
def entailment_label(name: str) -> int | None:
    """Which of a model's outputs means entailment, if any does."""
    with _loading(name) as transformers:
        labels = transformers.AutoConfig.from_pretrained(name).id2label or {}
    return next((i for i, label in labels.items() if label.lower().startswith("entail")), None)


def entailment(name: str, claim: str, sentences: Sequence[str]) -> np.ndarray:
    """The log-odds that the claim follows from each sentence of an assistant's."""
    encoder, label = _encoder(name, "AutoModelForSequenceClassification"), entailment_label(name)

    def log_odds(inputs: Any) -> Any:
        if encoder.model.config.model_type == "deberta-v2":
            _trim_positions(encoder.model.deberta.encoder, inputs["input_ids"].shape[1])
        logits = encoder.model(**inputs).logits
        rest = [index for index in range(logits.shape[1]) if index != label]
        return logits[:, label] - logits[:, rest].logsumexp(1)

    # Unless the speaker is named, the model does not take "I" to be the assistant.
    return encoder.map(log_odds, [(f'The assistant said: "{each}"', claim) for each in sentences])


def _trim_positions(stack: Any, length: int) -> None:
    """DeBERTa scores 512 distances, however short the text: half of its time, for nothing."""
    if stack.relative_attention:
        table = type(stack).get_rel_embedding(stack)
        middle = len(table) // 2
        reach = min(length, middle)
        stack.get_rel_embedding = lambda: table[middle - reach : middle + reach]
        for layer in stack.layer:
            layer.attention.self.pos_ebd_size = reach


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    """Gives transformers, silenced, and explains its failures."""
    import transformers
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, more: bar(*args, **more | {"disable": True}))
    try:
        yield transformers
    except Exception as error:  # the hub, the files and each architecture have their own
        detail = str(error).strip().partition("\n")[0]
        hint = f"check the name and the network, or fetch it first: hf download {name}"
        raise ModelError(f"cannot load {name}, for grading: {detail}", hint=hint) from error
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)
