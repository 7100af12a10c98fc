"""A program made ready for its models: its variants as tokens, and their logits as registers."""

import copy
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn import functional

from ..backends.base import Row
from ..bytecode.binding import Variant, variant_text
from ..bytecode.program import bind, unused_parameters
from ..bytecode.request import Request
from ..common.display import excerpt
from ..common.errors import BoolangWarning, ContextError, ModelError
from ..common.limits import LONGEST_TOKEN
from ..common.options import flag_name
from ..common.terms import Op
from .encoding import Rendering
from .judges import Candidates, JudgedVariant, JudgeFunction
from .model import Model, Query
from .operators import Prediction, to_logprobs
from .transcript import Detokenizer


@dataclass(frozen=True, eq=False)
class View:
    model: Model
    tokens: tuple[int, ...]
    start: int = 0
    """With `last`: how many tokens stay in front of the window."""
    last: int | None = None

    @property
    def room(self) -> float:
        """How many tokens of output fit."""
        backend = self.model.backend
        context = backend.context_length or math.inf
        if self.last and self.start + self.last <= context:
            return math.inf
        return context - (1 if backend.encoder_decoder else len(self.tokens))

    def window(self, output: Sequence[int]) -> tuple[int, ...]:
        assert self.last
        seen = (*self.tokens[self.start :], *output[-self.last :])
        return self.tokens[: self.start] + seen[-self.last :]


class Views:
    """A program's distinct variants, by model."""

    def __init__(self, views: Iterable[View]) -> None:
        self.by_model: dict[Model, list[View]] = {}
        for view in views:
            self.by_model.setdefault(view.model, []).append(view)
        self._all = [view for group in self.by_model.values() for view in group]

    def __iter__(self) -> Iterator[View]:
        """In the order of their logits."""
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    @cached_property
    def shared(self) -> dict[View, int]:
        """Each view, with the length of the prefix that one before it has too."""
        lengths = {}
        for group in self.by_model.values():
            previous: tuple[int, ...] = ()
            for view in sorted(group, key=lambda view: view.tokens):
                lengths[view] = len(os.path.commonprefix([previous, view.tokens]))
                previous = view.tokens
        return lengths

    def distinct_tokens(self, model: Model) -> int:
        return sum(len(view.tokens) - self.shared[view] for view in self.by_model[model])

    def moved(self, old: Model, new: Model) -> dict[View, View]:
        """Each view, mapped to the same view with one model in place of another."""
        return {view: replace(view, model=new) if view.model is old else view for view in self}

    def queries(
        self, output: list[int], count: int = 1, rows: dict[View, Row] | None = None
    ) -> list[Query]:
        """Asks for the last `count` positions of each view, after this output.

        `rows` keeps the rows from step to step, for an output that grows in place.
        """
        rows = {} if rows is None else rows
        queries = []
        for model, group in self.by_model.items():
            query = Query(model, [], [])
            for view in group:
                if view.last:  # a window has moved at each position, so each is a row of its own
                    ends = range(len(output) - count + 1, len(output) + 1)
                    query.rows.extend(Row(view.window(output[:end]), []) for end in ends)
                    query.counts.extend([1] * count)
                else:
                    query.rows.append(rows.setdefault(view, Row(view.tokens, output)))
                    query.counts.append(count)
            queries.append(query)
        return queries


class Prompt:
    def __init__(
        self,
        request: Request,
        model: Model,
        models: Mapping[str, Model],
        judges: Mapping[str, JudgeFunction],
        skips_reasoning: bool = False,
    ) -> None:
        """With `skips_reasoning`, a reasoning model's variants end where its answer begins."""
        self.request, self.program, self.options = request, request.program, request.options
        self.model, self.tokenizer = model, model.tokenizer
        self.binding = bind(self.program, request.params, self.options.balance)
        self.is_chat = self.options.chat or any(each[0].role for each in self.binding.variants)
        self._warnings = [*request.warnings, *unused_parameters(self.program, request.params)]
        self._rendering = Rendering("", {}, False)
        self._skips_reasoning = skips_reasoning

        if request.token_ids is None:
            self._sources = self._find_sources(models, judges)
        else:
            self._sources = [_fitted(View(model, tuple(request.token_ids)), "variant 0", ())]
        views = [source for source in self._sources if isinstance(source, View)]
        self.first = self.plain = views[0]
        """`plain` is what a token is compared with. It is variant 0, but in a tuned program."""
        if self.program.plain_load is not None and (
            request.explain or request.logprobs is not None
        ):
            self.plain = self._plain_view(models, views)
        self.views = Views(dict.fromkeys([*views, self.plain]))
        self.has_judges = any(isinstance(source, JudgedVariant) for source in self._sources)
        self.room = min(view.room for view in self.views)
        """How many tokens fit after the longest variant."""
        self.eos_ids = frozenset(i for model in self.views.by_model for i in model.backend.eos_ids)

    @property
    def preceding_tokens(self) -> tuple[int, ...]:
        """The tokens that the output follows."""
        return () if self.first.model.backend.encoder_decoder else self.first.tokens

    @property
    def starts_reply(self) -> bool:
        """Whether the output opens a chat message, and so is a text of its own."""
        return self._rendering.opens_reply

    def detokenizer(self) -> Detokenizer:
        """SentencePiece drops the space before a text's first word, so a reply gets no context."""
        return Detokenizer(self.tokenizer, () if self.starts_reply else self.preceding_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Its tokens as the model would write them: with SentencePiece, a reply starts `▁Yes`."""
        tokenizer, last = self.tokenizer, self.preceding_tokens[-1:]
        if self.starts_reply and last and not tokenizer.spell(last[0])[-1:].isspace():
            own = tokenizer.encode(text)
            if not text[:1].isspace() and tokenizer.decode(own) == text:
                return own
        return tokenizer.encode_after(self.preceding_text, text)

    @property
    def preceding_text(self) -> str:
        return "" if self.first.model.backend.encoder_decoder else self._rendering.text

    @property
    def open_turn(self) -> str:
        """The reasoning that the prompt has opened, from its marker on."""
        return self.first.model.encoder.open_turn(self._rendering)

    def warnings(self, samples: bool) -> list[BoolangWarning]:
        """`samples` says that the program's result will be calibrated."""
        found = self.binding.warnings(self.is_chat, samples=samples, balance=self.options.balance)
        return list({warning.message: warning for warning in self._warnings + found}.values())

    def warn_of_unused_options(self, usable: Collection[str]) -> None:
        """Warn of each given option that this kind of call, or this program, has no use for."""
        options = self.options
        needs = {
            "template_args": (self.is_chat, "a chat"),
            "backtrack": (options.backtrack or bool(options.ban or options.ban_regex), "a ban"),
            "judge_top_k": (self.has_judges, "a judge"),
            "overlap": (any(step.op is Op.PA_OR for step in self.binding.steps), "promptarray's |"),
        }
        for name in self.request.given:
            is_met, need = needs.get(name, (True, ""))
            if name not in usable or not is_met:
                where = f"without {need}" if need else "on this kind of call"
                self._warnings.append(BoolangWarning(f"{flag_name(name)} has no effect {where}"))

    def on(self, draft: Model) -> "Prompt":
        """The same tokens, with another model in place of the main one."""
        moved = self.views.moved(self.model, draft)
        other = copy.copy(self)
        other._sources = [moved[s] if isinstance(s, View) else s for s in self._sources]
        other.views = Views(moved.values())
        other.room = min(view.room for view in other.views)
        return other

    def logprobs(
        self, logits: Sequence[Tensor], position: int = 0, *, waits: bool = True
    ) -> dict[View, Tensor]:
        """Each view's log-probabilities at one of the positions that `views.queries` asked for.

        NaN is an error. If the host must not wait for a GPU to say so, one NaN turns them all to
        NaN instead, which leaves no token to draw.
        """
        blocks = []
        for (model, group), block in zip(self.views.by_model.items(), logits, strict=True):
            stride = len(block) // len(group)
            blocks.append(to_logprobs(block[position::stride, : model.tokenizer.size]))
        if list(self.views.by_model) != [self.model]:
            blocks = _over_shared_tokens(blocks, self.tokenizer.size)
        # Normalising spreads one NaN over its row.
        total = reduce(torch.add, (block[:, 0].sum() for block in blocks))
        if not (waits or total.is_cpu):
            blocks = [block.masked_fill_(total.isnan(), math.nan) for block in blocks]
        elif math.isnan(total):
            hint = (
                "if the model is in float16, run it in float32, or in bfloat16 if the card has it"
            )
            raise ModelError("the model gave NaN, or ruled out every token", hint=hint)
        return dict(zip(self.views, (row for block in blocks for row in block), strict=True))

    def registers(
        self, logprobs: Mapping[View, Tensor], candidates: Candidates | None = None
    ) -> list[Prediction]:
        """What each register starts as. Without candidates, judges have no say."""
        return [
            logprobs[source]
            if isinstance(source, View)
            else (source.prediction(candidates) if candidates else torch.zeros_like)
            for source in self._sources
        ]

    def _find_sources(
        self, models: Mapping[str, Model], judges: Mapping[str, JudgeFunction]
    ) -> list[View | JudgedVariant]:
        """Where each register's prediction comes from. Equal variants get the same view."""
        by_variant: dict[object, View] = {}
        by_tokens: dict[object, View] = {}
        sources: list[View | JudgedVariant] = []
        for register, variant in enumerate(self.binding.variants):
            name, last, judge = self.binding.directives[register]
            if judge:
                function = judges[judge.name]
                if check_label := getattr(function, "check_label", None):
                    check_label(judge.label)
                text = "\n".join(message.text for message in variant)
                top_k = self.options.judge_top_k
                sources.append(JudgedVariant(judge, function, text, last, self.tokenizer, top_k))
                continue
            model = models[name] if name else self.model
            if (key := (variant, model, last)) not in by_variant:
                view, rendering = self._view(f"variant {register}", variant, model, last)
                if register == 0:
                    self._rendering = rendering
                by_variant[key] = by_tokens.setdefault((view.tokens, model, last), view)
            sources.append(by_variant[key])
        return sources

    def _plain_view(self, models: Mapping[str, Model], others: Sequence[View]) -> View:
        binding = bind(self.program.plain(), self.request.params)
        (variant,), ((name, last, _),) = binding.variants, binding.directives
        view, _ = self._view(
            "the plain prompt", variant, models[name] if name else self.model, last
        )
        return next((other for other in others if vars(other) == vars(view)), view)

    def _view(
        self, label: str, variant: Variant, model: Model, last: int | None
    ) -> tuple[View, Rendering]:
        backend = model.backend
        if last and backend.encoder_decoder:
            message = "\\[last] needs a model whose output extends its prompt"
            raise ModelError(message, hint="use a decoder-only model, such as GPT-2")
        size = sum(len(message.text) for message in variant)
        if not last and size > (backend.context_length or math.inf) * LONGEST_TOKEN:
            raise _too_long(label, variant, model, "far more tokens")
        arguments = self.options.template_args
        rendering = model.encoder.render(variant, self.is_chat, arguments, self._skips_reasoning)
        self._warnings += rendering.warnings
        view = View(model, *model.encoder.tokens(rendering, self.options.start_token), last)
        if last:
            view = View(model, view.window([]), view.start, last)
        return _fitted(view, label, variant), rendering


def _fitted(view: View, label: str, variant: Variant) -> View:
    if len(view.tokens) > (view.model.backend.context_length or math.inf):
        raise _too_long(label, variant, view.model, f"{len(view.tokens):,} tokens, more")
    return view


def _too_long(label: str, variant: Variant, model: Model, size: str) -> ContextError:
    text = variant_text(variant)
    return ContextError(
        f"{label} has {size} than the model's context of "
        f"{model.backend.context_length:,}" + (f": {excerpt(text)}" if text else ""),
        hint="shorten it, or use a model with a longer context",
    )


def _over_shared_tokens(blocks: Sequence[Tensor], width: int) -> list[Tensor]:
    """Several models' log-probabilities on one device, with the ids that one lacks ruled out."""
    shared = min(width, *(block.shape[1] for block in blocks))
    kept = [block[:, :shared].to(blocks[0].device) for block in blocks]
    if shared == width:
        return kept
    return [functional.pad(block, (0, width - shared), value=-math.inf) for block in kept]
