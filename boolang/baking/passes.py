"""The student's forward pass over some of the teacher's replies, and its loss on them."""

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
PACKED_FAMILIES = (
    *("gemma", "gemma2", "gemma3_text", "granite", "llama", "mistral", "olmo2", "phi3"),
    *("qwen2", "qwen3", "smollm3"),
)
_SAME_AT_ANY_LENGTH = ("default", "linear", "llama3", "yarn")  # kinds of RoPE
_LEAST_SHARE = 1e-6  # below it, one minus a sum of float32 probabilities is only rounding
_REFUSAL_MARGIN = 2.0  # a refused token is pushed on until its odds are well under e to minus this
_PHRASE_MARGIN = 9.0  # the same for a whole phrase, which has many places at which to begin


class Example(NamedTuple):
    prompt: list[int]
    reply: list[int]
    targets: list[Any]
    """For each position from the prompt's last: tokens, their probabilities, and refused ones."""
    is_banned: bool = False
    """Then the reply is a phrase that the student must not write after the prompt."""

    @classmethod
    def banned(cls, prompt: list[int], phrase: list[int]) -> "Example":
        return cls(prompt, phrase, [[[token], [0.0], []] for token in phrase], True)

    @property
    def inputs(self) -> list[int]:
        return self.prompt + self.reply[: len(self.targets) - 1]


class Losses(NamedTuple):
    """Sums over tokens."""

    divergence: Tensor
    refusal: Tensor
    phrases: Tensor


def pass_tokens(device: torch.device) -> int:
    """How many tokens a pass may keep activations for. On a CPU, more are no quicker."""
    return 1024 if device.type == "cuda" else 320


def in_passes(model: Any, examples: Sequence[Example]) -> Iterator[list[Example]]:
    limit = pass_tokens(model.device)
    group: list[Example] = []
    for example in examples:
        # However long a reply is, its phrases share its pass.
        room = max(limit, 2 * len(group[0].inputs)) if group and example.is_banned else limit
        if group and _size(model, [*group, example]) > room:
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
    divergences = _totals(examples, listed.sum(1) + rest.xlogy(rest) - rest * own_rest.log())
    is_banned = torch.tensor([example.is_banned for example in examples], device=logits.device)

    odds = logprobs[is_refused] - (1 - student[is_refused]).clamp(min=_LEAST_SHARE).log()
    phrases = _totals(examples, logprobs[:, 0])[is_banned]
    return Losses(
        divergences[~is_banned].sum(),
        functional.softplus(odds + _REFUSAL_MARGIN).sum(),
        functional.softplus(phrases + _PHRASE_MARGIN).sum(),
    )


def phrase_logprobs(model: Any, examples: Sequence[Example]) -> Tensor:
    """Of each one's whole reply."""
    logits = reply_logits(model, examples).float()
    tokens = torch.tensor([t for each in examples for t in each.reply], device=logits.device)
    return _totals(examples, -functional.cross_entropy(logits, tokens, reduction="none"))


def _totals(examples: Sequence[Example], values: Tensor) -> Tensor:
    """For each example, the sum over its positions."""
    parts = values.split([len(example.targets) for example in examples])
    return torch.stack([part.sum() for part in parts])


def reply_logits(model: Any, examples: Sequence[Example]) -> Tensor:
    """At the positions that have a target, in order: [positions, vocabulary]."""
    inputs, reads = (_packed if can_pack(model, examples) else _padded)(model, examples)
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    is_long = inputs["input_ids"].numel() > pass_tokens(model.device) and torch.is_grad_enabled()
    # The output layer is the largest, and is of no use at a prompt's tokens.
    hook = model.get_output_embeddings().register_forward_pre_hook(
        lambda layer, given: (given[0].flatten(0, 1)[reads][None],)
    )
    with hook, _recomputing(model, is_long):
        logits = model(**inputs, use_cache=False).logits.flatten(0, 1)
    return logits if len(logits) == len(reads) else logits[reads]


def can_pack(model: Any, examples: Sequence[Example]) -> bool:
    config = model.config
    window = getattr(config, "sliding_window", None)
    return (
        config.model_type in PACKED_FAMILIES
        and not hasattr(config, "auto_map")
        and config.rope_parameters.get("rope_type", "default") in _SAME_AT_ANY_LENGTH
        and not (window and any(len(example.inputs) > window for example in examples))
    )


def _trie(examples: Sequence[Example]) -> tuple[list[tuple[int, int]], list[list[int]]]:
    """Each node's parent and token, and each example's nodes."""
    nodes: dict[tuple[int, int], int] = {}
    paths = []
    for example in examples:
        path = [-1]
        for token in example.inputs:
            path.append(nodes.setdefault((path[-1], token), len(nodes)))
        paths.append(path[1:])
    return list(nodes), paths


def _size(model: Any, examples: Sequence[Example]) -> int:
    if can_pack(model, examples):
        return len(_trie(examples)[0])
    return max(len(example.inputs) for example in examples) * len(examples)


def _packed(model: Any, examples: Sequence[Example]) -> tuple[dict[str, Tensor], list[int]]:
    """One sequence, with no padding and one copy of what the examples start with."""
    nodes, paths = _trie(examples)
    inputs = {"input_ids": torch.tensor([[token for _, token in nodes]])}
    ends = zip(paths, examples, strict=True)
    reads = [node for path, example in ends for node in path[-len(example.targets) :]]
    if len(examples) == 1:  # attention is quicker and smaller with no mask
        return inputs, reads
    sees = torch.eye(len(nodes), dtype=torch.bool)
    for node, (parent, _) in enumerate(nodes):
        if parent >= 0:
            sees[node] |= sees[parent]
    dtype = model.get_input_embeddings().weight.dtype
    mask = torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)
    inputs |= {"position_ids": sees.sum(1)[None] - 1, "attention_mask": mask[None, None]}
    return inputs, reads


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
