"""A backend of your own. The VM does the rest: python examples/own_backend.py"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import boolang


class PlainBackend(boolang.Backend):
    """One whole pass for each row: slow, but plainly right."""

    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name)
        context_length = self.model.config.max_position_embeddings
        super().__init__(AutoTokenizer.from_pretrained(name), context_length)

    def logits(self, rows):
        return torch.stack([self.model(torch.tensor([row.tokens])).logits[0, -1] for row in rows])


if __name__ == "__main__":
    vm = boolang.VM(PlainBackend("distilbert/distilgpt2"))
    program = boolang.compile("The best thing about {cats~dogs} is")
    print(vm.generate(program, max_tokens=20, seed=1)[0].text)
