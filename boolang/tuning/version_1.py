"""A tuning's file of version 1: a line a row, with every candidate's answer already scored."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from ..runs import version_1
from ..runs.candidate import SAMPLING, Candidate
from ..runs.file import VERSION_1
from ..runs.identity import digest_of
from ..runs.replies import Record
from ..runs.run import Run
from ..scoring.comparison import PLAIN, Comparison, Figures
from ..scoring.evaluation import Outcomes
from .gold_tuner import GoldTuner
from .habit_tuner import HabitTuner
from .label_tuner import LabelTuner
from .result import PROGRAM, Tuning
from .suggester import Suggester
from .tuner import Tuner


def take_up(tuner: Tuner, run: Run, tables: Iterable[range]) -> Tuning | None:
    """The result, if the file is finished and of this tuning. Else the run gets its replies."""
    job, program = run.file.jobs[VERSION_1], tuner.program
    named = {*program.program.header.options, *program.options, *tuner.grid.axes}
    greedy = {"greedy": True} if named.isdisjoint(SAMPLING) and not program.is_scoring else {}
    old, changed = version_1.find(
        program.with_options(**greedy), run.worker, job, *tuner.programs[1:]
    )
    is_same_input = job["input"] == digest_of([_digest(tuner, run, rows) for rows in tables])
    changed += ["input"] * (not is_same_input) + ["seed"] * (job.get("seed") != run.seed)
    if changed or "tuning" not in job:
        raise run.file.another_job(changed or ["command"])
    if sum(1 for _ in run.file.rows(VERSION_1)) == len(run.rows) and _is_same(tuner, job):
        return _result(tuner, run)
    run.defaults = version_1.DEFAULTS | greedy
    if run.key(replace(old, reading=program.reading)) == run.key(program):
        run.earlier = _Replies(tuner, run)
    return None


def _digest(tuner: Tuner, run: Run, rows: range) -> str:
    digest = hashlib.blake2b(digest_size=8)
    readers = [
        replace(each, reading=each.reading._replace(continues=True, version=1)).reader
        for each in (tuner.program, *tuner.against)
    ]
    for row in rows:
        inputs, *others = (reader.read(run.rows[row]) for reader in readers)
        gold = tuner.question(run.rows[row]).get("gold")
        content: list[Any] = [*inputs[:2], inputs.labels, gold, *inputs.words]
        digest.update(json.dumps([*content, *(each[:2] for each in others)], default=str).encode())
    return digest.hexdigest()


def _is_same(tuner: Tuner, job: Record) -> bool:
    terms: list[Any]
    if isinstance(tuner, LabelTuner):
        return False  # that version fitted nothing
    if isinstance(tuner, GoldTuner):
        metric, terms = tuner.gold.metric, [(), (), None, [], False, None, tuner.shots]
        terms += ["split"] if tuner.target_accuracy and not tuner.grid.axes else []
    else:
        assert isinstance(tuner, HabitTuner)
        words, wanted = tuner.goal.words, list(map(str, tuner.goal.wanted))
        search: list[Any] = [False, tuner.max_cost]
        search = [True, tuner.given_max_cost] if isinstance(tuner, Suggester) else search
        metric, terms = "exact", [words.phrases, words.regexes, words.column, wanted, *search, None]
        terms += tuner.goal.habits  # that version had none, so with one the digest differs
    files = [
        [[each.name, text] for text in version_1.bytecodes(each.program)] for each in tuner.against
    ]
    return not callable(metric) and any(
        job["tuning"] == digest_of([list(tuner.grid.axes.items()), metric, *[more] * any(more)])
        for more in ([*terms, *each] for each in product(*files))
    )


def _records(run: Run) -> Iterator[Record]:
    records = (run.file.get(VERSION_1, row) for row in run.file.rows(VERSION_1))
    return (record for record in records if "error" not in record)


def _result(tuner: Tuner, run: Run) -> Tuning:
    plain: Outcomes = {}
    tried: dict[str, Outcomes] = {}
    held_out: dict[str, Outcomes] = {PLAIN: {}, PROGRAM: {}}
    questions, best = {}, {}
    for record in _records(run):
        row = record["row"]
        if record["held_out"]:
            best, questions[row] = record["tried"][0]["setting"], tuner.question(run.rows[row])
            held_out[PLAIN][row], held_out[PROGRAM][row] = record["plain"], record["tried"][0]
            for each in record.get("rivals", ()):
                held_out.setdefault(each["name"], {})[row] = each
            continue
        plain[row] = record["plain"]
        for each in record["tried"]:
            tried.setdefault(json.dumps(each["setting"]), {})[row] = each
    measure = "habit-free" if tuner.measure == "good" else tuner.measure
    rivals = tuner.rivals(run, plain or held_out[PLAIN], {})
    commands = dict.fromkeys(list(held_out)[2:], "") | {r.name: c for r, c in rivals.items()}
    validation = [(json.loads(setting), Figures.of(each, plain)) for setting, each in tried.items()]
    comparison, figures = Comparison(held_out, questions, measure), Figures.of(plain, plain)
    tuning = tuner.result(Tuning.of(best, comparison, commands, validation, figures))
    failed = (run.file.get(VERSION_1, row) for row in run.file.failed_rows(VERSION_1))
    tuning = replace(tuning, failed=sum(record["held_out"] for record in failed))
    return tuner.with_target(tuning, tried.get(json.dumps(best), {}))


class _Replies:
    """Those of the plain prompt and of the grid. The search of version 1 is gone."""

    def __init__(self, tuner: Tuner, run: Run) -> None:
        self._run, self._plain = run, run.key(tuner.plain)
        program = tuner.program
        old = replace(program, reading=program.reading._replace(continues=True, version=1))
        self._readers = old.reader, program.reader
        settings = tuner.grid.settings if tuner.grid.axes else []
        self._settings = {run.key(tuner.candidate(each)): each for each in settings}

    def __call__(self, candidate: Candidate, row: int) -> Record | None:
        file, key = self._run.file, self._run.key(candidate.scored or candidate)
        record = file.get(VERSION_1, row) if file.has(VERSION_1, row) else {}
        setting = json.loads(json.dumps(self._settings.get(key)))
        tried = (each for each in record.get("tried", ()) if each["setting"] == setting)
        if not (found := record.get("plain") if key == self._plain else next(tried, None)):
            return None
        then, now = (reader.read(self._run.rows[row])[:2] for reader in self._readers)
        if then != now:  # it answered another prompt
            return None
        if candidate.scored:
            return {"logprobs": [-found["cost"] * found["length"]]}
        if candidate.is_scoring:
            return {"scores": [], "winner": found["answer"], "confidence": found.get("confidence")}
        return {"text": found["answer"], "length": found.get("length", 0)}
