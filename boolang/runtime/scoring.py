"""Reading the program's distribution without choosing from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..bytecode.steps import Step
from ..common.display import brief, excerpt
from ..common.errors import ContextError, OptionError
from ..common.options import Options
from ..common.terms import DEFAULT_DIALECT
from .encoding import check_unicode
from .generation import Piece
from .job import Footprint, Job, Task
from .judges import Candidates
from .model import Query
from .operators import Prediction
from .policy import Policy, no_token_left
from .prompt import Prompt, View
from .transcript import Detokenizer

Continuations = Sequence[str | Sequence[int]]


class Scoring(NamedTuple):
    """One way of scoring the same logits."""

    steps: tuple[Step, ...]
    options: Options


class ScoringJob(Job):
    scores: list[float]
    """Each continuation's score, once the job is done."""

    token_ids: list[list[int]]
    """Each continuation's tokens."""

    def __init__(
        self, prompt: Prompt, continuations: Continuations, others: Sequence[Scoring] = ()
    ) -> None:
        if isinstance(continuations, str):
            raise OptionError("continuations must be a list of texts, not one text")
        self._settings = [Scoring(prompt.binding.steps, prompt.options), *others]
        for setting in self._settings:
            _check_rule(prompt, setting)
        self._continuations = list(continuations)
        self.token_ids = [_tokens(prompt, text) for text in self._continuations]
        longest = max(map(len, self.token_ids), default=0)

        max_rows = min(model.backend.max_rows for model in prompt.views.by_model)
        self._stride = max(1, min(longest, max_rows // len(prompt.views)))
        while self._stride > 1 and not Footprint.of(prompt.views, longest, self._stride).fits:
            self._stride //= 2
        is_calibrated = any(setting.options.rule == "calibrated" for setting in self._settings)
        super().__init__(prompt, Footprint.of(prompt.views, longest, self._stride), is_calibrated)

        # Settings that differ in `per` alone share their sums, and `whole` needs only the views'.
        count = len(self.token_ids)
        self._policies = {_arithmetic(each): Policy(*each) for each in self._settings}
        self._sums: dict[object, dict[str, list[float]]] = {}
        for setting in self._settings:
            if (rule := setting.options.rule) != "whole":
                self._sums.setdefault(_arithmetic(setting), {})[rule] = [0.0] * count
        self._view_sums: dict[View, list[list[float]]] = {}
        if any(setting.options.rule == "whole" for setting in self._settings):
            self._view_sums = {view: [[0.0, 0.0] for _ in range(count)] for view in prompt.views}
        self._is_greedy = [self._settings[0].options.rule != "whole"] * count
        self._positions_left = sum(len(tokens[1:]) for tokens in self.token_ids) + (longest > 0)
        self.scores = [0.0] * count
        self.sweep = [self.scores] * len(self._settings)
        if count and not longest:
            self._conclude()

    def _tasks(self) -> Iterator[Task]:
        """All continuations have their first position in common, and the longest reads it."""
        lengths = list(map(len, self.token_ids))
        longest = lengths.index(max(lengths)) if lengths else None
        for index, length in enumerate(lengths):
            if (start := int(index != longest)) < length:
                yield _Continuation(self, index, start)

    def _take(self, index: int, position: int, logprobs: Mapping[View, Tensor]) -> None:
        indices = [index] if position else [i for i, ids in enumerate(self.token_ids) if ids]
        for group in [[i] for i in indices] if self._prompt.has_judges else [indices]:
            tokens = [self.token_ids[i][position] for i in group]
            self._add_to_view_sums(group, tokens, logprobs)
            for arithmetic, sums in self._sums.items():
                registers = self._registers(logprobs, self.token_ids[group[0]], position)
                result = self._policies[arithmetic].evaluate(registers)
                for rule, totals in sums.items():
                    scores = result.calibrated() if rule == "calibrated" else None
                    scores = result.logprobs.log_softmax(-1) if scores is None else scores
                    values = _values(scores, tokens)
                    for i, value in zip(group, values, strict=True):
                        totals[i] += value
                    if arithmetic == _arithmetic(self._settings[0]):
                        best = float(scores.max())
                        for i, value in zip(group, values, strict=True):
                            self._is_greedy[i] &= value == best
        self._positions_left -= 1
        if not self._positions_left:
            self._conclude()

    def _registers(
        self, logprobs: Mapping[View, Tensor], tokens: Sequence[int], position: int
    ) -> list[Prediction]:
        prompt = self._prompt
        if not prompt.has_judges:
            return prompt.registers(logprobs)
        detokenizer = prompt.detokenizer()
        written = "".join(map(detokenizer.push, tokens[:position]))
        candidates = Candidates(written, detokenizer.peek, scored=[tokens[position]])
        return prompt.registers(logprobs, candidates)

    def _add_to_view_sums(
        self, indices: Sequence[int], tokens: Sequence[int], logprobs: Mapping[View, Tensor]
    ) -> None:
        """Each view has two sums. The second has no -inf, and is what `~` divides by."""
        for view, sums in self._view_sums.items():
            for index, value in zip(indices, _values(logprobs[view], tokens), strict=True):
                sums[index][0] += value
                if value == -math.inf:
                    value = float(logprobs[view].nan_to_num(neginf=0).min())
                sums[index][1] += value

    def _conclude(self) -> None:
        self.sweep = [self._scores(setting) for setting in self._settings]
        self.scores = self.sweep[0]

    def _scores(self, setting: Scoring) -> list[float]:
        rule, per = setting.options.rule, setting.options.per
        if rule == "whole":
            sums = self._view_sums.items()
            logprobs = {view: torch.tensor(each, dtype=torch.float64) for view, each in sums}
            result = self._policies[_arithmetic(setting)].evaluate(self._prompt.registers(logprobs))
            totals = result.logprobs[:, 0].tolist()
        else:
            totals = self._sums[_arithmetic(setting)][rule]
        return [total / max(self._length(index, per), 1) for index, total in enumerate(totals)]

    def _length(self, index: int, per: str | None) -> int:
        text, tokens = self._continuations[index], self.token_ids[index]
        if per == "char":
            return len(text if isinstance(text, str) else self._prompt.tokenizer.decode(tokens))
        return len(tokens) if per == "token" else 1


def _arithmetic(setting: Scoring) -> object:
    return setting.steps, setting.options.overlap


def _values(logprobs: Tensor, tokens: Sequence[int]) -> list[float]:
    """A tokenizer may have ids past the model's last, and those are ruled out."""
    values = [float(logprobs[token]) if token < len(logprobs) else -math.inf for token in tokens]
    if any(map(math.isnan, values)):
        raise no_token_left()
    return values


def _check_rule(prompt: Prompt, setting: Scoring) -> None:
    obstacles = {
        "an auto weight": any(step.auto for step in setting.steps),
        "a judge": prompt.has_judges,
        "balance": setting.options.balance,
        "the promptarray dialect": prompt.program.header.dialect not in (None, DEFAULT_DIALECT),
    }
    for obstacle, is_there in obstacles.items():
        if is_there and setting.options.rule == "whole":
            message = f"rule whole cannot be used with {obstacle}, which works a token at a time"
            raise OptionError(message, hint="use rule token or calibrated")


def check_token_ids(ids: object, size: int, what: str) -> list[int]:
    if isinstance(ids, Sequence) and all(isinstance(i, int) and 0 <= i < size for i in ids):
        return [int(token) for token in ids]
    raise OptionError(f"{what} must be text or token ids below {size:,}, not {brief(ids)}")


def _tokens(prompt: Prompt, continuation: str | Sequence[int]) -> list[int]:
    if isinstance(continuation, str):
        check_unicode(continuation, "a continuation")
        tokens = prompt.encode_continuation(continuation)
    else:
        tokens = check_token_ids(continuation, prompt.tokenizer.size, "a continuation")
    shared = min(model.tokenizer.size for model in prompt.views.by_model)
    if max(tokens, default=0) >= shared:
        raise OptionError(f"a continuation has token {max(tokens)}, which not every model has")
    if len(tokens) > prompt.room + 1:  # the last token is predicted, but never fed
        raise ContextError(
            f"the continuation {excerpt(str(continuation))} has {len(tokens):,} tokens, and the "
            f"model's context leaves room for {prompt.room + 1:,}"
        )
    return tokens


class _Continuation(Task):
    """Its positions come from one row for each variant, as many in a pass as there is room for."""

    def __init__(self, job: ScoringJob, index: int, start: int) -> None:
        self._job, self._index, self._tokens = job, index, job.token_ids[index]
        self._move_to(start)
        self.size = len(job._prompt.views) * len(self._positions)

    def _move_to(self, start: int) -> None:
        self._positions = range(start, min(start + self._job._stride, len(self._tokens)))
        self.is_done = not self._positions

    def queries(self, batch_rows: int) -> list[Query]:
        fed = self._tokens[: self._positions[-1]]
        return self._job._prompt.views.queries(fed, len(self._positions))

    def advance(self, logits: Sequence[Tensor]) -> None:
        # A position at a time keeps the vectors in the processor's cache.
        for offset, position in enumerate(self._positions):
            self._job._take(self._index, position, self._job._prompt.logprobs(logits, offset))
        self._move_to(self._positions.stop)


class EchoJob(ScoringJob):
    """Each token of a text with its log-probability. The prompt is the text's first token."""

    def __init__(self, prompt: Prompt, rest: Sequence[int], top_count: int) -> None:
        super().__init__(prompt, [rest])
        self._top_count = top_count
        self._detokenizer = Detokenizer(prompt.tokenizer, ())
        self.pieces = [self._piece(prompt.first.tokens[0])]

    def _take(self, index: int, position: int, logprobs: Mapping[View, Tensor]) -> None:
        piece, plain = self._piece(self.token_ids[0][position]), logprobs[self._prompt.first]
        piece._measure(plain, plain, self._top_count)
        self.pieces.append(piece)

    def _piece(self, token: int) -> Piece:
        piece = Piece(self._detokenizer.push(token))
        piece.sample, piece.token_id, piece.finish_reason = 0, token, None
        return piece


class DistributionJob(Job, Task):
    logprobs: Tensor

    def __init__(self, prompt: Prompt) -> None:
        super().__init__(prompt, Footprint.of(prompt.views, 0), samples=False)
        self.size = len(prompt.views)

    def _tasks(self) -> Iterator[Task]:
        yield self

    def queries(self, batch_rows: int) -> list[Query]:
        return self._prompt.views.queries([])

    def advance(self, logits: Sequence[Tensor]) -> None:
        prompt = self._prompt
        candidates = Candidates("", prompt.detokenizer().peek)
        registers = prompt.registers(prompt.logprobs(logits), candidates)
        result = Policy(prompt.binding.steps, prompt.options).evaluate(registers)
        self.logprobs = result.logprobs.log_softmax(-1)
        if self.logprobs.isnan().any():
            raise no_token_left()
        self.is_done = True
