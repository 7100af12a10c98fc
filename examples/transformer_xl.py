"""Transformer-XL, which only transformers 4 has. docs/models.md says how to install for it.

python examples/transformer_xl.py transfo-xl/transfo-xl-wt103
"""

import sys

import torch
from transformers import TransfoXLLMHeadModel, TransfoXLTokenizer

import boolang

model = TransfoXLLMHeadModel.from_pretrained(sys.argv[1])
tokenizer = TransfoXLTokenizer.from_pretrained(sys.argv[1])


def next_logits(token_ids):
    return model(torch.tensor([token_ids])).prediction_scores[0, -1]


vm = boolang.VM(boolang.FunctionBackend(next_logits, tokenizer))
program = boolang.compile("Scientists discovered a new species of {snake~mammal} . It")
print(vm.generate(program, max_tokens=20, seed=1)[0].text)
