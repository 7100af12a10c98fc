"""A bake from start to end: write, train, measure, export. Each stage carries on after a kill."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.errors import ModelError, OptionError, require
from ..common.files import FilePath, write_file, writing
from ..runs.candidate import Candidate, read_keywords
from ..runs.file import open_run_file
from ..runs.identity import describe, digest_of, model_digest, models_digests
from ..runs.inputs import WarnOnce, warn
from ..runs.run import Progress, Run, check_some_ran, failure_warning, no_progress
from ..runs.runner import Assignment, ReplyWriter
from ..runs.version_1 import DEFAULTS
from ..runs.workers import Worker
from ..scoring.comparison import Comparison
from ..scoring.evaluation import Evaluation
from ..scoring.goal import Goal
from ..scoring.words import Words
from ..tables.stored import CARRIES_ON, StoredRows, check_rows, storing_rows
from . import card, version_1
from .examples import write_examples
from .folder import CARD, GGUF, MERGED, MODELFILE, PEFT_FILES, Folder, TooFewReplies
from .modelfile import modelfile
from .plan import BakePlan, Training
from .rows import MIN_ROWS, Parts, divide
from .verdict import Baking

if TYPE_CHECKING:
    from ..vm import VM
    from .student import Student

_ORIGINAL = "bake the transformers model that it was made from: the folder gets a GGUF adapter too"


def bake(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    folder: FilePath,
    params: Params | None = None,
    *,
    prompt: Program | None = None,
    habit: str | Sequence[str] = (),
    grader: str | None = None,
    grader_url: str | None = None,
    avoid: str | Sequence[str] = (),
    avoid_regex: str | Sequence[str] = (),
    avoid_column: str | None = None,
    rank: int = Training.rank,
    epochs: int = Training.epochs,
    learning_rate: float = Training.learning_rate,
    merge: bool = False,
    column: Mapping[str, str] | None = None,
    continue_final_message: bool = False,
    **options: Any,
) -> Baking:
    """Train a LoRA adapter to write as the program does, and measure it on held-out rows.

    The adapter is for `prompt`, or else for the program's plain prompt. `options` are those of
    `VM.generate`. The same call carries on in a folder that it has begun.
    """
    from ..vm import VM

    if not isinstance(vm, VM):
        raise OptionError(f"expected a VM, not {type(vm).__name__}")
    if not isinstance(folder, str | os.PathLike):
        raise OptionError(f"the folder must be a path, not {type(folder).__name__}")
    check_rows(rows)
    options, reading = read_keywords(options, column, continues=continue_final_message)
    goal = Goal.of(Words.of(avoid, avoid_regex, avoid_column), habit, None, grader, grader_url)
    training = Training(rank, epochs, learning_rate)
    plan = BakePlan(program, prompt, params, options, reading, goal, training)
    worker, settings = Worker.of(vm, program), _origin(vm)[1]
    with storing_rows() as stored:
        stored.extend(rows)
        return Bake(plan, stored, "the table", worker, settings, Path(folder)).run(merge)


def _origin(vm: "VM") -> tuple[str, Mapping[str, Any]]:
    from ..vm import origin_of

    if origin := origin_of(vm):
        return origin
    kind = type(vm.backend).__name__
    if kind == "TransformersBackend":
        hint = "save it with save_pretrained(folder), and use VM(folder)"
        raise ModelError("an adapter must name its base model, and this one has no name", hint=hint)
    raise ModelError(f"a {kind} cannot be trained", hint=_ORIGINAL)


class Bake:
    """Making one reads the rows and the folder, and loads no model."""

    def __init__(
        self,
        plan: BakePlan,
        rows: StoredRows,
        name: str,
        worker: Worker,
        settings: Mapping[str, Any],
        path: Path,
        progress: Progress = no_progress,
    ) -> None:
        """`name` is the table's, and `settings` load the worker's model again for training."""
        self._plan, self._rows, self._worker, self._settings = plan, rows, worker, settings
        self._progress, self._warn = progress, WarnOnce()
        self._parts: Parts = divide(plan, rows, name, self._warn)
        self.folder = folder = Folder(path)
        self._job: dict[str, Any] = folder.manifest.get("job", {})
        if folder.manifest.get("version") == 1:
            self._parts = version_1.take_up(plan, rows, worker, folder, self._parts)
            self._settle(DEFAULTS)
        elif self._job:
            self._settle(self._job.get("defaults", {}))
            folder.check(self._described())

    def _settle(self, defaults: dict[str, Any]) -> None:
        self._defaults = defaults
        self._plan.settle(defaults)

    def _described(self) -> dict[str, Any]:
        plan, defaults, named = self._plan, self._defaults, models_digests(self._worker)
        prompt = describe(plan.student.without(*plan.student.options), defaults, named)
        return describe(plan.teacher, defaults, named) | {
            "model": model_digest(self._worker),
            "input": self._rows.digest,
            "prompt": digest_of(prompt),
            "training": asdict(plan.training),
            "seed": plan.seed,
            "defaults": defaults,
        }

    def run(self, merge: bool, remeasures: bool = False) -> Baking:
        """`remeasures` writes a finished folder's replies again, since it keeps none."""
        folder, plan, is_trained = self.folder, self._plan, self._is_trained()
        student = self._student(will_train=not is_trained)
        if not self._job:
            self._settle(self._worker.defaults())
            self._job = self._described()
        if not is_trained:  # what would fail for every row is refused before the folder is made
            _origin(self._worker.vm)
            assignment = Assignment([plan.teacher, plan.student], plan.seed, self._defaults)
            ReplyWriter(self._worker.vm, assignment, self._warn)
        with folder.claimed(self._job):
            with (
                open_run_file(folder.work / "replies.jsonl", len(self._rows)) as file,
                version_1.earlier_replies(folder, len(self._rows)) as earlier,
            ):
                run = Run(self._rows, file, self._worker, plan.seed, self._progress, self._warn)
                run.defaults, run.earlier = self._defaults, earlier
                if not self._is_trained():
                    self._train(run, student)
                has_gguf, measure = self._export(student), self._measure_digest()
                if is_current := folder.manifest.get("measure") == measure and not remeasures:
                    baking = Baking.from_figures(folder.manifest["results"])
                else:
                    baking = self._measure(run, student)
            if merge and not (folder.path / MERGED).exists():
                self._merge(student)
                is_current = False
            entries = card.description(plan, self._parts.columns, self._worker.model)
            entries |= {"measure": measure, "results": baking.figures()}
            if not (is_current and (folder.path / CARD).exists()):  # the user may have edited it
                write_file(folder.path / CARD, card.card(entries, baking, folder.path, has_gguf))
            if has_gguf and not (folder.path / MODELFILE).exists():
                write_file(folder.path / MODELFILE, modelfile(entries, student.tokenizer()))
            if not is_current:
                folder.update(**entries)
            folder.clear_work()
        return baking

    def _measure_digest(self) -> str:
        goal, read = self._plan.goal, self._plan.student.reader.read
        words = [read(self._rows[row]).words for row in self._parts.held_out]
        by_meaning = [goal.habits, goal.grader_name] if goal.habits else []
        return digest_of([goal.words.phrases, goal.words.regexes, words, *by_meaning])

    def _is_trained(self) -> bool:
        has_files = all((self.folder.path / name).exists() for name in PEFT_FILES)
        return has_files and "divergence" in self.folder.manifest

    def _student(self, will_train: bool) -> "Student":
        """Whatever is wrong with the model is refused here, before any work."""
        from ..vm import is_hub_name

        name, settings = self._worker.model, self._settings
        if name.lower().endswith(".gguf") or is_hub_name(name):
            raise ModelError(f"{name} is a GGUF model, which cannot be trained", hint=_ORIGINAL)
        for module in ("peft", "gguf"):
            require(module, "bake")
        from .gguf_adapter import ARCHITECTURES
        from .student import Student

        if (config := Student.read_config(name, settings)) is None:
            _origin(
                self._worker.vm
            )  # it says why the model does not load, or that a plugin took the name
            hint = "merge it into its base, as bake --merge does, and bake the merged model"
            raise ModelError(f"{name} is an adapter, and engines do not stack them", hint=hint)
        student = Student(name, config, settings, self._plan.training)
        if will_train:
            student.check_fits(self._plan.teacher.settings.max_tokens)
        if config.model_type not in ARCHITECTURES:
            message = f"an adapter of a {config.model_type} model has no GGUF form here"
            hint = (
                "the rest is written; for llama.cpp or Ollama, add --merge and convert that model"
            )
            warn(message, hint)
        return student

    def _evaluation(self, run: Run) -> Evaluation:
        """With the plain prompt's replies to the held-out rows."""
        plan, parts = self._plan, self._parts
        if plan.goal.unfitted:
            run.write([plan.student], parts.fitting, "plain replies to fit the grader on")
            plan.goal.fit(run, plan.student, parts.fitting)
            if doubt := plan.goal.doubt():
                warn(doubt.message, doubt.hint)
        run.write([plan.student], parts.held_out, "the held-out rows' plain replies")
        scorers = plan.goal.scorers(run, plan.student, [*parts.training, *parts.held_out])
        return Evaluation(run, plan.student, scorers)

    def _train(self, run: Run, student: "Student") -> None:
        from ..vm import explained_memory
        from .training import Examples, Trainer, mean_divergence

        folder, plan, parts = self.folder, self._plan, self._parts
        plain = self._evaluation(run).outcomes(plan.student, parts.held_out).values()
        if (plan.goal.words or plan.goal.habits) and plain and not any(map(_has_habit, plain)):
            hint = "bake goes on; to measure it, use rows on which the model has the habit"
            warn(f"no plain reply to the {len(plain)} held-out rows has the habit", hint)
        run.write([plan.teacher], parts.training, "replies to learn from")
        if failures := run.failures([plan.teacher], parts.training):
            run.warn(failure_warning(failures, len(parts.training), ", and are left out"))
        run.write([plan.teacher], parts.held_out, "the held-out rows' steered replies")
        taught, tested = folder.work / "training.jsonl", folder.work / "held-out.jsonl"
        count = write_examples(run, plan, parts.training, taught)
        if count < MIN_ROWS // 2 or not write_examples(run, plan, parts.held_out, tested):
            raise TooFewReplies(f"only {count} rows got a reply, which is too few to learn from")
        self._worker.release()

        model = student.load(plan.seed)
        with taught.open("rb") as stream, tested.open("rb") as held_out, explained_memory():
            checkpoint = folder.work / "checkpoint.pt"
            trainer = Trainer(model, Examples(stream), plan.training, plan.seed, checkpoint)
            with self._progress("training", "step", trainer.steps, trainer.done) as advance:
                for _ in trainer.run():
                    advance()
            steered = list(map(json.loads, held_out))
            divergence = {"baked": mean_divergence(model, steered)}
            with model.disable_adapter():
                divergence["plain"] = mean_divergence(model, steered)
        student.save(model, draft := folder.draft("adapter"))
        for name in PEFT_FILES:
            folder.publish(draft / name)
        folder.update(training_rows=count, divergence=divergence)

    def _export(self, student: "Student") -> bool:
        from .gguf_adapter import ARCHITECTURES, write_gguf

        folder, has_gguf = self.folder, student.config.model_type in ARCHITECTURES
        if has_gguf and not (folder.path / GGUF).exists():
            with writing(folder.path / GGUF, CARRIES_ON):
                write_gguf(folder.path, student.config, folder.work / GGUF)
            folder.publish(folder.work / GGUF)
        return has_gguf

    def _measure(self, run: Run, student: "Student") -> Baking:
        plan, rows, manifest = self._plan, self._parts.held_out, self.folder.manifest
        baked: Candidate = replace(plan.student, name="baked", adapter="baked")
        self._worker.release()  # so that one model is in memory at a time
        adapted = Worker(lambda: student.baked(self.folder.path), "")
        run.write([baked], rows, "the held-out rows' baked replies", worker=adapted)
        adapted.release()
        evaluation, sides = self._evaluation(run), [plan.student, plan.teacher, baked]
        run.write(sides, rows, "the held-out rows", plain=plan.student)
        outcomes = {each.name: evaluation.outcomes(each, rows) for each in sides}
        check_some_ran(evaluation.failures, rows, "held-out row")
        if evaluation.failures:
            run.warn(failure_warning(evaluation.failures, len(rows), " among the held-out ones"))
        read = plan.teacher.reader.read
        questions = {row: {"input": read(self._rows[row]).given} for row in rows}
        comparison = Comparison(outcomes, questions, plan.goal.measure)
        trained = manifest["training_rows"]
        return Baking.of(comparison, manifest["divergence"], plan.settings.n, trained)

    def _merge(self, student: "Student") -> None:
        self._worker.release()
        draft = self.folder.draft(MERGED)
        with self._progress("merging", "model", 1, 0):
            student.merge(self.folder.path, draft)
        self.folder.publish(draft)


def _has_habit(outcome: Mapping[str, Any]) -> bool:
    return bool(outcome.get("has_words") or any(outcome.get("habits", {}).values()))
