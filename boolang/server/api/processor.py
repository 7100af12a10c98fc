"""A body turned into the VM's requests, and those started."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from fastapi.concurrency import run_in_threadpool

from ...bytecode.binding import SYSTEM
from ...bytecode.conversation import BLANK
from ...bytecode.program import Program
from ...bytecode.request import Request
from ...common.bans import matcher_for
from ...common.display import listed
from ...common.errors import BoolangWarning, OptionError, did_you_mean
from ...common.grammar import check_without_model
from ...common.options import Options, resolve_options
from ...vm import VM, GenerationJob, engine_of
from ..catalogue import Catalogue, ServedModel
from ..limits import check
from ..refusals import Refusal, blaming, log
from ..streams import RequestStream, warnings_of
from ..tools.calling import Calling
from .bodies import CompletionBody, ConversationBody, GenerationBody
from .output import Echo, Output
from .steering import Turns, from_source, from_text, guidance_scale
from .tool_use import ToolUse

_CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Processor:
    def __init__(self, catalogue: Catalogue, vm: VM, can_chat: bool) -> None:
        self._catalogue, self._limits = catalogue, catalogue.limits
        self._tokenizer, self._reads_prompt_apart = vm.tokenizer, vm.backend.encoder_decoder
        self._vm, self._tool_use, self._can_chat = vm, ToolUse(vm), can_chat
        # An agent sends the same tools at every turn.
        self._log_once = lru_cache(maxsize=1024)(partial(log.warning, "%s"))

    async def start(self, body: GenerationBody, stream: RequestStream) -> Output:
        name = body.model or self._catalogue.default(is_source=body.boolang)
        served = self._catalogue.find(name)
        served = served._replace(params={**served.params, **body.params})
        with body.blaming_options():
            requests, calling = await run_in_threadpool(self._requests, served, body)
            texts = self._echoed(requests, served, body) if isinstance(body, CompletionBody) else []
            stream.stats.model = served.name
            jobs = await stream.prepare(requests)
        echoes = [Echo(text, ()) for text in texts]
        if texts and body.top_count is not None:
            echoes = await self._scored_echoes(texts, requests, jobs, stream)
        return Output(
            model=name,
            backend=self._vm.backend,
            requests=requests,
            calling=calling,
            echoes=echoes,
            prompt_tokens=stream.stats.prompt_tokens,
            warnings=warnings_of(jobs),
            steps=stream.start(jobs),
        )

    def _requests(
        self, served: ServedModel, body: GenerationBody
    ) -> tuple[list[Request], Calling | None]:
        """One for each prompt, and the tools that they may call."""
        self._limits.check_options(given := body.options())
        with blaming(body.prompt_field):
            requests = self._prompts(served, body)
        program, params = requests[0].program, served.params
        _check_params(program, set(program.parameters) - set(requests[0].params), params, body)

        given = self._options(program, given, body)
        if given["n"] > 1:
            self._limits.check_options({"n": given["n"] * len(requests)})
        warnings = self._template_args(given, body)
        warnings += map(BoolangWarning, body.without_effect())
        options = resolve_options(self._catalogue.model_options, program.header.options, given)
        calling = grammar = None
        forced: list[str] = []
        passed_over = [*body.answer_schema[1]]
        if isinstance(body, ConversationBody):
            with blaming("tools"):
                calling = self._tool_use.calling(body, options)
            if calling:
                check_without_model(options)  # a bad ban or answer's schema is not the tools' fault
                has_bans = options.ban or options.ban_regex
                bans = matcher_for(options.ban, options.ban_regex) if has_bans else None
                with blaming("tools"):
                    grammar, forced, unenforced = calling.grammar(bans)
                tools = self._tool_use.for_template(body.functions, calling.syntax)
                arguments = {**(options.template_args or {}), "tools": tools}
                options = replace(options, template_args=arguments)
                passed_over += unenforced
        for warning in passed_over:
            self._log_once(warning.message)
        requests = [
            replace(
                request,
                params={**params, **request.params},
                options=options,
                given=list(given),
                logprobs=body.top_count,
                grammar=grammar,
                forced_texts=forced,
                warnings=[*request.warnings, *warnings, *passed_over],
            )
            for request in requests
        ]
        with blaming(body.prompt_field):
            self._catalogue.check_size(requests)
        return requests, calling

    async def _scored_echoes(
        self,
        texts: Sequence[str],
        requests: Sequence[Request],
        jobs: Sequence[GenerationJob],
        stream: RequestStream,
    ) -> list[Echo]:
        with blaming("echo"):
            top = requests[0].logprobs or 0
            scorings = [engine_of(self._vm).echo(job.prompt_ids, top) for job in jobs]
        async for _ in stream.start(scorings):
            pass
        return [
            Echo.of(text, scoring.pieces, request.token_ids, self._tokenizer)
            for text, scoring, request in zip(texts, scorings, requests, strict=True)
        ]

    def _prompts(self, served: ServedModel, body: GenerationBody) -> list[Request]:
        prompts: Sequence[str | Turns]
        warnings = []
        if isinstance(body, CompletionBody):
            most = max(self._limits.max_prompts, self._limits.max_n)
            check(len(body.prompt), most, "prompts", "--max-prompts")
            texts = [self._text(prompt, index) for index, prompt in enumerate(body.prompt)]
            is_plain = served.program is BLANK and not body.boolang and guidance_scale(body) == 1
            prompts = texts
            if not is_plain and any(map(self._changes_as_text, body.prompt, texts)):
                message = "a program runs on text, and these token ids are not the text's own"
                warnings.append(BoolangWarning(message, hint="send the prompt as text"))
        else:
            assert isinstance(body, ConversationBody)
            self._check_chat_model()
            prompts = [self._tool_use.history(body.ended(body.turns))]
        if body.boolang:
            requests = [from_source(self._catalogue, served, prompts, body)]
        else:
            requests = from_text(served, prompts, body)
        if isinstance(body, CompletionBody) and is_plain:
            requests = [
                request if isinstance(prompt, str) else replace(request, token_ids=prompt)
                for request, prompt in zip(requests, body.prompt, strict=True)
            ]
        return [replace(request, warnings=[*request.warnings, *warnings]) for request in requests]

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

    def _options(
        self, program: Program, given: dict[str, Any], body: GenerationBody
    ) -> dict[str, Any]:
        """What overrides the header, with `n` and `max_tokens` settled."""
        header, most = program.header.options, self._limits.max_output_tokens
        # A chat application sets no length and expects a whole reply, and one only.
        length = most if isinstance(body, ConversationBody) else min(Options.max_tokens, most)
        return {
            "n": header.get("n", 1) if body.boolang else 1,
            "max_tokens": header.get("max_tokens", length),
            **given,
        }

    def _template_args(self, options: dict[str, Any], body: GenerationBody) -> list[BoolangWarning]:
        """Set them, and return the warnings of what the template has no place for."""
        source = self._tokenizer.chat_template or ""
        effort = body.effort if isinstance(body, ConversationBody) else None
        switches = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        known = {name: value for name, value in switches.items() if effort and name in source}
        given = body.chat_template_kwargs
        if known or given:
            options["template_args"] = known | given
        if known or effort in (None, "none"):
            return []
        return [BoolangWarning("the reasoning effort has no effect: the chat template has none")]

    def _echoed(
        self, requests: Sequence[Request], served: ServedModel, body: CompletionBody
    ) -> list[str]:
        if not body.echo:
            return []
        is_steered = (
            served.program is not BLANK or body.boolang or len(requests[0].program.loads) > 1
        )
        if body.logprobs is not None and is_steered:
            message = "echo with logprobs is for a plain prompt: a program steers only what follows"
            raise Refusal(message, "echo")
        if body.logprobs is not None and self._reads_prompt_apart:
            raise Refusal("an encoder-decoder model gives a prompt no log-probabilities", "echo")
        decode = self._tokenizer.decode
        return [p if isinstance(p, str) else decode(p, special=True) for p in body.prompt]


def _check_params(
    program: Program, own: Collection[str], params: Collection[str], body: GenerationBody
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
        if missing == [SYSTEM.name] and not body.boolang:
            hint = "a system message can give it too"
        raise Refusal.of(OptionError(message, hint=hint), "params")
