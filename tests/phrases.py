"""For the tests of bans: a matcher that is plain and slow, and models that write in words."""

import math
import re

import torch

import boolang

PHRASES = ["a", "ab", "a b", "ab*", "b a*", "c", "cab", "b, a", ".", "a.", "b c a", "Ab cAb"]
REGEXES = [
    *("ab", "(?i)a+ b", "a[^.]{1,4}c", r"\bab\b", r"b\B", "ab$", "^ab", "(?m)^b", r"c\Z"),
    *("a(?=b ?c)", "a(?!b ?c)", "(?<=a )b", "(?<!a)b", r"(\w) \1", "abca|bc", "b.*c"),
]


def holds_ban(text, phrases, regexes=()):
    """For ASCII letters outside quotes."""
    patterns = list(regexes)
    for phrase in phrases:
        left = "(?<![a-z])" * phrase[0].isalpha()
        right = "(?![a-z])" * phrase[-1].isalpha()
        words = map(re.escape, phrase.removesuffix("*").split())
        patterns.append("(?i)" + left + r"\s+".join(words) + right)
    return any(re.search(pattern, text) for pattern in patterns)


class Pieces(boolang.Tokenizer):
    """The 256 bytes, EOS, and the given longer pieces. It takes the longest that fits."""

    eos_id = 256

    def __init__(self, pieces):
        self.pieces = [*(bytes([byte]) for byte in range(256)), b"", *map(str.encode, pieces)]
        self.size = len(self.pieces)

    def encode(self, text, special=False):
        data, tokens = text.encode(), []
        while data:
            fitting = (i for i, piece in enumerate(self.pieces) if data.startswith(piece))
            tokens.append(max(fitting, key=lambda i: len(self.pieces[i])))
            data = data[len(self.pieces[tokens[-1]]) :]
        return tokens

    def decode(self, ids, special=False):
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace")

    def token_bytes(self, token):
        return self.pieces[token]


def replying_vm(*replies, weights=None):
    """Answers the program `>` with one of these, whose tokens `|` divides. The first is likeliest.

    Off these paths, every token is as unlikely as any other.
    """
    scripts = [reply.split("|") for reply in replies]
    tokenizer = Pieces(sorted({piece for script in scripts for piece in script if piece[1:]}))
    paths = [[*(t for p in script for t in tokenizer.encode(p)), 256] for script in scripts]
    weights = weights or [0.1**rank for rank in range(len(replies))]

    def logits(tokens):
        output, odds = tokens[1:], torch.full([tokenizer.size], math.exp(-30))
        for path, weight in zip(paths, weights, strict=True):
            if path[: len(output)] == output:
                odds[path[len(output)]] += weight
        return odds.log()

    return boolang.VM(boolang.FunctionBackend(logits, tokenizer))
