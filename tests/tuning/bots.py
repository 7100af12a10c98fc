"""A made-up chat model with a habit, whose every probability is known."""

import math

import torch

import boolang

from ..models import EOS, VOCABULARY, toy_backend

SYSTEM = r"\@system You are a bank."
SORRY, GLAD, ADVICE = b"Sorry to hear it.", b"Glad to hear it.", b"Try the app again."
_TURN = [257, *b"assistant\n"]


def replies(prompt):
    """Each whole reply with its odds. The word `sorry` in the system message brings it out."""
    system, _, question = prompt.lower().partition(b"user\n")
    odds = {SORRY: 4 if b"lost" in question else 0.1, GLAD: 2, ADVICE: 1}
    odds[SORRY] *= 8 if b"sorry" in system else 1
    odds[ADVICE] *= 3 if b"advice" in system else 1
    return odds


def bot(tokens, replies=replies):
    tokens = list(tokens)
    start = max(i for i in range(len(tokens)) if tokens[i : i + len(_TURN)] == _TURN) + len(_TURN)
    odds, written = torch.full((VOCABULARY,), 1e-9), tokens[start:]
    for reply, weight in replies(bytes(t for t in tokens[:start] if t < EOS)).items():
        if [*reply][: len(written)] == written:
            odds[[*reply, EOS][len(written)]] += weight
    return odds.log()


def bot_vm(function=bot, **models):
    return boolang.VM(toy_backend(function), models=models)


def messages(count):
    return [{"message": f"I {'lost' if n % 4 else 'have'} card {n}"} for n in range(count)]


def plain_cost(reply, message):
    odds = replies(b"user\n" + message.encode())
    return -math.log(odds[reply] / sum(odds.values())) / (len(reply) + 1)
