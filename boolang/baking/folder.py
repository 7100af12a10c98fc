"""The output folder, which is a stored format. See docs/deploying.md."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..common.display import listed
from ..common.errors import BoolangError, OptionError
from ..common.files import opening, write_file, writing
from ..runs.file import locked

VERSION = 2

MANIFEST, CARD, MODELFILE = "bake.json", "README.md", "Modelfile"
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
ADAPTER_GGUF, MODEL_GGUF, MERGED = "adapter.gguf", "model.gguf", "merged"
TEMPLATE = "chat_template.jinja"
WORK = "unfinished"  # it holds rows, as tokens and as replies, so it goes when the bake ends

_LOCK = ".bake.lock"
_ELSEWHERE = "name another folder, or delete this one"
_PARTS = {
    "settings": "choice of settings",
    "models": "model",
    "training": "rank, epochs or learning rate",
}


class TooFewReplies(OptionError):
    """The bake cannot go on."""


class Folder:
    """Making one changes nothing, and refuses a folder that holds anything but a bake."""

    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / WORK
        if not path.exists() and not path.absolute().parent.is_dir():
            raise BoolangError(f"cannot write {path}: there is no folder {path.parent}")
        self.manifest = self._read()

    @property
    def is_finished(self) -> bool:
        return "results" in self.manifest

    def _read(self) -> dict[str, Any]:
        path = self.path
        if path.exists() and not path.is_dir():
            raise BoolangError(f"{path} is a file, not a folder", hint="name a new folder")
        with opening(path):
            names = [each.name for each in path.iterdir()] if path.exists() else []
        # A kill may leave a lock or a draft, and macOS leaves a file in any folder it has shown.
        if all(name in (_LOCK, ".DS_Store") or name.startswith(".boolang-") for name in names):
            return {}
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            version, _ = manifest["version"], dict(manifest["job"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            message = f"{path} holds other files, and is not the output of a bake"
            raise BoolangError(message, hint="name a new or empty folder") from None
        if version not in (1, VERSION):
            message = f"{path} has format version {version!r:.20}, not {VERSION}"
            raise BoolangError(message, hint=f"upgrade boolang, {_ELSEWHERE}")
        return manifest

    def refuse(self, changed: Sequence[str]) -> None:
        """If any part of the job is not that of the bake in the folder."""
        if changed:
            parts = listed(dict.fromkeys(_PARTS.get(part, part) for part in changed))
            message = f"{self.path} holds another bake, with a different {parts}"
            raise BoolangError(message, hint=_ELSEWHERE)

    def check(self, job: Mapping[str, Any]) -> None:
        ours = self.manifest.get("job", job)
        self.refuse([part for part in {**job, **ours} if job.get(part) != ours.get(part)])

    @contextmanager
    def claimed(self, job: Mapping[str, Any]) -> Iterator[None]:
        with opening(self.path):
            self.path.mkdir(exist_ok=True)
        with locked(self.path / _LOCK, self.path):
            self.manifest = self._read()  # another job may have come and gone
            self.check(job)
            if not self.manifest:
                self.update(version=VERSION, job=job)
            with opening(self.work):
                self.work.mkdir(exist_ok=True)
            try:
                yield
            except TooFewReplies:  # so that a mended command may use the folder
                if not self.is_finished:
                    self.clear_work()
                    (self.path / MANIFEST).unlink()
                raise

    def update(self, **entries: Any) -> None:
        self.manifest = self.manifest | entries
        text = json.dumps(self.manifest, indent=2, ensure_ascii=False)
        write_file(self.path / MANIFEST, text + "\n")

    def draft(self, name: str) -> Path:
        """An empty folder in which to write what `publish` then moves into place, whole."""
        shutil.rmtree(self.work / name, ignore_errors=True)
        with opening(self.work):
            (self.work / name).mkdir()
        return self.work / name

    def publish(self, draft: Path) -> None:
        with writing(self.path / draft.name):
            # safetensors makes files that only their owner can read, and an engine may be another.
            for file in draft.glob("*.safetensors") if draft.is_dir() else [draft]:
                with suppress(OSError):
                    shutil.copymode(self.path / MANIFEST, file)
            draft.replace(self.path / draft.name)

    def clear_work(self) -> None:
        with writing(self.work):
            shutil.rmtree(self.work)
