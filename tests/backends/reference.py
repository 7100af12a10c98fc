"""What every backend must equal: separate, uncached passes of the model's own class."""

import functools

import torch

from boolang import Row
from boolang.testing import check_backend

from ..models import toy_backend, uncached_logprobs


@torch.no_grad()
def separate_pass(model, row):
    config, tokens = model.config, torch.tensor([row.tokens])
    if config.is_encoder_decoder:
        output = torch.tensor([[config.decoder_start_token_id, *row.output]])
        return model(torch.tensor([row.prompt]), decoder_input_ids=output).logits[0, -1]
    if config.model_type == "xlm":
        tokens = torch.tensor([[*row.tokens, config.mask_token_id]])
        return model(tokens, langs=torch.full_like(tokens, config.lang_id)).logits[0, -1]
    if config.model_type == "xlnet":
        is_last = (torch.arange(tokens.shape[1] + 1) == tokens.shape[1]).float()
        hidden, target = is_last.expand(1, len(is_last), -1), is_last[None, None]
        tokens = torch.tensor([[*row.tokens, 0]])
        return model(tokens, perm_mask=hidden, target_mapping=target, use_mems=False).logits[0, 0]
    return uncached_logprobs(model, row.tokens)


def check_against_passes(backend, model, tolerance=1e-3, steps=6):
    check_backend(backend, contract_reference(model, steps), tolerance, steps)


def contract_reference(model, steps=6):
    """For `check_backend`. To save time, texts of one length share a pass, with no padding."""
    texts = _contract_texts(steps)
    is_plain = not (model.config.is_encoder_decoder or model.config.model_type in ("xlm", "xlnet"))

    @functools.cache
    @torch.no_grad()
    def passes(length):
        batch = [text for text in texts if len(text) == length]
        return dict(zip(batch, model(input_ids=torch.tensor(batch)).logits[:, -1], strict=True))

    @functools.cache
    def logits(prompt, output):
        if is_plain and (text := prompt + output) in texts:
            return passes(len(text))[text]
        return separate_pass(model, Row(prompt, list(output)))

    return lambda row: logits(row.prompt, tuple(row.output))


@functools.cache
def _contract_texts(steps):
    """The token sequences that `check_backend` asks about, with the byte tokenizer."""
    texts = {}

    def note(tokens):
        return texts.setdefault(tuple(tokens), torch.zeros(1))

    check_backend(toy_backend(note), steps=steps)
    return texts.keys()
