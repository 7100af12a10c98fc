"""A made-up chat model with a habit, whose every probability is known."""

import math

import numpy as np
import torch

import boolang

from ..models import EOS, VOCABULARY, toy_backend

SYSTEM = r"\@system You are a bank."
SORRY, GLAD, ADVICE = b"Sorry to hear it.", b"Glad to hear it.", b"Try the app again."


def replies(prompt):
    """Each whole reply with its odds. The word `sorry` in the system message brings it out."""
    system, _, question = prompt.lower().partition(b"user\n")
    odds = {SORRY: 4 if b"lost" in question else 0.1, GLAD: 2, ADVICE: 1}
    odds[SORRY] *= 8 if b"sorry" in system else 1
    odds[ADVICE] *= 3 if b"advice" in system else 1
    return odds


def bot(tokens, replies=replies):
    spelled = bytes(min(token, 255) for token in tokens)
    prompt, _, written = spelled.rpartition(b"\xffassistant\n")
    odds = np.full(VOCABULARY, 1e-9, np.float32)
    for reply, weight in replies(prompt.replace(b"\xff", b"")).items():
        if reply.startswith(written):
            odds[[*reply, EOS][len(written)]] += weight
    return torch.from_numpy(np.log(odds))


def bot_vm(function=bot, **models):
    return boolang.VM(toy_backend(function), models=models)


def messages(count):
    return [{"message": f"I {'lost' if n % 4 else 'have'} card {n}"} for n in range(count)]


def plain_cost(reply, message):
    odds = replies(b"user\n" + message.encode())
    return -math.log(odds[reply] / sum(odds.values())) / (len(reply) + 1)
