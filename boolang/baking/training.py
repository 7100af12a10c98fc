"""Training the adapter on the teacher's replies, in steps that a checkpoint can take up again."""

import json
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from transformers import get_linear_schedule_with_warmup

from ..common.errors import ModelError
from ..common.files import replacing_bytes
from ..runs.replies import Record
from .passes import Example, in_passes, losses
from .phrases import Phrases
from .plan import Training

CHECKPOINT_SECONDS = 30.0

_STEP_TOKENS = (128, 4096)  # of replies: the least and the most that end a step
_STEPS_AN_EPOCH = 500  # a table with more gets longer steps
_WARM_UP_SHARE = 0.1
_MAX_GRADIENT_NORM = 1.0
_REFUSAL_WEIGHT = 4.0  # a ban fires at few of a reply's tokens, and KL alone would barely notice
_PHRASE_WEIGHT = 0.5  # a reply has many, and few of them would have been drawn


def examples_in(record: Record) -> list[Example]:
    replies = record.get("replies", ())
    return [Example(record["prompt"], reply["tokens"], reply["targets"]) for reply in replies]


class Examples:
    """The replies in a file of the teacher's records, in the table's order. They stay on disk."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, place, entries = stream, 0, array("q")
        for line in stream:
            record = json.loads(line)
            for sample, example in enumerate(examples_in(record)):
                entries.extend([record["row"], sample, place, len(example.targets)])
            place += len(line)
        table = np.array(entries, dtype=np.int64).reshape(-1, 4)
        _, self._samples, self._places, self.lengths = table[table[:, 0].argsort(kind="stable")].T

    def __getitem__(self, index: int) -> Example:
        self._stream.seek(self._places[index])
        return examples_in(json.loads(self._stream.readline()))[self._samples[index]]


class Trainer:
    def __init__(
        self,
        model: Any,
        examples: Examples,
        phrases: Phrases,
        training: Training,
        seed: int,
        checkpoint: Path,
    ) -> None:
        self._phrases = phrases
        self._model, self._examples, self._training = model, examples, training
        self._seed, self._checkpoint = seed % 2**63, checkpoint
        self._weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self._optimizer = torch.optim.AdamW(self._weights.values(), weight_decay=0, fused=True)
        self.steps, self.done = sum(1 for _ in self._batches()), 0
        # It is 0 at both ends, so the steps lie between them.
        warm_up = max(1, round(_WARM_UP_SHARE * self.steps))
        schedule = get_linear_schedule_with_warmup(self._optimizer, warm_up, self.steps + 1)
        (self._schedule,) = schedule.lr_lambdas
        if checkpoint.exists():
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
            model.load_state_dict(state["weights"], strict=False)
            self._optimizer.load_state_dict(state["optimizer"])
            self.done = state["step"]

    def run(self) -> Iterator[float]:
        """Take the steps that are left, and yield each one's KL."""
        saved = time.monotonic()
        for step, batch in enumerate(self._batches()):
            if step < self.done:
                continue
            divergence = self._step([self._examples[index] for index in batch])
            self.done += 1
            if time.monotonic() - saved >= CHECKPOINT_SECONDS or self.done == self.steps:
                self._save()
                saved = time.monotonic()
            yield divergence

    def _batches(self) -> Iterator[list[int]]:
        lengths = self._examples.lengths
        size = np.clip(lengths.sum() // _STEPS_AN_EPOCH, *_STEP_TOKENS)
        for epoch in range(self._training.epochs):
            batch, tokens = [], 0
            for index in np.random.default_rng([self._seed, epoch]).permutation(len(lengths)):
                batch.append(int(index))
                tokens += lengths[index]
                if tokens >= size:
                    yield batch
                    batch, tokens = [], 0
            if batch:
                yield batch

    def _step(self, batch: Sequence[Example]) -> float:
        tokens, divergence = sum(len(example.targets) for example in batch), 0.0
        random = np.random.default_rng([self._seed, self.done, 1])
        taught = [each for one in batch for each in (one, *self._phrases.near(one, random))]
        with torch.enable_grad():
            for group in in_passes(self._model, taught):
                loss = losses(self._model, group)
                bans = _REFUSAL_WEIGHT * loss.refusal + _PHRASE_WEIGHT * loss.phrases
                ((loss.divergence + bans) / tokens).backward()
                divergence += loss.divergence.item() / tokens
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            hint = "bake into a new folder with a lower --learning-rate"
            hint += ", or --dtype float32" * (self._model.dtype is not torch.float32)
            raise ModelError(f"training diverged at step {self.done + 1}", hint=hint)
        for settings in self._optimizer.param_groups:
            settings["lr"] = self._training.learning_rate * self._schedule(self.done + 1)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return divergence

    def _save(self) -> None:
        weights = {name: weight.detach() for name, weight in self._weights.items()}
        state = {"step": self.done, "weights": weights, "optimizer": self._optimizer.state_dict()}
        with replacing_bytes(self._checkpoint) as file:
            torch.save(state, file)


@torch.no_grad()
def mean_divergence(model: Any, records: Iterable[Record]) -> float:
    """The model's KL from the teacher, in nats a token of the teacher's replies."""
    examples = [example for record in records for example in examples_in(record)]
    total = sum(losses(model, group).divergence.item() for group in in_passes(model, examples))
    return max(0.0, total / sum(len(example.targets) for example in examples))
