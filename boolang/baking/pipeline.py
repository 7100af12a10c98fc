"""A bake from start to end: write, train, measure, export. Each stage carries on after a kill."""

import gc
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..batching.identity import digest_of, identify
from ..batching.results import Results, open_results
from ..batching.runner import Record, check_rows
from ..batching.writing import CARRIES_ON, scratch_file
from ..bytecode.binding import Params
from ..bytecode.program import Program
from ..common.errors import BoolangWarning, ModelError, OptionError, require
from ..common.files import FilePath, write_file, writing
from ..tuning.replies import Habit
from . import card
from .folder import CARD, GGUF, MERGED, MODELFILE, PEFT_FILES, Folder
from .modelfile import modelfile
from .plan import BakePlan, Training
from .replies import Writer
from .rows import MIN_ROWS, Row, Rows
from .verdict import SIDES, Baking, judge

if TYPE_CHECKING:
    from ..vm import VM
    from .student import Student

Progress = Callable[[str, str, int, int], AbstractContextManager[Callable[[], object]]]
"""Given a stage, its unit, its total and how much is done, it yields what to call for each more."""

_ORIGINAL = "bake the transformers model that it was made from: the folder gets a GGUF adapter too"


@dataclass(frozen=True)
class Source:
    """The base model. `load` gives its VM, which is let go while the student needs the memory."""

    name: str
    settings: Mapping[str, Any]
    load: Callable[[], "VM"]
    named: Mapping[str, str] = field(default_factory=dict)  # the program's other models


def bake(
    vm: "VM",
    program: Program,
    rows: Iterable[Mapping[str, Any]],
    folder: FilePath,
    params: Params | None = None,
    *,
    prompt: Program | None = None,
    avoid: str | Sequence[str] = (),
    avoid_regex: str | Sequence[str] = (),
    avoid_column: str | None = None,
    rank: int = Training.rank,
    epochs: int = Training.epochs,
    learning_rate: float = Training.learning_rate,
    merge: bool = False,
    column: Mapping[str, str] | None = None,
    **options: Any,
) -> Baking:
    """Train a LoRA adapter to write as the program does, and measure it on held-out rows.

    The adapter is for `prompt`, or else for the program's first variant. `options` are those of
    `VM.generate`. The same call carries on in a folder that it has begun.
    """
    from ..vm import VM, engine_of

    if not isinstance(vm, VM):
        raise OptionError(f"expected a VM, not {type(vm).__name__}")
    if not isinstance(folder, str | os.PathLike):
        raise OptionError(f"the folder must be a path, not {type(folder).__name__}")
    check_rows(rows)
    habit = Habit.of(avoid, avoid_regex, avoid_column)
    training = Training(rank, epochs, learning_rate)
    plan = BakePlan(program, prompt, params, options, habit, training, column)
    name, settings = _origin(vm)
    bound = {**program.header.models, **engine_of(vm).bound}
    named = {each: _label(bound.get(each)) for each in (*program.model_names, *program.judge_names)}
    source = Source(_label(name), settings, lambda: vm, named)
    with scratch_file() as file:
        return Bake(plan, Rows(rows, "the table", plan, file), source, Path(folder)).run(merge)


def _origin(vm: "VM") -> tuple[str, Mapping[str, Any]]:
    from ..vm import origin_of

    if origin := origin_of(vm):
        return origin
    kind = type(vm.backend).__name__
    if kind == "TransformersBackend":
        hint = "save it with save_pretrained(folder), and use VM(folder)"
        raise ModelError("an adapter must name its base model, and this one has no name", hint=hint)
    raise ModelError(f"a {kind} cannot be trained", hint=_ORIGINAL)


def _label(model: object) -> str:
    """A name that holds in any folder and any process."""
    if not isinstance(model, str | os.PathLike):
        return getattr(model, "__qualname__", type(model).__name__)
    return os.path.abspath(model) if os.path.exists(model) else os.fspath(model)


class Bake:
    def __init__(
        self,
        plan: BakePlan,
        rows: Rows,
        source: Source,
        path: Path,
        progress: Progress = lambda *_: nullcontext(lambda: None),
    ) -> None:
        self._plan, self._rows, self._source, self._progress = plan, rows, source, progress
        self._vm: VM | None = None
        dtype = source.settings["dtype"] and str(source.settings["dtype"]).removeprefix("torch.")
        job = identify(plan.teacher, rows.digest, source.name, dtype, source.named)
        formats = plan.prompt.header.options
        formats = {name: formats.get(name) for name in ("chat", "template_args", "start_token")}
        job["prompt"] = digest_of([Program(plan.prompt.loads, ()).dumps(), formats])
        job["training"] = digest_of(asdict(plan.training))
        self._job = job
        self.folder = Folder(path, job | {"seed": plan.seed})

    def run(self, merge: bool) -> Baking:
        folder, habit = self.folder, self._plan.habit
        words = [row.words for row in self._rows.held_out()]
        measure = digest_of([habit.phrases, habit.regexes, words])
        is_trained = self._is_trained()
        student = self._student(will_train=not is_trained)
        if not is_trained:
            self._writer().check()
        with folder.claimed():
            if not self._is_trained():
                self._train(student)
            has_gguf = self._export(student)
            if is_current := folder.manifest.get("measure") == measure:
                baking = Baking.from_figures(folder.manifest["results"])
            else:
                baking = self._measure(student)
            if merge and not (folder.path / MERGED).exists():
                self._merge(student)
                is_current = False
            entries = card.description(self._plan, self._rows.columns, self._source.name)
            entries |= {"measure": measure, "results": baking.figures()}
            if not (is_current and (folder.path / CARD).exists()):  # the user may have edited it
                write_file(folder.path / CARD, card.card(entries, baking, folder.path, has_gguf))
            if has_gguf and not (folder.path / MODELFILE).exists():
                write_file(folder.path / MODELFILE, modelfile(entries, student.tokenizer()))
            folder.update(**entries)
            folder.clear_work()
        return baking

    def _is_trained(self) -> bool:
        has_files = all((self.folder.path / name).exists() for name in PEFT_FILES)
        return has_files and "divergence" in self.folder.manifest

    def _student(self, will_train: bool) -> "Student":
        """Whatever is wrong with the model is refused here, before any work."""
        from ..vm import is_hub_name

        name, settings = self._source.name, self._source.settings
        if name.lower().endswith(".gguf") or is_hub_name(name):
            raise ModelError(f"{name} is a GGUF model, which cannot be trained", hint=_ORIGINAL)
        for module in ("peft", "gguf", "filelock"):
            require(module, "bake")
        from .gguf_adapter import ARCHITECTURES
        from .student import Student

        if (config := Student.read_config(name, settings)) is None:
            self._writer()  # it says why the model does not load, or that a plugin took the name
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
            warnings.warn(BoolangWarning(message, hint=hint), stacklevel=4)
        return student

    def _writer(self) -> Writer:
        if self._vm is None:
            self._vm = self._source.load()
            _origin(self._vm)
        return Writer(self._vm, self._plan)

    def _free_memory(self) -> None:
        import torch

        self._vm = None
        gc.collect()
        torch.cuda.empty_cache()

    @contextmanager
    def _stage(
        self,
        name: str,
        about: str,
        rows: Callable[[], Iterable[Row]],
        start: Callable[[], Callable[[Iterable[Row]], Iterator[Record]]],
    ) -> Iterator[Results]:
        """A record of each row, in a file of this name. `start` loads a model, if one is needed."""
        path, total = self.folder.work / f"{name}.jsonl", sum(1 for _ in rows())
        with open_results(
            path, self._rows.total, self._job, self._plan.seed, keeps_seed=True, overwrite=False
        ) as results:
            if results.tally.rows < total:
                write = start()
                with self._progress(about, "row", total, results.tally.rows) as advance:
                    for record in write(row for row in rows() if row.number not in results):
                        results.append(record)
                        advance()
            if first := results.tally.first_error:
                count = f"{results.tally.errors:,} of {total:,} rows failed while {about}"
                message = f"{count}, and are left out: in row {first[0]}, {first[1]}"
                warnings.warn(BoolangWarning(message), stacklevel=1)
            yield results

    def _held_out(
        self, name: str, about: str, rows: Sequence[Row], start: Callable[[], Any]
    ) -> dict[int, Record]:
        with self._stage(name, about, lambda: rows, start) as results:
            records = {each["row"]: each for each in results.in_order() if "error" not in each}
        if not records:
            if not self._is_trained():
                self.folder.abandon()
            raise OptionError(f"every held-out row failed while {about}")
        return records

    def _steered(self) -> dict[int, Record]:
        about, rows = "writing the held-out rows' steered replies", self._rows.held_out()
        return self._held_out("steered", about, rows, lambda: self._writer().teach)

    def _train(self, student: "Student") -> None:
        from ..vm import explained_memory
        from .training import Examples, Trainer, mean_divergence

        folder, plan = self.folder, self._plan
        about = "writing replies to learn from"
        with self._stage(
            "teacher", about, self._rows.training, lambda: self._writer().teach
        ) as out:
            count = out.tally.rows - out.tally.errors
        if count < MIN_ROWS // 2:
            folder.abandon()
            raise OptionError(f"only {count} rows got a reply, which is too few to learn from")
        steered = self._steered().values()
        self._free_memory()

        model = student.load(plan.seed)
        with (folder.work / "teacher.jsonl").open("rb") as stream, explained_memory():
            checkpoint = folder.work / "checkpoint.pt"
            trainer = Trainer(model, Examples(stream), plan.training, plan.seed, checkpoint)
            with self._progress("training", "step", trainer.steps, trainer.done) as advance:
                for _ in trainer.run():
                    advance()
            divergence = {"baked": mean_divergence(model, steered)}
            with model.disable_adapter():
                divergence["plain"] = mean_divergence(model, steered)
        draft = folder.draft("adapter")
        with writing(draft, CARRIES_ON):
            student.save(model, draft)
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

    def _measure(self, student: "Student") -> Baking:
        folder, rows = self.folder, self._rows.held_out()
        self._free_memory()
        records = {}
        about = "writing the held-out rows' {} replies"
        records["baked"] = self._held_out(
            "baked",
            about.format("baked"),
            rows,
            lambda: Writer(student.baked(folder.path), self._plan).answer,
        )
        self._free_memory()
        records["steered"] = self._steered()
        records["plain"] = self._held_out(
            "plain", about.format("plain"), rows, lambda: self._writer().answer
        )

        rows = [row for row in rows if all(row.number in records[side] for side in SIDES)]
        replies = {
            side: {r.number: records[side][r.number]["replies"] for r in rows} for side in SIDES
        }
        together = {
            r.number: [each for side in SIDES for each in replies[side][r.number]] for r in rows
        }

        def start_scoring() -> Callable[[Iterable[Row]], Iterator[Record]]:
            writer = self._writer()
            return lambda pending: writer.costs(pending, together)

        costs = self._held_out("costs", "measuring fluency", rows, start_scoring)
        for number, record in costs.items():
            for reply, cost in zip(together[number], record["costs"], strict=True):
                reply["cost"] = cost
        rows, manifest = [row for row in rows if row.number in costs], folder.manifest
        return judge(
            rows, replies, manifest["divergence"], self._plan.habit, manifest["training_rows"]
        )

    def _merge(self, student: "Student") -> None:
        self._free_memory()
        draft = self.folder.draft(MERGED)
        with self._progress("merging", "model", 1, 0), writing(draft, CARRIES_ON):
            student.merge(self.folder.path, draft)
        self.folder.publish(draft)
