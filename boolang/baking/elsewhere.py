"""Messages unlike any table's. The base model's replies to half of them hold the adapter in place,
and those to the other half show how far it moved.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import resources
from pathlib import Path

from ..bytecode.conversation import INPUT
from ..bytecode.program import Program
from ..common.header import Header
from ..runs.candidate import Candidate
from ..runs.file import open_run_file
from ..runs.inputs import Reading
from ..runs.replies import Record
from ..runs.run import Run
from ..scoring.evaluation import Evaluation
from ..scoring.habits import Habits
from ..scoring.scorer import Scorer
from ..tables.stored import storing_rows
from .examples import examples
from .layout import Layout
from .plan import TARGET_TOKENS, BakePlan

_LINES = resources.files(__package__).joinpath("elsewhere.txt").read_text(encoding="utf-8")
MESSAGES = [line for line in _LINES.splitlines() if not line.startswith("#")]
TAUGHT, TESTED = range(0, len(MESSAGES), 2), range(1, len(MESSAGES), 2)

_MOST_TOKENS = 48  # of a reply


class Elsewhere:
    """The messages go under the student's prompt, since that is how an engine will get them."""

    def __init__(self, run: Run, plan: BakePlan, layout: Layout) -> None:
        self._run, self._goal = run, plan.goal
        header = Header(options=plan.student.program.header.options)
        program = Program(((),) if layout.is_chat else ((INPUT,),), (), header)
        length = min(_MOST_TOKENS, plan.settings.max_tokens)
        options = {**plan.student.options, "max_tokens": length, "n": 1}
        self._base = Candidate("base", program, options, {}, Reading(), targets=TARGET_TOKENS)

    def taught(self) -> Iterator[Record]:
        """Without the replies that have the habit, which would teach it again."""
        run, goal = self._run, self._goal
        run.write([self._base], TAUGHT, "plain replies to other messages, to keep")
        scorers: list[Scorer] = [replace(goal.words, column=None)]
        if goal.habits:
            scorers.append(Habits(goal.grader, [goal.fitted[each] for each in goal.habits]))
        outcomes = Evaluation(run, self._base, scorers).outcomes(self._base, TAUGHT)
        rows = [row for row, outcome in outcomes.items() if outcome["score"]]
        return examples(run, self._base, self._base, rows)

    def tested(self) -> list[Record]:
        self._run.write([self._base], TESTED, "plain replies to other messages, to measure on")
        return list(examples(self._run, self._base, self._base, TESTED))


@contextmanager
def elsewhere(table: Run, plan: BakePlan, layout: Layout, path: Path) -> Iterator[Elsewhere]:
    """It has the model, the seed and the defaults of the table's run."""
    chats = map(layout.conversation, MESSAGES)
    with storing_rows() as rows, open_run_file(path, len(MESSAGES)) as file:
        rows.extend(
            {"messages": c} if layout.is_chat else {"input": c[-1]["content"]} for c in chats
        )
        # A warning here would be of a row that the user never wrote.
        run = Run(rows, file, table.worker, table.seed, table.progress, lambda warning: None)
        run.defaults = table.defaults
        yield Elsewhere(run, plan, layout)
