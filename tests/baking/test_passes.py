"""The student's quick passes and its loss, against a plain pass a row and the textbook KL."""

import pytest
import torch

from boolang.baking import passes
from boolang.baking.passes import Example, in_passes, losses, reply_logits

from ..models import VOCABULARY, tiny_model

ANY = [[1], [1.0], []]
EXAMPLES = [
    Example([5, 6, 7, 8, 9], [10, 11, 12], [ANY] * 3),
    Example([5, 6, 7, 20], [21], [ANY]),
    Example([5, 6, 7, 20], [30, 31, 32, 33], [ANY] * 5),  # and then an EOS that it did not write
    Example([5, 6, 7, 8, 9, 10], [40, 41], [ANY] * 2),  # it branches off inside the first reply
]
MODELS = {
    **{family: (family, {}) for family in passes.PACKED_FAMILIES},
    "a short window": ("mistral", {"sliding_window": 3}),
    "capped logits": ("gemma2", {"final_logit_softcapping": 2.0}),
    "gpt2": ("gpt2", {}),
}


def plain_logits(model, examples):
    rows = [
        model(input_ids=torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :][: len(targets)]
        for prompt, reply, targets, _ in examples
    ]
    return torch.cat(rows)


@pytest.mark.parametrize("limit", [320, 4], ids=["kept", "recomputed"])
@pytest.mark.parametrize("name", MODELS)
def test_a_pass_has_the_logits_and_gradients_of_plain_ones(name, limit, monkeypatch):
    monkeypatch.setattr(passes, "pass_tokens", lambda device: limit)
    model = tiny_model(MODELS[name][0], **MODELS[name][1])
    results = []
    for forward in reply_logits, plain_logits:
        logits = forward(model, EXAMPLES)
        results.append([logits, *torch.autograd.grad(logits.sin().mean(), [*model.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def test_a_shared_system_message_counts_once_towards_a_pass(monkeypatch):
    monkeypatch.setattr(passes, "pass_tokens", lambda device: 13)
    assert [len(group) for group in in_passes(tiny_model("llama"), EXAMPLES)] == [4]
    assert [len(group) for group in in_passes(tiny_model("gpt2"), EXAMPLES)] == [1, 1, 1, 1]


def test_the_loss_is_kl_with_the_unlisted_tokens_as_one():
    model = tiny_model("llama")
    student = plain_logits(model, [Example([5, 6], [7, 8], [ANY] * 2)]).softmax(-1)
    whole = torch.rand(VOCABULARY).softmax(-1)
    targets = [[list(range(VOCABULARY)), whole.tolist(), []], [[3, 4], [0.7, 0.0], [4]]]
    loss = losses(model, [Example([5, 6], [7, 8], targets)])
    listed, refused = student[1, 3], student[1, 4]
    first = (whole * (whole / student[0]).log()).sum()
    second = 0.7 * (0.7 / listed).log() + 0.3 * (0.3 / (1 - listed - refused)).log()
    torch.testing.assert_close(loss.divergence, first + second, atol=1e-4, rtol=0)
    torch.testing.assert_close(loss.refusal, (torch.e**2 * refused / (1 - refused)).log1p())
