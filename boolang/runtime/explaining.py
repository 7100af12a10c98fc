"""A finished job as an Explanation."""

import os
from collections.abc import Mapping
from dataclasses import replace

from ..bytecode.listing import format_combine
from ..bytecode.program import Program
from ..common.options import GENERATION_OPTIONS, Options
from ..explanation import Explanation
from ..explanation.outline import Outline
from .generation import GenerationJob

_ALWAYS_STATED = ("seed", "temperature", "top_k", "top_p", "max_tokens")


def explanation_of(
    job: GenerationJob, program: Program, model: str, bound: Mapping[str, object]
) -> Explanation:
    """`program` is the caller's, without the messages that the job's own may hold."""
    prompt, (completion,) = job._prompt, job.completions
    outline = Outline.of(prompt.program, prompt.request.params)
    pieces = [piece for piece in job.take_pieces() if piece.record]
    values = {**program.header.params, **(prompt.request.params)}
    used = [name for name in program.parameters if name in prompt.program.parameters]
    models = {**program.header.models, **bound}
    options, usual = replace(prompt.options, seed=job._seed), Options()
    changed = [n for n in GENERATION_OPTIONS if getattr(options, n) != getattr(usual, n)]
    return Explanation(
        variants=list(outline.texts),
        ops=[format_combine(combine) for combine in program.combines],
        records=[piece.record for piece in pieces if piece.record],
        pieces=[piece.text for piece in pieces],
        finish_reason=completion.finish_reason,
        reasoning=completion.reasoning,
        directives=list(outline.directives),
        source=program.source,
        model=model,
        models={name: _name_of(models[name]) for name in program.model_names + program.judge_names},
        params={name: str(values[name]) for name in used},
        options={name: getattr(options, name) for name in (*_ALWAYS_STATED, *changed)},
    )


def _name_of(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return getattr(model, "__name__", type(model).__name__)
