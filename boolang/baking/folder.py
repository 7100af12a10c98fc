"""The output folder, which is a stored format. See docs/deploying.md."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..common.display import listed
from ..common.errors import BoolangError, require
from ..common.files import opening, write_file, writing

VERSION = 1

MANIFEST, CARD, MODELFILE = "bake.json", "README.md", "Modelfile"
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors")
GGUF, MERGED = "adapter.gguf", "merged"
BASE_GGUF = "base.gguf"  # the user puts it there
WORK = "unfinished"  # it holds rows, as tokens and as replies, so it goes when the bake ends

_LOCK = ".bake.lock"
_ELSEWHERE = "name another folder, or delete this one"
_PARTS = {"settings": "choice of settings", "training": "rank, epochs or learning rate"}


class Folder:
    """Making one changes nothing, and refuses a folder that holds anything but this same bake."""

    def __init__(self, path: Path, job: Mapping[str, Any]) -> None:
        self.path, self.work, self._job = path, path / WORK, dict(job)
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
            version, job = manifest["version"], dict(manifest["job"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            message = f"{path} holds other files, and is not the output of a bake"
            raise BoolangError(message, hint="name a new or empty folder") from None
        if version != VERSION:
            message = f"{path} has format version {version!r:.20}, not {VERSION}"
            raise BoolangError(message, hint=f"upgrade boolang, {_ELSEWHERE}")
        if changed := [part for part in self._job if job.get(part) != self._job[part]]:
            parts = listed(_PARTS.get(part, part) for part in changed)
            message = f"{path} holds another bake, with a different {parts}"
            raise BoolangError(message, hint=_ELSEWHERE)
        return manifest

    @contextmanager
    def claimed(self) -> Iterator[None]:
        filelock = require("filelock", "bake")
        with opening(self.path):
            self.path.mkdir(exist_ok=True)
            lock = filelock.FileLock(self.path / _LOCK, timeout=0)
            try:
                lock.acquire()
            except filelock.Timeout:
                message = f"another job is writing {self.path}"
                raise BoolangError(message, hint="wait for it, or stop it") from None
        try:
            self.manifest = self._read()  # another job may have come and gone
            if not self.manifest:
                self.update()
            with opening(self.work):
                self.work.mkdir(exist_ok=True)
            yield
        finally:
            if sys.platform == "win32":  # it deletes no open file, ours or another job's
                lock.release()
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            lock.release()

    def update(self, **entries: Any) -> None:
        self.manifest = {"version": VERSION, "job": self._job} | self.manifest | entries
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

    def abandon(self) -> None:
        """For a bake that cannot go on, so that a mended command may use the folder."""
        if not self.is_finished:
            self.clear_work()
            (self.path / MANIFEST).unlink()
