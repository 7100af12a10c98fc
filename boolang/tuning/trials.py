"""Answers to examples: by the plain prompt, under each of some settings, and by rivals."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..batching.plan import Filling, row_seed
from ..batching.runner import Record, Records, confidence, row_error, winner
from ..bytecode.request import Request
from ..common.errors import BoolangError, BoolangWarning
from ..common.options import PROMPT_OPTIONS, resolve_options
from ..experiments.groups import run_groups, succeeded
from .contenders import Contender, options_in_row
from .examples import Example
from .grid import Setting
from .metrics import grade
from .task import Task

if TYPE_CHECKING:
    from ..vm import VM


class Trials:
    def __init__(
        self,
        vm: "VM",
        task: Task,
        settings: Sequence[Setting],
        tried: Sequence[Contender],
        rivals: Sequence[Contender],
    ) -> None:
        """`tried` has the program under each of `settings`."""
        from ..vm import engine_of

        self._vm, self._engine, self._task = vm, engine_of(vm), task
        self._settings, self._tried, self._rivals = settings, tried, rivals
        self._contenders = [task.plain, *tried, *rivals]
        # Settings that have the same logits are scored by one job.
        sweeps: dict[str, list[int]] = {}
        for index, setting in enumerate(settings if task.plan.is_scoring else ()):
            fixed = [value for name, value in setting.items() if task.grid.changes_logits(name)]
            sweeps.setdefault(json.dumps(fixed), []).append(index)
        self._sweeps = list(sweeps.values())
        # What the model refuses here is the fault of a setting, and not of a row.
        self._jobs(Example(0, False, [plan.placeholder for plan in task.plans], ["1"], None, ["1"]))
        self._judges = self._engine.load(task.judging)[1]

    def records(self, examples: Iterable[Example]) -> Records:
        refusals: dict[int, BoolangError] = {}

        def prepare(example: Example) -> list[Any]:
            try:
                jobs = self._jobs(example)
            except BoolangError as error:
                refusals[example.row] = error
                return []
            for each in (warning for job in jobs for warning in job.warnings):
                self._task.plan.warn(
                    BoolangWarning(f"row {example.row}: {each.message}", hint=each.hint)
                )
            return jobs

        for example, jobs in run_groups(self._vm, ((each, prepare(each)) for each in examples)):
            record = {"row": example.row, "held_out": example.held_out}
            errors = (job.error for job in jobs if job.error)
            error = refusals.pop(example.row, None) or next(errors, None)
            logprobs: list[float] = []
            if not error and self._task.goal:
                try:
                    logprobs = self._plain_logprobs(example, jobs)
                except BoolangError as refusal:
                    error = refusal
            if error:
                yield record | {"error": row_error(self._vm, error)}
            else:
                yield record | self._graded(example, jobs, logprobs)

    def _jobs(self, example: Example) -> list[Any]:
        """The plain prompt's job, then those of the settings, and then the rivals'."""
        if not self._task.plan.is_scoring:
            return [self._generation(each, example) for each in self._contenders]
        groups = [[self._task.plain], *([self._tried[i] for i in sweep] for sweep in self._sweeps)]
        groups += [[rival] for rival in self._rivals]
        return [self._scoring(group, example) for group in groups]

    def _request(
        self, contender: Contender, example: Example, is_scored: bool, **fields: Any
    ) -> Request:
        filling = self._filling(contender, example)
        options = options_in_row(contender, example.words)
        if not (is_scored or resolve_options(contender.program.header.options, options).greedy):
            # Every contender gets the same draws, so sampling noise cancels in a comparison.
            options["seed"] = row_seed(self._task.plan.seed, example.row)
        return Request.of(contender.program, filling.params, filling.messages, options, **fields)

    def _filling(self, contender: Contender, example: Example) -> Filling:
        filling, habit = example.fillings[contender.table], self._task.goal.habit
        words = {habit.parameter: ", ".join(example.words)} if habit.column else {}
        values = words | filling.params | dict(contender.params)
        used = {name: values[name] for name in contender.program.parameters if name in values}
        return filling._replace(params=used)

    def _generation(self, contender: Contender, example: Example) -> Any:
        has_cost = self._task.goal and contender is self._task.plain
        request = self._request(contender, example, False, logprobs=0 if has_cost else None)
        return self._engine.generation(request)

    def _plain_logprobs(self, example: Example, jobs: Sequence[Any]) -> list[float]:
        """Of each reply under the plain prompt. Those that are alike are scored once."""
        replies = [tuple(job.completions[0].token_ids) for job in jobs]
        known = {(): 0.0, replies[0]: sum(piece.logprob or 0 for piece in jobs[0].take_pieces())}
        if others := [list(tokens) for tokens in dict.fromkeys(replies) if tokens not in known]:
            plain = self._task.plain
            options = {name: v for name, v in plain.options.items() if name in PROMPT_OPTIONS}
            request = self._request(replace(plain, options=options), example, is_scored=True)
            (job,) = self._vm.run([self._engine.scoring([request], others)])
            known |= zip(map(tuple, others), succeeded(job).scores, strict=True)
        return [known[tokens] for tokens in replies]

    def _scoring(self, sweep: Sequence[Contender], example: Example) -> Any:
        requests = [self._request(contender, example, is_scored=True) for contender in sweep]
        plan = self._task.plans[sweep[0].table]
        filling = example.fillings[sweep[0].table]
        filling = filling._replace(params=filling.params | dict(sweep[0].params))
        texts = plan.spaced(example.choices, filling, requests[0].options.chat)
        return self._engine.scoring(requests, texts)

    def _graded(self, example: Example, jobs: Sequence[Any], logprobs: list[float]) -> Record:
        task, filling = self._task, example.filling
        if task.goal:
            replies = [job.completions[0] for job in jobs]
            outcomes = task.goal.grade(replies, logprobs, example.words, self._judges)
        else:
            scores = self._scores(jobs) if task.plan.is_scoring else []
            answers = [winner(example.choices, each) or "" for each in scores]
            answers = answers or [job.completions[0].text for job in jobs]
            grades = {answer: grade(task.metric, answer, example.gold) for answer in set(answers)}
            outcomes = [{"answer": answer, "score": grades[answer]} for answer in answers]
            for outcome, each in zip(outcomes, scores, strict=False):
                outcome["confidence"] = confidence(each)
        rest = iter(outcomes)
        given = {name: value for name, value in filling.params.items() if name in filling.own}
        record = {
            "input": given | ({"messages": filling.messages} if filling.messages else {}),
            "gold": example.gold,
            "plain": next(rest),
            "tried": [{"setting": setting} | next(rest) for setting in self._settings],
        }
        if self._rivals:
            record["rivals"] = [{"name": rival.name} | next(rest) for rival in self._rivals]
        return record | ({"avoid": list(example.words)} if example.words else {})

    def _scores(self, jobs: Sequence[Any]) -> list[list[float]]:
        swept = {
            index: each
            for indices, job in zip(self._sweeps, jobs[1:], strict=False)
            for index, each in zip(indices, job.sweep, strict=True)
        }
        rivals = [job.scores for job in jobs[1 + len(self._sweeps) :]]
        return [jobs[0].scores, *(swept[index] for index in sorted(swept)), *rivals]
