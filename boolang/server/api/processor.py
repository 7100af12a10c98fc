"""A request's body turned into orders."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...bytecode.conversation import BLANK
from ...bytecode.program import Program
from ...bytecode.request import Order
from ...common.display import listed
from ...common.errors import BoolangWarning, OptionError, did_you_mean
from ...common.options import CONSTRAINTS, Options, resolve_options
from ...vm import VM
from ..catalogue import Catalogue, Offer
from ..limits import check
from ..refusals import Refusal, blaming
from ..tools.calling import Calling
from .bodies import CompletionBody, Conversation, Generation
from .steering import Turns, from_source, from_text, guidance_scale
from .tool_use import ToolUse

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Commission(NamedTuple):
    """All that a request asks for."""

    model: str
    """As the server lists it, with no parameters."""
    orders: Sequence[Order]
    """One for each prompt."""
    n: int
    top_logprobs: int | None
    calling: Calling | None
    echoes: Sequence[str]


class Clerk:
    def __init__(self, catalogue: Catalogue, vm: VM, can_chat: bool) -> None:
        self._catalogue, self._limits = catalogue, catalogue.limits
        self._tokenizer, self._reads_prompt_apart = vm.tokenizer, vm.backend.encoder_decoder
        self._tool_use, self._can_chat = ToolUse(vm), can_chat

    def commission(self, body: Generation) -> Commission:
        offer = self._catalogue.find(body.model)
        given = body.options(self._limits)
        with blaming(body.prompt_field):
            orders = self._orders(offer, body)
        program = orders[0].program
        params = {**offer.params, **body.params}
        _check_params(program, set(program.parameters) - set(orders[0].params), params, body)

        options = self._options(program, given, body)
        if options["n"] > 1:
            with blaming("n"):
                self._limits.check_option("n", options["n"] * len(orders))
        warnings = self._template_args(options, body)
        if body.store:
            warnings.append(BoolangWarning("store has no effect: the server keeps nothing"))
        calling = grammar = None
        if isinstance(body, Conversation):
            with blaming("tools"):
                calling = self._tool_use.calling(
                    body, resolve_options(program.header.options, given)
                )
                grammar = calling.grammar() if calling else None
            if calling:
                tools = [function.for_template() for function in body.functions]
                options["template_args"] = {**options.get("template_args", {}), "tools": tools}
                options = {name: options[name] for name in options if name not in CONSTRAINTS}
                warnings += calling.warnings()
        orders = [
            replace(
                order,
                params={**params, **order.params},
                options=options,
                warnings=[*order.warnings, *warnings],
                grammar=grammar,
            )
            for order in orders
        ]
        with blaming(body.prompt_field):
            self._catalogue.check_size(orders)
        echoes = self._echoes(orders, offer, body) if isinstance(body, CompletionBody) else []
        return Commission(offer.name, orders, options["n"], body.top_count, calling, echoes)

    def _orders(self, offer: Offer, body: Generation) -> list[Order]:
        prompts: Sequence[str | Turns]
        warnings = []
        if isinstance(body, CompletionBody):
            most = max(self._limits.max_prompts, self._limits.max_n)
            check(len(body.prompt), most, "prompts", "--max-prompts")
            texts = [self._text(prompt, index) for index, prompt in enumerate(body.prompt)]
            is_plain = offer.program is BLANK and not body.boolang and guidance_scale(body) == 1
            prompts = texts
            if not is_plain and any(map(self._changes_as_text, body.prompt, texts)):
                message = "a program runs on text, and these token ids are not the text's own"
                warnings.append(BoolangWarning(message, hint="send the prompt as text"))
        else:
            assert isinstance(body, Conversation)
            self._check_chat_model()
            prompts = [self._tool_use.history(body.turns)]
        if body.boolang:
            orders = [from_source(self._catalogue, offer, prompts, body)]
        else:
            orders = from_text(offer, prompts, body)
        if isinstance(body, CompletionBody) and is_plain:
            orders = [
                order if isinstance(prompt, str) else replace(order, ids=prompt)
                for order, prompt in zip(orders, body.prompt, strict=True)
            ]
        return [replace(order, warnings=[*order.warnings, *warnings]) for order in orders]

    def _check_chat_model(self) -> None:
        """The VM's own hint is for someone who runs a program, and a client runs none."""
        if not (self._can_chat or self._tokenizer.chat_template):
            hint = f"use /v1/completions, or start the server with a chat model: -m {_CHAT_MODEL}"
            raise OptionError(f"{self._catalogue.model} has no chat template", hint=hint)

    def _text(self, prompt: object, index: int) -> str:
        if isinstance(prompt, str):
            return prompt
        size, name = self._tokenizer.size, f"prompt[{index}]"
        if not (isinstance(prompt, list) and prompt and all(type(t) is int for t in prompt)):
            raise Refusal(f"{name} is not valid. It should be a string, or token ids", name)
        if not 0 <= min(prompt) <= max(prompt) < size:
            raise Refusal(f"{name} is not valid. Token ids go from 0 to {size - 1:,}", name)
        self._limits.check_prompt_tokens(len(prompt))
        return self._tokenizer.decode(prompt)

    def _changes_as_text(self, prompt: str | list[int], text: str) -> bool:
        return not isinstance(prompt, str) and self._tokenizer.encode(text) != prompt

    def _options(self, program: Program, given: dict[str, Any], body: Generation) -> dict[str, Any]:
        """What overrides the header, with `n` and `max_tokens` settled."""
        header, most = program.header.options, self._limits.max_output_tokens
        # A chat application sets no length and expects a whole reply, and one only.
        length = most if isinstance(body, Conversation) else min(Options.max_tokens, most)
        options = {
            "n": header.get("n", 1) if body.boolang else 1,
            "max_tokens": header.get("max_tokens", length),
            "logprobs": body.top_count,
            **given,
        }
        if "ban" in given and not body.boolang:  # a client cannot lift what a served file bans
            options["ban"] = (*header.get("ban", ()), *given["ban"])
        return options

    def _template_args(self, options: dict[str, Any], body: Generation) -> list[BoolangWarning]:
        """Set them, and return the warnings of what the template has no place for."""
        source = self._tokenizer.chat_template or ""
        effort = body.effort if isinstance(body, Conversation) else None
        switches = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        known = {name: value for name, value in switches.items() if effort and name in source}
        with blaming("chat_template_kwargs"):
            given = self._limits.checked("template_args", body.chat_template_kwargs)
        if known or given:
            options["template_args"] = known | given
        if known or effort in (None, "none"):
            return []
        return [BoolangWarning("the reasoning effort has no effect: the chat template has none")]

    def _echoes(self, orders: Sequence[Order], offer: Offer, body: CompletionBody) -> list[str]:
        if not body.echo:
            return []
        is_steered = offer.program is not BLANK or body.boolang or len(orders[0].program.loads) > 1
        if body.logprobs is not None and is_steered:
            message = "echo with logprobs is for a plain prompt: a program steers only what follows"
            raise Refusal(message, "echo")
        if body.logprobs is not None and self._reads_prompt_apart:
            raise Refusal("an encoder-decoder model gives a prompt no log-probabilities", "echo")
        decode = self._tokenizer.decode
        return [p if isinstance(p, str) else decode(p, special=True) for p in body.prompt]


def _check_params(
    program: Program, own: Collection[str], params: Collection[str], body: Generation
) -> None:
    if (unknown := next((name for name in params if name not in own), None)) is not None:
        hint = did_you_mean(unknown[:100], own)
        if not own and not body.boolang:
            hint = 'text is literal unless the body has "boolang": true'
        error = OptionError(f"the program has no parameter {unknown!r:.100}", hint=hint)
        raise Refusal.of(error, "params" if unknown in body.params else "model")
    if missing := sorted(set(own) - {*program.header.params, *params}):
        message = f"params has no value for {listed(missing)}"
        hint = f"the model's name can give it too, as in NAME:{missing[0]}=VALUE"
        raise Refusal.of(OptionError(message, hint=hint), "params")
