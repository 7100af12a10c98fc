"""Converted weights in the user's cache folder, so that a later start only maps them.

A file is an arena's bytes, and then a checksum of those and of all that they were made from.
Nothing here fails: a file that cannot be read or written costs the time of converting again.
"""

import hashlib
import math
import mmap
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import filelock
import platformdirs
import torch
import xxhash
from torch import Tensor

from ....common.errors import OptionError

FOLDER_SETTING, LIMIT_SETTING = "BOOLANG_CACHE", "BOOLANG_CACHE_GIB"
_GIB = 1 << 30
_DEFAULT_LIMIT = 20
_SPARE_BYTES = 2 * _GIB  # of the disk, which a file never takes
_CHECKSUM_BYTES = 16
_SUFFIX = ".weights"


class WeightFile:
    def __init__(self, recipe: object) -> None:
        """The text of `recipe` must change with anything that changes the weights."""
        self._recipe, self._limit = repr(recipe).encode(), _limit()
        cache = os.environ.get(FOLDER_SETTING) or platformdirs.user_cache_dir("boolang")
        name = hashlib.sha256(self._recipe).hexdigest()[:32]
        self.path = Path(os.path.expanduser(cache), "weights", name + _SUFFIX)

    def read(self) -> Tensor | None:
        """The mapped bytes, or None if there is no whole file of this recipe."""
        if not self._limit:
            return None
        try:
            with self.path.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):  # an empty file cannot be mapped
            return None
        with suppress(AttributeError, OSError):  # only Linux has it
            mapped.madvise(mmap.MADV_HUGEPAGE)
        data = torch.frombuffer(mapped, dtype=torch.uint8)[:-_CHECKSUM_BYTES]
        if self._checksum([data]) != mapped[-_CHECKSUM_BYTES:]:
            return None
        with suppress(OSError):
            self.path.touch()  # so that it is the last to go
        return data

    def write(self, parts: Sequence[Tensor]) -> None:
        """Unless another process is writing, or there is no room."""
        size = sum(map(len, parts)) + _CHECKSUM_BYTES
        if size > self._limit:
            return
        folder = self.path.parent
        with suppress(OSError):  # which a lock's Timeout is too
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(folder / "lock", timeout=0):
                draft = folder / "draft"
                draft.unlink(missing_ok=True)  # a process that was killed leaves it
                if self._make_room(size):
                    self._write(draft, parts)

    def _make_room(self, size: int) -> bool:
        """Delete the files that were used longest ago, unless the disk would still be full."""
        folder = self.path.parent
        files = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
        total, old = sum(each.st_size for each in files.values()), []
        kept = total
        for path in sorted(files, key=lambda path: (path != self.path, files[path].st_mtime_ns)):
            if path == self.path or kept + size > self._limit:
                old.append(path)
                kept -= files[path].st_size
        if shutil.disk_usage(folder).free + total - kept < size + _SPARE_BYTES:
            return False
        for path in old:
            path.unlink()  # a process that has mapped it keeps its bytes
        return True

    def _write(self, draft: Path, parts: Sequence[Tensor]) -> None:
        """There is no wait for the disk, since the checksum finds what a power cut tears."""
        try:
            with draft.open("xb") as file:
                file.writelines(part.numpy().data for part in parts)
                file.write(self._checksum(parts))
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def _checksum(self, parts: Sequence[Tensor]) -> bytes:
        checksum = xxhash.xxh3_128(self._recipe)
        for part in parts:
            checksum.update(part.numpy().data)
        return checksum.digest()


def _limit() -> float:
    setting = os.environ.get(LIMIT_SETTING) or _DEFAULT_LIMIT
    with suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return float(setting) * _GIB
    raise OptionError(f"{LIMIT_SETTING} must be a number, 0 or more, not {setting!r}")
