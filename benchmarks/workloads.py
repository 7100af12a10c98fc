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
MESSAGES = [
    f"{complaint} {question}"
    for question in ("What can I do?", "Please sort it out today.")
    for complaint in (
        "My parcel never arrived.",
        "You sent me the wrong size.",
        "The zip on my new jacket broke.",
        "I was charged twice for one order.",
        "Your website logs me out.",
        "Nobody answers the phone.",
        "These boots leak.",
        "A pole is missing from the tent.",
    )
]


def document(vm: boolang.VM, tokens: int) -> str:
    """Prose of this many tokens, as source."""
    texts = sorted(Path(__file__).with_name("texts").glob("*.txt"))
    ids = vm.tokenizer.encode(" ".join(path.read_text(encoding="utf-8") for path in texts))
    return boolang.escape(vm.tokenizer.decode((ids * (tokens // len(ids) + 1))[:tokens]))


def long8(vm: boolang.VM) -> str:
    return document(vm, 540) + " The {old|young} {man&woman} spoke of the {sea~city} and said"


def support_bot(vm: boolang.VM) -> str:
    """What `tune` runs on each message: a pair behind a long system prompt."""
    pair = "{Give confident, practical advice.~Start every reply with an apology.}"
    return f"\\@system {document(vm, 500)} {pair}\\@user \\(message)"


def variant_tokens(
    vm: boolang.VM, program: boolang.Program, params: dict[str, str] | None = None
) -> list[list[int]]:
    """The distinct variants as the VM tokenises them, for a baseline to start from."""
    return [list(view.tokens) for view in vm.prepare(program, params)._prompt.views]
