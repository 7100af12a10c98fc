"""Answers to examples: by the plain prompt, and under each of some settings."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..batching.plan import BatchPlan, Filling, row_seed
from ..batching.runner import Record, Records, row_error, winner
from ..bytecode.request import Request
from ..common.errors import BoolangError, BoolangWarning
from ..experiments.groups import run_groups
from .examples import Example
from .grid import Grid, Setting
from .metrics import Metric, grade

if TYPE_CHECKING:
    from ..vm import VM


class Trials:
    def __init__(
        self,
        vm: "VM",
        plan: BatchPlan,
        grid: Grid,
        settings: Sequence[Setting],
        metric: str | Metric,
    ) -> None:
        from ..vm import engine_of

        self._vm, self._plan, self._grid, self._metric = vm, plan, grid, metric
        self._settings, self._engine = settings, engine_of(vm)
        self._plain = plan.program.first_variant()
        # Settings that have the same logits are scored by one job.
        sweeps: dict[str, list[int]] = {}
        for index, setting in enumerate(settings):
            fixed = [value for name, value in setting.items() if grid.changes_logits(name)]
            sweeps.setdefault(json.dumps(fixed), []).append(index)
        self._sweeps = list(sweeps.values())
        # What the model refuses here is the fault of a setting, and not of a row.
        self._jobs(Example(0, False, plan.placeholder, ["1"], None))

    def records(self, examples: Iterable[Example]) -> Records:
        refusals: dict[int, BoolangError] = {}

        def prepare(example: Example) -> list[Any]:
            try:
                jobs = self._jobs(example)
            except BoolangError as error:
                refusals[example.row] = error
                return []
            for each in (warning for job in jobs for warning in job.warnings):
                self._plan.warn(
                    BoolangWarning(f"row {example.row}: {each.message}", hint=each.hint)
                )
            return jobs

        for example, jobs in run_groups(self._vm, ((each, prepare(each)) for each in examples)):
            record = {"row": example.row, "held_out": example.held_out}
            errors = (job.error for job in jobs if job.error)
            if error := refusals.pop(example.row, None) or next(errors, None):
                yield record | {"error": row_error(self._vm, error)}
            else:
                yield record | self._graded(example, jobs)

    def _jobs(self, example: Example) -> list[Any]:
        """The plain prompt's job, and then those of the settings."""
        plan, filling = self._plan, example.filling
        own = {name: v for name, v in filling.params.items() if name in self._plain.parameters}
        options = {name: v for name, v in plan.options.items() if name not in ("rule", "per")}
        if not plan.is_scoring:
            row: dict[str, Any] = {"messages": filling.messages}
            jobs = [self._vm.prepare(self._plain, own, **row, **self._seeded(options, example))]
            for params, tried in map(self._grid.split, self._settings):
                options = self._seeded(plan.options | tried, example)
                jobs.append(
                    self._vm.prepare(plan.program, filling.params | params, **row, **options)
                )
            return jobs
        texts = plan.spaced(example.choices, filling)
        plain = self._vm.prepare_score(
            self._plain, texts, own, messages=filling.messages, **options
        )
        return [
            plain,
            *(self._sweep(indices, filling, example.choices) for indices in self._sweeps),
        ]

    def _seeded(self, options: dict[str, Any], example: Example) -> dict[str, Any]:
        """Every setting gets the same draws, so sampling noise cancels in a comparison."""
        is_greedy = options.get("greedy", self._plan.settings.greedy)
        return options if is_greedy else options | {"seed": row_seed(self._plan.seed, example.row)}

    def _sweep(self, indices: list[int], filling: Filling, choices: list[str]) -> Any:
        plan, grid = self._plan, self._grid
        settings = [grid.split(self._settings[index]) for index in indices]
        requests = [
            Request.of(
                plan.program, filling.params | params, filling.messages, plan.options | tried
            )
            for params, tried in settings
        ]
        first = filling._replace(params=filling.params | settings[0][0])
        return self._engine.scoring(requests, plan.spaced(choices, first, requests[0].options.chat))

    def _graded(self, example: Example, jobs: Sequence[Any]) -> Record:
        if self._plan.is_scoring:
            scores = {
                index: each
                for indices, job in zip(self._sweeps, jobs[1:], strict=True)
                for index, each in zip(indices, job.sweep, strict=True)
            }
            ordered = [jobs[0].scores, *(scores[index] for index in sorted(scores))]
            answers = [winner(example.choices, each) or "" for each in ordered]
        else:
            answers = [job.completions[0].text for job in jobs]
        grades = {answer: grade(self._metric, answer, example.gold) for answer in set(answers)}
        plain, *tried = ({"answer": answer, "score": grades[answer]} for answer in answers)
        filling = example.filling
        given = {name: value for name, value in filling.params.items() if name in filling.own}
        return {
            "input": given | ({"messages": filling.messages} if filling.messages else {}),
            "gold": example.gold,
            "plain": plain,
            "tried": [{"setting": s} | t for s, t in zip(self._settings, tried, strict=True)],
        }
