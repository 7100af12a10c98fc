"""The files that engines load, all made from the saved adapter. None needs the table."""

import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from ..common.errors import WriteError
from ..common.files import write_file, writing
from ..runs.run import Progress
from ..tables.stored import CARRIES_ON
from . import gguf_files
from .chat_template import chat_template, render
from .folder import ADAPTER_GGUF, MERGED, MODEL_GGUF, MODELFILE, PEFT_FILES, TEMPLATE, Folder
from .gguf_families import ARCHITECTURES, is_known
from .gguf_vocabulary import Vocabulary
from .layout import Layout
from .modelfile import Modelfile
from .plan import BakePlan
from .student import Student, saving

_GIB = 1 << 30
_SPARE_BYTES = 64 << 20  # for the vocabulary, the adapter and its checkpoint
# llama.cpp's own order has the temperature last.
_SAMPLER_ORDER = "penalties;top_k;temperature;top_p;min_p"


class Export:
    def __init__(
        self,
        folder: Folder,
        student: Student,
        plan: BakePlan,
        layout: Layout,
        gguf_type: str,
        merge: bool,
    ) -> None:
        self.folder, self.student, self.layout, self.gguf_type = folder, student, layout, gguf_type
        self._options, config = plan.student.program.header.options, student.config
        self.sampler = plan.sampler | {"order": _SAMPLER_ORDER}
        self.sampler |= {"temperature": 0} if self.sampler["greedy"] else {}
        self._vocabulary = Vocabulary(student.tokenizer)
        self.is_listed = config.model_type in ARCHITECTURES
        """Whether llama.cpp and vLLM are known to load the adapter itself."""
        self.can_convert = is_known(config) and self._vocabulary.is_known
        wants_model = gguf_type != "none"
        self.shipped = PEFT_FILES[1]
        """What an engine will run, and so what is measured."""
        if wants_model:
            self.shipped = MODEL_GGUF if self.can_convert else MERGED
        self.merges = merge or self.shipped == MERGED or (folder.path / MERGED).exists()

    @property
    def label(self) -> str:
        kinds = {MODEL_GGUF: f"{MODEL_GGUF} ({self.gguf_type})", MERGED: f"{MERGED}/"}
        return kinds.get(self.shipped, self.shipped)

    @cached_property
    def template(self) -> str:
        return chat_template(self.layout, self.student.tokenizer, self._options)

    @cached_property
    def modelfile(self) -> Modelfile:
        return Modelfile(self.student.tokenizer, self.template, self.layout, self.sampler)

    def lacking(self) -> list[str]:
        """The whole models that are still to be written."""
        path, manifest = self.folder.path, self.folder.manifest
        has_gguf = (path / MODEL_GGUF).exists() and manifest.get("gguf_type") == self.gguf_type
        lacks = {
            MODEL_GGUF: self.shipped == MODEL_GGUF and not has_gguf,
            MERGED: self.merges and not (path / MERGED).exists(),
        }
        return [name for name in lacks if lacks[name]]

    def check_room(self) -> None:
        outline, path = self.student.outline, self.folder.path
        sizes = {
            name: sum(weight.numel() for weight in outline.parameters())
            * self.student.dtype.itemsize
            if name == MERGED
            else gguf_files.model_bytes(outline, self.gguf_type)
            for name in self.lacking()
        }
        needed = sum(sizes.values()) + _SPARE_BYTES
        free = shutil.disk_usage(path if path.exists() else path.absolute().parent).free
        if sizes and needed > free:
            raise WriteError(
                f"the whole model needs {needed / _GIB:,.1f} GiB in {path}, "
                f"and {free / _GIB:,.1f} GiB are free",
                hint="make room, or write the adapter alone: --gguf-type none, and no --merge",
            )

    def write_models(self, progress: Progress) -> None:
        folder, student = self.folder, self.student
        self.check_room()
        if self.is_listed and not (folder.path / ADAPTER_GGUF).exists():
            with writing(folder.path / ADAPTER_GGUF, CARRIES_ON):
                adapter = gguf_files.Adapter(folder.path)
                gguf_files.write_adapter(adapter, student.config, folder.work / ADAPTER_GGUF)
            folder.publish(folder.work / ADAPTER_GGUF)
        lacking = self.lacking()
        if MODEL_GGUF in lacking:
            self._write_gguf(progress)
            folder.publish(folder.work / MODEL_GGUF)
            folder.update(gguf_type=self.gguf_type)
        if MERGED in lacking:
            with progress(f"writing {MERGED}/", "model", 1, 0):
                self._merge(draft := folder.draft(MERGED))
            folder.publish(draft)

    def write_prompts(self) -> None:
        """One that is there stays, since the user may have edited it."""
        template, modelfile = self.folder.path / TEMPLATE, self.folder.path / MODELFILE
        if not template.exists():
            write_file(template, self.template)
        # That of a folder of version 1 puts the adapter on a base.
        is_usable = modelfile.exists() and b"\nADAPTER " not in modelfile.read_bytes()
        if self.gguf_type != "none" and not is_usable:
            write_file(modelfile, self.modelfile.text)

    def baked(self, base: Any) -> Any:
        """The base model, changed in place to have the very weights that an engine will load."""
        if self.shipped == MODEL_GGUF:
            gguf_files.read_weights(self.folder.path / MODEL_GGUF, base)
            return base
        adapted = self.student.with_adapter(base, self.folder.path)
        return adapted.merge_and_unload() if self.shipped == MERGED else adapted

    def _write_gguf(self, progress: Progress) -> None:
        folder, model = self.folder, self.student.base()
        opening = render(self.student.tokenizer, self.template, ("user", "a"))
        with (
            progress(f"writing {MODEL_GGUF}", "tensor", len([*model.parameters()]), 0) as advance,
            writing(folder.path / MODEL_GGUF, CARRIES_ON),
        ):
            parts = gguf_files.Adapter(folder.path), self._vocabulary, folder.work / MODEL_GGUF
            prompt = self.template, opening, self.sampler
            gguf_files.write_model(model, *parts, self.gguf_type, *prompt, advance)

    def _merge(self, draft: Path) -> None:
        """It stays in the type of training, as a narrower one would round off the change."""
        student, tokenizer = self.student, self.student.tokenizer
        merged = student.with_adapter(student.base(), self.folder.path).merge_and_unload()
        with saving(draft):
            merged.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            write_file(draft / TEMPLATE, self.template)
            # For SentencePiece, llama.cpp's converter needs two things that are no longer saved.
            settings = {"_raise_exceptions_for_missing_entries": False}
            settings |= {"_raise_exceptions_for_connection_errors": False}
            if pieces := cached_file(student.name, "tokenizer.model", **settings):
                shutil.copyfile(pieces, draft / "tokenizer.model")
                added = {
                    n: each.__getstate__() for n, each in tokenizer.added_tokens_decoder.items()
                }
                config = json.loads((path := draft / "tokenizer_config.json").read_bytes())
                write_file(path, json.dumps(config | {"added_tokens_decoder": added}, indent=2))
