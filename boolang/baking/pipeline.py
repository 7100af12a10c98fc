"""A bake from start to end: write, train, measure, export. Each stage carries on after a kill."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.errors import ModelError, OptionError, require
from ..common.files import FilePath, replacing, write_file
from ..runs.candidate import Candidate, read_keywords
from ..runs.file import open_run_file
from ..runs.identity import describe, digest_of, model_digest, models_digests
from ..runs.inputs import WarnOnce, warn
from ..runs.replies import Record
from ..runs.run import Progress, Run, check_some_ran, failure_warning, no_progress
from ..runs.runner import Assignment, ReplyWriter
from ..runs.version_1 import DEFAULTS
from ..runs.workers import Worker
from ..scoring.comparison import Comparison
from ..scoring.evaluation import Evaluation
from ..scoring.goal import Goal
from ..scoring.words import Words
from ..tables.stored import StoredRows, check_rows, storing_rows
from . import card, version_1
from .elsewhere import Elsewhere, elsewhere
from .examples import examples, write_examples
from .folder import CARD, MERGED, PEFT_FILES, Folder, TooFewReplies
from .layout import Layout
from .plan import DEFAULT_GGUF_TYPE, BakePlan, Training, checked_gguf_type
from .rows import MIN_ROWS, Parts, divide
from .verdict import Baking

if TYPE_CHECKING:
    from ..vm import VM
    from .export import Export
    from .student import Student

_ORIGINAL = "bake the transformers model that it was made from: the folder gets a GGUF file too"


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
    gguf_type: str | None = None,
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
    gguf_type = checked_gguf_type(gguf_type)
    options, reading = read_keywords(options, column, continues=continue_final_message)
    goal = Goal.of(Words.of(avoid, avoid_regex, avoid_column), habit, None, grader, grader_url)
    training = Training(rank, epochs, learning_rate)
    plan = BakePlan(program, prompt, params, options, reading, goal, training)
    worker, settings = Worker.of(vm, program), _origin(vm)[1]
    with storing_rows() as stored:
        stored.extend(rows)
        return Bake(plan, stored, "the table", worker, settings, Path(folder)).run(merge, gguf_type)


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
        self.next_steps = ""
        """Once it has run: how to use the folder."""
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

    def run(self, merge: bool, gguf_type: str | None, remeasures: bool = False) -> Baking:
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
        from .export import Export

        layout = Layout.of(plan, self._parts.columns)
        export = Export(folder, student, plan, layout, gguf_type or self._own_gguf_type(), merge)
        export.check_room()
        with folder.claimed(self._job):
            measure, adds_merged = self._measure_digest(export), MERGED in export.lacking()
            is_measured = folder.manifest.get("measure") == measure
            with self._runs(layout) as (run, others):
                if not self._is_trained():
                    self._train(run, others, student)
                if export.lacking():
                    self._worker.release()  # so that one model is in memory at a time
                export.write_models(self._progress)
                if is_measured and not remeasures:
                    baking = Baking.from_figures(folder.manifest["results"])
                else:
                    baking = self._measure(run, others, export)
            # A card that is still true stays, since the user may have edited it.
            is_stale = adds_merged or not (is_measured and (folder.path / CARD).exists())
            if is_stale or folder.manifest["version"] > 1:
                export.write_prompts()
            if is_stale:
                entries = card.description(plan, self._parts.columns, self._worker.model)
                write_file(folder.path / CARD, card.card(entries, baking, export))
                if not is_measured:
                    entries |= {"gguf_type": export.gguf_type, "measure": measure}
                    folder.update(**entries, results=baking.figures())
            folder.clear_work()
        self.next_steps = card.next_steps(export)
        return baking

    def _own_gguf_type(self) -> str:
        """A finished folder of version 1 has no whole model, until it is asked for one."""
        usual = "none" if self.folder.is_finished else DEFAULT_GGUF_TYPE
        return self.folder.manifest.get("gguf_type", usual)

    @contextmanager
    def _runs(self, layout: Layout) -> Iterator[tuple[Run, Elsewhere]]:
        folder, plan = self.folder, self._plan
        with (
            open_run_file(folder.work / "replies.jsonl", len(self._rows)) as file,
            version_1.earlier_replies(folder, len(self._rows)) as earlier,
        ):
            run = Run(self._rows, file, self._worker, plan.seed, self._progress, self._warn)
            run.defaults, run.earlier = self._defaults, earlier
            with elsewhere(run, plan, layout, folder.work / "elsewhere.jsonl") as others:
                yield run, others

    def _measure_digest(self, export: "Export") -> str:
        goal, read = self._plan.goal, self._plan.student.reader.read
        words = [read(self._rows[row]).words for row in self._parts.held_out]
        more: list[Any] = [goal.habits, goal.grader_name] if goal.habits else []
        more += [goal.qualities] if goal.wanted else []
        more += [export.label] * (export.gguf_type != "none")
        return digest_of([goal.words.phrases, goal.words.regexes, words, *more])

    def _is_trained(self) -> bool:
        has_files = all((self.folder.path / name).exists() for name in PEFT_FILES)
        return has_files and "training_rows" in self.folder.manifest

    def _student(self, will_train: bool) -> "Student":
        """Whatever is wrong with the model is refused here, before any work."""
        from ..vm import is_hub_name

        name, settings = self._worker.model, self._settings
        if name.lower().endswith(".gguf") or is_hub_name(name):
            raise ModelError(f"{name} is a GGUF model, which cannot be trained", hint=_ORIGINAL)
        for module in ("peft", "gguf"):
            require(module, "bake")
        from .student import Student

        if (config := Student.read_config(name, settings)) is None:
            # It says why the model does not load, or that a plugin took the name.
            _origin(self._worker.vm)
            hint = "merge it into its base, as bake --merge does, and bake the merged model"
            raise ModelError(f"{name} is an adapter, and engines do not stack them", hint=hint)
        student = Student(name, config, settings, self._plan.training)
        if will_train:
            student.check_fits(self._plan.teacher.settings.max_tokens)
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

    def _steered(self, run: Run) -> list[Record]:
        plan, rows = self._plan, self._parts.held_out
        run.write([plan.teacher], rows, "the held-out rows' steered replies")
        return list(examples(run, plan.teacher, plan.student, rows))

    def _train(self, run: Run, others: Elsewhere, student: "Student") -> None:
        from ..vm import explained_memory
        from .phrases import Phrases, spellings
        from .training import Examples, Trainer

        folder, plan, parts = self.folder, self._plan, self._parts
        plain = self._evaluation(run).outcomes(plan.student, parts.held_out).values()
        if (plan.goal.words or plan.goal.habits) and plain and not any(map(_has_habit, plain)):
            hint = "bake goes on, but only rows that bring the habit out can teach it or measure it"
            warn(f"no plain reply to the {len(plain)} held-out rows has the habit", hint)
        run.write([plan.teacher], parts.training, "replies to learn from")
        if failures := run.failures([plan.teacher], parts.training):
            run.warn(failure_warning(failures, len(parts.training), ", and are left out"))
        with replacing(taught := folder.work / "training.jsonl") as file:
            count = write_examples(examples(run, plan.teacher, plan.student, parts.training), file)
            if count < MIN_ROWS // 2 or not self._steered(run):
                raise TooFewReplies(
                    f"only {count} rows got a reply, which is too few to learn from"
                )
            # A bake that an earlier version began ends with that version's training.
            if is_current := folder.manifest["version"] > 1:
                write_examples(others.taught(), file)
        self._worker.release()

        model = student.load(plan.seed)
        banned = spellings(plan.settings.ban if is_current else (), student.tokenizer)
        with taught.open("rb") as stream, explained_memory():
            checkpoint = folder.work / "checkpoint.pt"
            replies, phrases = Examples(stream), Phrases(model)
            if banned:
                with self._progress("weighing banned phrases", "phrase", len(banned), 0) as advance:
                    phrases.add(banned, replies[0], advance)
            trainer = Trainer(model, replies, phrases, plan.training, plan.seed, checkpoint)
            with self._progress("training", "step", trainer.steps, trainer.done) as advance:
                for _ in trainer.run():
                    advance()
        student.save(model, draft := folder.draft("adapter"))
        for name in PEFT_FILES:
            folder.publish(draft / name)
        folder.update(training_rows=count)

    def _measure(self, run: Run, others: Elsewhere, export: "Export") -> Baking:
        plan, rows = self._plan, self._parts.held_out
        baked = replace(plan.student, name="baked", adapter=export.label)
        divergences = self._run_shipped(run, baked, others, export)
        evaluation, sides = self._evaluation(run), [plan.student, plan.teacher, baked]
        run.write(sides, rows, "the held-out rows", plain=plan.student)
        outcomes = {each.name: evaluation.outcomes(each, rows) for each in sides}
        check_some_ran(evaluation.failures, rows, "held-out row")
        if evaluation.failures:
            run.warn(failure_warning(evaluation.failures, len(rows), " among the held-out ones"))
        read = plan.teacher.reader.read
        questions = {row: {"input": read(self._rows[row]).given} for row in rows}
        comparison = Comparison(outcomes, questions, plan.goal.measure)
        trained = self.folder.manifest["training_rows"]
        baking = Baking.of(comparison, divergences, plan.settings.n, trained)
        return replace(baking, measured_on=export.label, elsewhere=divergences.get("elsewhere"))

    def _run_shipped(
        self, run: Run, baked: Candidate, others: Elsewhere, export: "Export"
    ) -> dict[str, float]:
        """Write the baked replies with the weights that an engine will load. Returns the KLs."""
        from ..vm import explained_memory, vm_on
        from .training import mean_divergence

        student, steered, tested = export.student, self._steered(run), others.tested()
        self._worker.release()
        with explained_memory(), self._progress(f"measuring {export.label}", "model", 1, 0):
            model = student.base().to(student.device)
            divergences = {"plain": mean_divergence(model, steered)}
            model = export.baked(model)
            divergences["baked"] = mean_divergence(model, steered)
            if tested:  # under a long prompt, none may fit the context
                divergences["elsewhere"] = mean_divergence(model, tested)
        shipped = Worker(lambda: vm_on(model, student.tokenizer), "")
        run.write([baked], self._parts.held_out, "the held-out rows' baked replies", worker=shipped)
        return divergences


def _has_habit(outcome: Mapping[str, Any]) -> bool:
    return bool(outcome.get("has_words") or any(outcome.get("habits", {}).values()))
