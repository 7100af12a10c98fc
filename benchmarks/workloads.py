"""The programs that the benchmarks time."""

from pathlib import Path

import boolang

TOKENS = 48
SNAKE = "Scientists recently discovered a new species of {}. Here is a description of it:"
WORKLOADS = {
    "plain": SNAKE.format("snake"),
    "pair": SNAKE.format("{snake~mammal}"),
    "seven": "{Hello|Greetings}. {We&{I~They}} welcome you to|Welcome to",
}


def document(vm: boolang.VM, tokens: int) -> str:
    """Prose of this many tokens, as source."""
    texts = sorted(Path(__file__).with_name("texts").glob("*.txt"))
    ids = vm.tokenizer.encode(" ".join(path.read_text(encoding="utf-8") for path in texts))
    return boolang.escape(vm.tokenizer.decode((ids * (tokens // len(ids) + 1))[:tokens]))


def long8(vm: boolang.VM) -> str:
    return document(vm, 540) + " The {old|young} {man&woman} spoke of the {sea~city} and said"


def variant_tokens(
    vm: boolang.VM, program: boolang.Program, params: dict[str, str] | None = None
) -> list[list[int]]:
    """The distinct variants as the VM tokenises them, for a baseline to start from."""
    return [list(view.tokens) for view in vm.prepare(program, params)._prompt.views]
