"""Does a program change how often some words are written, and at what cost in fluency?"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.bans import matcher_for
from ..common.errors import LimitError
from ..scoring.statistics import barnard_p, wilson_interval

if TYPE_CHECKING:
    from ..vm import VM

MAX_SAMPLES = 5000  # a side: Barnard's test takes time and memory in the square of this
ALTERNATIVES = ("two-sided", "less", "greater")
_PROMPT_OPTIONS = ("chat", "start_token", "template_args")


@dataclass(frozen=True)
class Sample:
    index: int
    text: str
    tokens: int
    plain_logprob: float
    """Of the whole sample, under the plain prompt that fluency is judged by."""


@dataclass(frozen=True)
class Count:
    """How many of one program's samples hold a word of one group."""

    program: str
    words: tuple[str, ...]
    count: int
    total: int
    interval: tuple[float, float]
    p: float | None
    """Against the first program, which has None."""
    nll: float | None
    """Fluency: the mean negative log-likelihood of a token. Lower is more fluent."""


def check_sample_count(count: int) -> None:
    if count > MAX_SAMPLES:
        raise LimitError(f"the test takes at most {MAX_SAMPLES:,} samples a side")


def draw_samples(
    vm: "VM", program: Program, judge: Program, params: Params | None = None, **options: Any
) -> Iterator[Sample]:
    """Samples of the program as they finish, each scored under the judge's plain prompt."""
    from ..vm import Scheduler

    plain = judge.plain()
    # Where the program's own plain prompt is that one, the scores come with the samples.
    is_scored = _plain_prompt(program, params) == _plain_prompt(judge, params)
    prompt_options = {name: options.get(name) for name in _PROMPT_OPTIONS}
    job = vm.prepare(program, params, logprobs=0, **options)
    pieces: dict[int, list[Any]] = {}
    with closing(Scheduler(vm)) as scheduler:
        scheduler.add(job)
        while True:
            for piece in job.take_pieces():
                pieces.setdefault(piece.sample, []).append(piece)
                if not piece.finish_reason:
                    continue
                sample = [each for each in pieces.pop(piece.sample) if each.token_id is not None]
                if is_scored:
                    logprob = sum(each.plain_logprob for each in sample)
                else:
                    tokens = [each.token_id for each in sample]
                    scoring = vm.prepare_score(plain, [tokens], params, **prompt_options)
                    (scored,) = vm.run([scoring])
                    if scored.error:
                        raise scored.error
                    logprob = scored.scores[0]
                yield Sample(piece.sample, "".join(sample), len(sample), logprob)
            if job.done:
                break
            scheduler.step()
    if job.error:
        raise job.error


def _plain_prompt(program: Program, params: Params | None) -> object:
    first = program.plain()
    settings = [first.header.options.get(name) for name in _PROMPT_OPTIONS]
    return first.loads, first.variants(params), settings


def holds_word(text: str, words: Sequence[str]) -> bool:
    return matcher_for(tuple(words)).search(text) is not None


def count_words(
    samples: Mapping[str, Sequence[Sample]], words: Sequence[str], alternative: str = "two-sided"
) -> list[Count]:
    """One count for each program, with the later ones tested against the first."""
    counts: list[Count] = []
    for name, side in samples.items():
        tally = sum(holds_word(sample.text, words) for sample in side), len(side)
        p = barnard_p((counts[0].count, counts[0].total), tally, alternative) if counts else None
        tokens = sum(sample.tokens for sample in side)
        nll = -sum(sample.plain_logprob for sample in side) / tokens if tokens else None
        counts.append(Count(name, tuple(words), *tally, wilson_interval(*tally), p, nll))
    return counts
