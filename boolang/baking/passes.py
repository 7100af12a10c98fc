"""The student's forward pass over some of the teacher's replies, and its loss on them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

# In these, a mask and positions alone say what a token sees.
_PACKED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_SAME_AT_ANY_LENGTH = ("default", "linear", "llama3", "yarn")  # kinds of RoPE
_LEAST_SHARE = 1e-6  # below it, one minus a sum of float32 probabilities is only rounding
_REFUSAL_MARGIN = 2.0  # a refused token is pushed on until its odds are well under e to minus this


class Example(NamedTuple):
    prompt: list[int]
    reply: list[int]
    targets: list[Any]
    """For each position from the prompt's last: tokens, their probabilities, and refused ones."""

    @property
    def inputs(self) -> list[int]:
        return self.prompt + self.reply[: len(self.targets) - 1]


class Losses(NamedTuple):
    """Sums over tokens."""

    divergence: Tensor
    refusal: Tensor


def pass_tokens(device: torch.device) -> int:
    """How many tokens a pass may keep activations for. On a CPU, more are no quicker."""
    return 1024 if device.type == "cuda" else 320


def in_passes(model: Any, examples: Sequence[Example]) -> Iterator[list[Example]]:
    limit = pass_tokens(model.device)
    group: list[Example] = []
    for example in examples:
        if group and _size(model, [*group, example]) > limit:
            yield group
            group = []
        group.append(example)
    if group:
        yield group


def losses(model: Any, examples: Sequence[Example]) -> Losses:
    """KL from the teacher, over its listed tokens and the sum of the rest. And refusals' odds."""
    logits = reply_logits(model, examples).float()  # [positions, vocabulary]
    targets = [target for example in examples for target in example.targets]
    width = max(len(tokens) for tokens, _, _ in targets)

    def padded(rows: Sequence[Sequence[Any]], filler: Any) -> Tensor:
        rows = [[*row, *[filler] * (width - len(row))] for row in rows]
        return torch.tensor(rows, device=logits.device)

    tokens = padded([tokens for tokens, _, _ in targets], -1)
    teacher = padded([shares for _, shares, _ in targets], 0.0).float()
    is_refused = padded([[t in refused for t in listed] for listed, _, refused in targets], False)
    logprobs = logits.gather(1, tokens.clamp(min=0)) - logits.logsumexp(1, keepdim=True)
    student = logprobs.exp() * (tokens >= 0)

    rest = (1 - teacher.sum(1)).clamp(min=0)
    own_rest = (1 - student.sum(1)).clamp(min=_LEAST_SHARE)
    listed = teacher.xlogy(teacher) - teacher * logprobs
    divergence = listed.sum() + (rest.xlogy(rest) - rest * own_rest.log()).sum()

    odds = logprobs[is_refused] - (1 - student[is_refused]).clamp(min=_LEAST_SHARE).log()
    return Losses(divergence, functional.softplus(odds + _REFUSAL_MARGIN).sum())


def reply_logits(model: Any, examples: Sequence[Example]) -> Tensor:
    """At the positions that have a target, in order: [positions, vocabulary]."""
    inputs, reads = (_packed if _can_pack(model, examples) else _padded)(model, examples)
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    is_long = inputs["input_ids"].numel() > pass_tokens(model.device) and torch.is_grad_enabled()
    # The output layer is the largest, and is of no use at a prompt's tokens.
    hook = model.get_output_embeddings().register_forward_pre_hook(
        lambda layer, given: (given[0].flatten(0, 1)[reads][None],)
    )
    with hook, _recomputing(model, is_long):
        logits = model(**inputs, use_cache=False).logits.flatten(0, 1)
    return logits if len(logits) == len(reads) else logits[reads]


def _can_pack(model: Any, examples: Sequence[Example]) -> bool:
    config = model.config
    window = getattr(config, "sliding_window", None)
    return (
        config.model_type in _PACKED_FAMILIES
        and not hasattr(config, "auto_map")
        and config.rope_parameters.get("rope_type", "default") in _SAME_AT_ANY_LENGTH
        and not (window and any(len(example.inputs) > window for example in examples))
    )


def _shared(examples: Sequence[Example]) -> int:
    """The length of the prefix that all prompts have. A prompt's last token is always its own."""
    return len(os.path.commonprefix([example.prompt[:-1] for example in examples]))


def _size(model: Any, examples: Sequence[Example]) -> int:
    lengths = [len(example.inputs) for example in examples]
    if _can_pack(model, examples):
        return sum(lengths) - _shared(examples) * (len(examples) - 1)
    return max(lengths) * len(examples)


def _packed(model: Any, examples: Sequence[Example]) -> tuple[dict[str, Tensor], list[int]]:
    """One sequence, with no padding and one copy of the system message."""
    shared = _shared(examples)
    tokens, positions, owners = examples[0].prompt[:shared], [*range(shared)], [-1] * shared
    reads: list[int] = []
    for index, example in enumerate(examples):
        own = example.inputs[shared:]
        tokens += own
        positions += range(shared, shared + len(own))
        owners += [index] * len(own)
        reads += range(len(tokens) - len(example.targets), len(tokens))
    if len(examples) == 1:  # attention is quicker and smaller with no mask
        return {"input_ids": torch.tensor([tokens])}, reads
    owner = torch.tensor(owners)
    sees = ((owner[:, None] == owner) | (owner == -1)).tril()
    dtype = model.get_input_embeddings().weight.dtype
    mask = torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
    inputs = {"input_ids": torch.tensor([tokens]), "position_ids": torch.tensor([positions])}
    return inputs | {"attention_mask": mask[None, None]}, reads


def _padded(model: Any, examples: Sequence[Example]) -> tuple[dict[str, Tensor], list[int]]:
    """A row each, padded on the right, where no token of a causal model looks."""
    rows = [example.inputs for example in examples]
    width = max(map(len, rows))
    reads = [
        index * width + position
        for index, (row, example) in enumerate(zip(rows, examples, strict=True))
        for position in range(len(row) - len(example.targets), len(row))
    ]
    return {"input_ids": torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])}, reads


@contextmanager
def _recomputing(model: Any, is_on: bool) -> Iterator[None]:
    """Gradient checkpointing. transformers' own switch works only with dropout on."""
    layers = [m for m in model.modules() if is_on and isinstance(m, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
