"""The VM's part: the teacher's replies with their distributions, and the student's replies."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..batching.plan import row_seed
from ..batching.runner import Record, row_error
from ..bytecode.request import Request
from ..common.errors import BoolangError, BoolangWarning
from ..experiments.groups import run_groups
from ..tuning.replies import cost
from .plan import BakePlan
from .rows import Row

if TYPE_CHECKING:
    from ..vm import VM, GenerationJob

TARGET_TOKENS = 32  # of each distribution; the rest are learnt as one sum


class Writer:
    """Makes a record of each row. A row that fails gets one with an `error`."""

    def __init__(self, vm: "VM", plan: BakePlan) -> None:
        self._vm, self._plan = vm, plan

    def check(self) -> None:
        """Refuse what would fail for every row."""
        row = Row(0, self._plan.teacher.placeholder, self._plan.student.placeholder, [], b"")
        self._teacher_job(row)
        self._student_job(row)

    def teach(self, rows: Iterable[Row]) -> Iterator[Record]:
        """The student's prompt as tokens, and the program's replies with a target a token."""
        prompts: dict[int, list[int]] = {}

        def prepare(row: Row) -> list["GenerationJob"]:
            job, student = self._teacher_job(row), self._student_job(row)
            self._pass_on_warnings(row, student)
            prompts[row.number] = student.prompt_ids
            return [job]

        def result(row: Row, jobs: Sequence["GenerationJob"]) -> Record:
            replies: list[Record] = [reply | {"targets": []} for reply in _replies(jobs[0])]
            for piece in jobs[0].take_pieces():
                if target := piece._target:
                    shares = [round(share, 6) for share in target.probabilities]
                    replies[piece.sample]["targets"].append([target.tokens, shares, target.refused])
            prompt = prompts.pop(row.number)
            for reply, completion in zip(replies, jobs[0].completions, strict=True):
                self._end(reply, completion.finish_reason == "eos", len(prompt))
            return {"prompt": prompt, "replies": replies}

        return self._records(rows, prepare, result)

    def answer(self, rows: Iterable[Row]) -> Iterator[Record]:
        """Replies under the student's prompt, with nothing that steers."""
        return self._records(
            rows,
            lambda row: [self._student_job(row)],
            lambda row, jobs: {"replies": _replies(jobs[0])},
        )

    def costs(
        self, rows: Iterable[Row], replies: Mapping[int, Sequence[Record]]
    ) -> Iterator[Record]:
        """Of each of a row's replies, in nats a token under the student's prompt."""

        def prepare(row: Row) -> list[Any]:
            tokens, filling = [reply["tokens"] for reply in replies[row.number]], row.student
            score = self._vm.prepare_score
            return [score(self._plan.prompt, tokens, filling.params, messages=filling.messages)]

        def result(row: Row, jobs: Sequence[Any]) -> Record:
            pairs = zip(jobs[0].scores, jobs[0].token_ids, strict=True)
            return {"costs": [cost(score, len(tokens)) for score, tokens in pairs]}

        return self._records(rows, prepare, result)

    def _end(self, reply: Record, is_ended: bool, prompt_tokens: int) -> None:
        backend, eos = self._vm.backend, self._vm.tokenizer.eos_id
        # A constraint ends a reply with no EOS token, and the student has only that way to stop.
        if is_ended and eos is not None and reply["tokens"][-1] not in backend.eos_ids:
            reply["targets"].append([[eos], [1.0], []])
        if backend.context_length:  # the student's prompt may be the longer one
            del reply["targets"][backend.context_length - prompt_tokens + 1 :]

    def _teacher_job(self, row: Row) -> "GenerationJob":
        from ..vm import engine_of

        plan, filling = self._plan.teacher, row.teacher
        options = plan.options | {"seed": row_seed(self._plan.seed, row.number)}
        request = Request.of(
            plan.program, filling.params, filling.messages, options, targets=TARGET_TOKENS
        )
        return engine_of(self._vm).generation(request)

    def _student_job(self, row: Row) -> "GenerationJob":
        """It has the teacher's draws, so sampling noise cancels in a comparison."""
        filling, seed = row.student, row_seed(self._plan.seed, row.number)
        return self._vm.prepare(
            self._plan.prompt, filling.params, messages=filling.messages, seed=seed
        )

    def _pass_on_warnings(self, row: Row, job: Any) -> None:
        for each in job.warnings:
            warning = BoolangWarning(f"row {row.number}: {each.message}", hint=each.hint)
            self._plan.teacher.warn(warning)

    def _records(
        self,
        rows: Iterable[Row],
        prepare: Callable[[Row], list[Any]],
        result: Callable[[Row, Sequence[Any]], Record],
    ) -> Iterator[Record]:
        refusals: dict[int, BoolangError] = {}

        def jobs_of(row: Row) -> list[Any]:
            try:
                jobs = prepare(row)
            except BoolangError as error:
                refusals[row.number] = error
                return []
            self._pass_on_warnings(row, jobs[0])
            return jobs

        for row, jobs in run_groups(self._vm, ((row, jobs_of(row)) for row in rows)):
            if error := refusals.pop(row.number, None) or jobs[0].error:
                yield {"row": row.number, "error": row_error(self._vm, error)}
            elif not all(each.token_ids for each in getattr(jobs[0], "completions", ())):
                yield {"row": row.number, "error": "the prompt fills the model's context"}
            else:
                yield {"row": row.number} | result(row, jobs)


def _replies(job: "GenerationJob") -> list[Record]:
    return [{"text": each.text, "tokens": list(each.token_ids)} for each in job.completions]
