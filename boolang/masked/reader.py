"""A model that reads a whole text at once: its tokens, its predictions and its hidden states."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..backends.tokenizer import TransformersTokenizer
from ..bytecode.binding import Message, Segment
from ..common.errors import LimitError, ModelError
from ..common.limits import LONGEST_TOKEN
from ..runtime.encoding import Encoder
from ..runtime.operators import to_logprobs
from .settings import DEFAULT_MASKED_MODEL
from .variants import Segments, coalesced, text_of

MASK = re.compile(r"\[MASK\]|<mask>")  # either spelling stands for any model's mask token

_BATCH_TOKENS = 2048


class MaskReader:
    def __init__(self, name: str, network: Any, tokenizer: Any, has_head: bool) -> None:
        self.name, self._network, self._has_head = name, network, has_head
        self.tokenizer = TransformersTokenizer(tokenizer)
        self.context = _usable_positions(network, tokenizer)
        self._encoder = Encoder(self.tokenizer)
        word = len(self.tokenizer.encode("a"))
        self._start = self._encoder.encode(_variant((Segment("a", False),)), False, None)[:-word]
        self.end: list[int] = tokenizer.encode("a")[len(self.tokenizer.start_ids) + word :]

    @property
    def mask_id(self) -> int:
        mask_id = self.tokenizer.wrapped.mask_token_id
        if not self._has_head or mask_id is None:
            raise cannot_fill(self.name)
        return mask_id

    @cached_property
    def spellings(self) -> list[str]:
        """Each token's text as it follows a word, so with its space. Special tokens have none."""
        word = self.tokenizer.encode("a")
        pairs = [[*word, token] for token in range(self.tokenizer.size)]
        wrapped = self.tokenizer.wrapped
        decode = wrapped.backend_tokenizer.decode_batch if wrapped.is_fast else wrapped.batch_decode
        before = len(self.tokenizer.decode(word))
        return [text[before:] for text in decode(pairs, skip_special_tokens=True)]

    def encode(self, segments: Segments, what: str, starts: bool = False) -> list[int]:
        """The segments' tokens. If the text `starts` a sequence, it has the model's start token."""
        text = text_of(segments)
        if len(text) > self.context * LONGEST_TOKEN:
            raise self._too_long(what, "far more tokens")
        if not self.tokenizer.encode(text):  # the encoder would make it an EOS token
            return list(self._start) if starts else []
        if mask := self.tokenizer.wrapped.mask_token:
            segments = tuple(
                part if part.literal else part._replace(text=MASK.sub(lambda _: mask, part.text))
                for part in coalesced(segments)
            )
        return list(self._encoder.encode(_variant(segments), False, None if starts else "none"))

    def ended(self, tokens: Sequence[int], what: str) -> list[int]:
        """The sequence with the model's end token, once it is known to fit."""
        sequence = [*tokens, *self.end]
        if len(sequence) > self.context:
            raise self._too_long(what, f"{len(sequence):,} tokens, more")
        return sequence

    def _too_long(self, what: str, size: str) -> LimitError:
        message = f"{what} has {size} than the model's context of {self.context:,}"
        return LimitError(message, hint="shorten it")

    @torch.no_grad()
    def predict(
        self, sequences: Sequence[Sequence[int]], places: Sequence[Sequence[int]]
    ) -> list[Tensor]:
        """Each sequence's log-probabilities at its own places: [places, vocabulary]."""
        asked = [(tuple(a), tuple(b)) for a, b in zip(sequences, places, strict=True)]
        distinct = list(dict.fromkeys(asked))
        answers: dict[object, Tensor] = {}
        for rows, input_ids in self._batches([sequence for sequence, _ in distinct]):
            where = input_ids.new_tensor([distinct[row][1] for row in rows])
            logits = self._logits_at(input_ids, where)[..., : self.tokenizer.size]
            answers.update(zip([distinct[row] for row in rows], to_logprobs(logits), strict=True))
        return [answers[question] for question in asked]

    def _logits_at(self, input_ids: Tensor, where: Tensor) -> Tensor:
        """The vocabulary's projection is a fifth of BERT's work, so it runs only where read."""
        narrowed = False

        def narrow(module: torch.nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            nonlocal narrowed
            narrowed = True
            return inputs[0].take_along_dim(where[..., None], dim=1)

        projection = self._network.get_output_embeddings() or torch.nn.Identity()
        with projection.register_forward_pre_hook(narrow):
            logits = self._network(input_ids=input_ids).logits
        # Some heads use the projection's weights without calling it.
        return logits if narrowed else logits.take_along_dim(where[..., None], dim=1)

    @torch.no_grad()
    def layers(self, sequences: Sequence[Sequence[int]], spans: Sequence[slice]) -> Tensor:
        """The mean of each span's vectors at each layer: [sequences, layers, width]."""
        network = self._network
        body = network.get_encoder() if network.config.is_encoder_decoder else network.base_model
        vectors = {}
        for rows, input_ids in self._batches(sequences):
            states = body(input_ids=input_ids, output_hidden_states=True).hidden_states
            if len({state.shape for state in states}) > 1:
                raise ModelError(f"the layers of {self.name} differ in size, so they cannot mix")
            for index, row in enumerate(rows):
                means = [state[index, spans[row]].cpu().double().mean(0) for state in states]
                vectors[row] = torch.stack(means)
        return torch.stack([vectors[row] for row in range(len(sequences))])

    def _batches(self, sequences: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], Tensor]]:
        """Sequences of one length together. With no padding, none can affect another."""
        by_length = defaultdict(list)
        for row, sequence in enumerate(sequences):
            by_length[len(sequence)].append(row)
        for length, rows in by_length.items():
            size = max(1, _BATCH_TOKENS // length)
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                tokens = [sequences[row] for row in batch]
                yield batch, torch.tensor(tokens, device=self._network.device)


def cannot_fill(name: str) -> ModelError:
    hint = f"use a masked model, such as {DEFAULT_MASKED_MODEL} or FacebookAI/roberta-base"
    return ModelError(f"{name} has no head that predicts masked words", hint=hint)


def _variant(segments: Segments) -> tuple[Message]:
    return (Message(None, segments),)


def _usable_positions(network: Any, tokenizer: Any) -> int:
    from ..backends.hf.families import context_length  # it imports transformers

    positions = context_length(network.config) or math.inf
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa's positions start after its padding token's
    return int(min(positions, tokenizer.model_max_length))
