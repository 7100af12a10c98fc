"""Generating: each step of a sample turns its variants' logits into one token for all of them."""

import math
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from torch import Tensor

from ..backends.base import Row
from ..common.errors import BoolangWarning, OptionError
from ..common.options import about_option
from ..explanation import TokenRecord
from .backtracking import Backtracker, Bans
from .job import Footprint, Job, Task
from .judges import Candidates
from .model import Model, Query
from .operators import Prediction, Register
from .policy import NoTokenLeft, Policy
from .prompt import Prompt, View, Views
from .reasoning import THINK, ReasoningSplitter
from .speculation import Speculator, can_speculate
from .targets import Target, target_of
from .tracer import Tracer
from .transcript import Added, StopFilter, Transcript

if TYPE_CHECKING:
    from .constraints import Constraint

FinishReason = Literal["eos", "stop", "length", "context"]

_FEW_CHOICES = 16  # where the program allows fewer tokens, bans may leave none


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    """Every token chosen, the EOS token and those of a stop string included."""
    finish_reason: FinishReason
    reasoning: str | None = None
    """What a reasoning model wrote before its answer, which is `text`."""


class Piece(str):
    """The text that one token adds to a sample's answer. It is empty while text is held back."""

    sample: int
    token_id: int | None
    """None only in a sample that ends before its first token."""
    finish_reason: FinishReason | None
    """Set on a sample's last piece."""
    reasoning: str = ""
    """The text that the token adds to the sample's reasoning."""
    logprob: float | None = None
    """With `logprobs=`: the token's log-probability under the program, uncalibrated."""
    plain_logprob: float | None = None
    """With `logprobs=`: its log-probability under the plain prompt."""
    top_logprobs: Sequence[tuple[int, float]] = ()
    """With `logprobs=k`: the k likeliest token ids, each with its log-probability."""
    record: TokenRecord | None = None
    """With `explain=True`: what the operators did at this token."""

    _is_reasoning = False  # its markers too
    _target: Target | None = None

    @property
    def text(self) -> str:
        return str(self)

    def _measure(self, result: Tensor, plain: Tensor, top_count: int) -> None:
        assert self.token_id is not None
        logprobs = result.log_softmax(-1)
        top = logprobs.topk(min(top_count, len(logprobs)))
        self.logprob, self.plain_logprob = (
            float(logprobs[self.token_id]),
            float(plain[self.token_id]),
        )
        self.top_logprobs = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))


class GenerationJob(Job):
    def __init__(self, prompt: Prompt, grammar: str | None, draft: Model | None) -> None:
        options, steps = prompt.options, prompt.binding.steps
        if unknown := [i for i in options.logit_bias or () if int(i) >= prompt.tokenizer.size]:
            last = prompt.tokenizer.size - 1
            raise OptionError(f"logit-bias names token {unknown[0]}, and the last is {last}")
        self._token_limit = int(min(options.max_tokens, prompt.room))
        is_asked = draft is not None if options.speculate is None else options.speculate
        self._speculates = options.speculate is not False and can_speculate(prompt, is_asked)
        self._draft = prompt.on(draft) if draft and self._speculates else None
        views = Views(dict.fromkeys([*prompt.views, *(self._draft.views if self._draft else ())]))
        super().__init__(prompt, Footprint.of(views, self._token_limit), samples=True)
        self._views = views
        if is_asked and not self._speculates:
            message = "the draft model is not used" if draft else "speculate has no effect here"
            hint = "it needs the trie path or GGUF, and a program with no judge or \\[last]"
            self._warnings.append(BoolangWarning(message, hint=hint))

        if prompt.request.program.header.labels and grammar is None:
            message = "the header's labels are scored by batch and tune, and this writes free text"
            hint = "to write one of them here, give each to --choice"
            self._warnings.append(BoolangWarning(message, hint=hint))

        self._seed = secrets.randbits(64) if options.seed is None else options.seed
        self._policy = Policy(steps, options, prompt.request.logits_processors)
        self._draft_policy = Policy(steps, options)
        self._reasoning_policy = Policy((), replace(options, cutoff=0.0, logit_bias=None))
        with about_option("ban_regex"):
            self._bans = Bans(prompt) if options.ban or options.ban_regex else None
        self._constraint = None if grammar is None else _compiled(grammar, prompt)
        self._explain = prompt.request.explain
        # These would act on NaN before the draw finds it.
        self._checks_first = bool(
            self._bans or self._explain or prompt.has_judges or prompt.request.logits_processors
        )
        self._pieces: deque[Piece] = deque()  # another thread may add to it
        self._finished: dict[int, Completion] = {}

    @property
    def completions(self) -> list[Completion]:
        """The samples that have finished, in order."""
        return [self._finished[index] for index in sorted(self._finished)]

    def take_pieces(self) -> list[Piece]:
        """The pieces made since the last call."""
        return [self._pieces.popleft() for _ in range(len(self._pieces))]

    def _tasks(self) -> Iterator[Task]:
        samples = (_Sample(self, index) for index in range(self._prompt.options.n))
        return (sample for sample in samples if not sample.is_done)


def _compiled(grammar: str, prompt: Prompt) -> "Constraint":
    from .constraints import Constraint

    # At the start of a text, SentencePiece drops the space that it puts before every word.
    tokenizer, at_start = prompt.tokenizer, prompt.detokenizer().peek
    drops_space = any(tokenizer.spell(i) == " " + at_start(i) for i in tokenizer.encode("a a"))
    vocabulary, eos_ids = prompt.model.byte_vocabulary, prompt.eos_ids
    # A reply may begin with either kind of token, and any other text only with the space.
    leads = ([False, True] if prompt.starts_reply else [True]) if drops_space else [False]
    return Constraint.compile(grammar, vocabulary, eos_ids, leads)


def _transcript(prompt: Prompt) -> Transcript:
    tokenizer, markers = prompt.tokenizer, prompt.first.model.encoder.reasoning_markers
    markers = markers or (THINK if prompt.starts_reply else None)
    splitter = ReasoningSplitter(markers, tokenizer, prompt.open_turn)
    stops = StopFilter(prompt.options.stop, tokenizer.special_spellings)
    return Transcript(prompt.detokenizer(), splitter, stops)


class _Draw(NamedTuple):
    """A token, and what it was drawn from."""

    token: int
    result: Register
    scores: Tensor  # as the sampler had them, before temperature and truncation
    allowed: Tensor | None
    tracer: Tracer | None
    is_steered: bool


class _Sample(Task):
    def __init__(self, job: GenerationJob, index: int) -> None:
        self._job, self._index = job, index
        self._prompt = prompt = job._prompt
        self.size = len(prompt.views)
        self._output: list[int] = []  # one list for all rows: a token is appended to every variant
        self._rows: dict[View, Row] = {}
        self._transcript = _transcript(prompt)
        self._constraint = job._constraint and job._constraint.copy()
        bans = job._bans
        self._backtracker = Backtracker(bans, self._transcript, self._constraint) if bans else None
        self._held: deque[Piece] = deque()  # those that a ban could still take back
        self._speculator = None
        if job._speculates:
            self._speculator = Speculator(prompt, job._draft, job._draft_policy, self._key)
        if not job._token_limit:
            self._publish(self._piece(Added(), None, self._limit_reason()))

    def queries(self, batch_rows: int) -> list[Query]:
        views, output = self._prompt.views, self._output
        if speculator := self._speculator:
            speculator.plan(len(output), self._job._token_limit - len(output) - 1, batch_rows)
            if speculator.is_drafting or speculator.guesses:
                self._rows = {}  # they are released once others have been read
            if speculator.is_drafting:
                return speculator.draft_queries(output)
            if speculator.guesses:
                return views.queries(output + speculator.guesses, len(speculator.guesses) + 1)
        return views.queries(output, rows=self._rows)

    def advance(self, logits: Sequence[Tensor]) -> None:
        speculator = self._speculator
        if speculator and speculator.is_drafting:
            speculator.take_draft(logits, self._output)
            return
        position = 0
        while True:
            try:
                logprobs = self._prompt.logprobs(logits, position, waits=self._job._checks_first)
                is_written = self._write(logprobs)
            except NoTokenLeft:
                self._prompt.logprobs(logits, position)  # it raises if NaN is the cause
                raise
            if not is_written:
                self._go_back()
                return
            if self.is_done or not (speculator and speculator.confirm(self._output[-1])):
                return
            position += 1

    def _write(self, logprobs: dict[View, Tensor]) -> bool:
        """Choose a token and append it. Returns False if a ban sends the sample back."""
        reasoning = self._draw_reasoning(logprobs)
        try:
            draw = reasoning or self._draw_answer(logprobs)
        except NoTokenLeft as error:
            if not self._backtracker:
                raise
            self._backtracker.leave_dead_end(error)
            return False
        piece = self._append(draw.token, None if reasoning else self._constraint)
        self._describe(piece, draw, logprobs[self._prompt.plain])
        if self._backtracker:
            return self._hold(piece, draw, self._backtracker)
        self._publish(piece)
        return True

    def _draw_reasoning(self, logprobs: dict[View, Tensor]) -> _Draw | None:
        """The first variant's own next token, if that is still no part of the answer."""
        job, splitter, first = self._job, self._transcript.splitter, logprobs[self._prompt.first]
        if splitter.is_answering:
            return None
        token = job._reasoning_policy.choose(
            [first],
            self._key(len(self._output)),
            forbids=self._is_end if self._constraint else None,
            output=self._output,
        )
        if not splitter.precedes_answer(token):
            return None
        tracer = self._evaluate(self._prompt.registers(logprobs))[1] if job._explain else None
        return _Draw(token, Register(first, 1.0), first, None, tracer, is_steered=False)

    def _draw_answer(self, logprobs: dict[View, Tensor]) -> _Draw:
        transcript, bans = self._transcript, self._backtracker
        allowed = self._constraint.allowed() if self._constraint else None
        candidates = Candidates(transcript.written, transcript.peek, allowed)
        registers = self._prompt.registers(logprobs, candidates)
        result, tracer = self._evaluate(registers)
        scores: list[Tensor] = []
        token = self._job._policy.choose(
            registers,
            self._key(len(self._output)),
            result=result,
            allowed=allowed,
            forbids=bans.forbids if bans and bans.is_refusing else None,
            on_scores=scores.append,
            before=self._prompt.preceding_tokens,
            output=self._output,
        )
        return _Draw(token, result, scores[0], allowed, tracer, is_steered=True)

    def _evaluate(self, registers: list[Prediction]) -> tuple[Register, Tracer | None]:
        policy = self._job._policy
        tracer = Tracer(self._prompt, policy, registers) if self._job._explain else None
        return policy.evaluate(registers, observer=tracer.observe if tracer else None), tracer

    def _describe(self, piece: Piece, draw: _Draw, plain: Tensor) -> None:
        """Give the piece what the request asked to know of its token."""
        request, bans = self._prompt.request, self._backtracker
        piece._is_reasoning = not draw.is_steered
        if request.targets:
            refusing = bans if draw.is_steered else None
            piece._target = target_of(draw.scores, draw.token, request.targets, refusing)
        if draw.tracer:
            record = draw.tracer.record(
                draw.token, draw.result, plain, draw.allowed, draw.is_steered
            )
            piece.record = (
                replace(record, taken_back=list(bans.here.taken_back)) if bans else record
            )
        if request.logprobs is not None:
            piece._measure(draw.result.logprobs, plain, request.logprobs)

    def _hold(self, piece: Piece, draw: _Draw, bans: Backtracker) -> bool:
        """Publish the pieces that no ban can take back now. Returns False if one just has."""
        choices = (draw.result.logprobs > -math.inf).count_nonzero()
        if not bans.push(
            draw.token,
            self._transcript,
            self._constraint,
            is_last=piece.finish_reason is not None,
            has_many_choices=bool(choices >= _FEW_CHOICES),
        ):
            return False
        self._held.append(piece)
        while len(self._held) > len(self._output) - bans.safe:
            self._publish(self._held.popleft())
        return True

    def _go_back(self) -> None:
        assert self._backtracker
        here = self._backtracker.here
        # A backend's rows only grow, so these are new ones. They find their tokens in its cache.
        self._output, self._rows = self._output[: here.position], {}
        self._transcript = here.transcript.copy()
        self._constraint = here.constraint and here.constraint.copy()
        while len(self._held) > here.position - self._backtracker.safe:
            self._held.pop()
        if self._speculator:
            self._speculator.go_back(here.position)

    def _is_end(self, token: int) -> bool:
        """gpt-oss closes its reasoning with a token that some list among its EOS tokens."""
        return token in self._prompt.eos_ids and not self._transcript.splitter.closes(token)

    def _key(self, position: int) -> str:
        return f"{self._job._seed}/{self._index}/{position}"

    def _append(self, token: int, constraint: "Constraint | None") -> Piece:
        self._output.append(token)
        if self._is_end(token):
            return self._piece(Added(), token, "eos")
        if constraint:
            constraint.push(token)
            self._transcript.splitter.start_answer()
        added = self._transcript.push(token)
        if self._transcript.is_stopped:
            return self._piece(added, token, "stop")
        if constraint and constraint.is_complete:
            return self._piece(added, token, "eos")
        is_full = len(self._output) >= self._job._token_limit
        return self._piece(added, token, self._limit_reason() if is_full else None)

    def _limit_reason(self) -> FinishReason:
        return "length" if len(self._output) >= self._prompt.options.max_tokens else "context"

    def _piece(self, added: Added, token: int | None, reason: FinishReason | None) -> Piece:
        rest = self._transcript.close(is_cut=reason != "eos") if reason else Added()
        piece = Piece(added.answer + rest.answer)
        piece.reasoning = added.reasoning + rest.reasoning
        piece.sample, piece.token_id, piece.finish_reason = self._index, token, reason
        return piece

    def _publish(self, piece: Piece) -> None:
        if reason := piece.finish_reason:
            answer, reasoning = self._transcript.answer, self._transcript.reasoning or None
            self._job._finished[self._index] = Completion(answer, self._output, reason, reasoning)
            self.is_done = True
        self._job._pieces.append(piece)
