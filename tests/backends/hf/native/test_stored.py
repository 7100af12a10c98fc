"""The cache of converted weights: it saves the conversion, and never changes a logit."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import filelock
import pytest
import torch

from boolang import OptionError, Row, TransformersBackend
from boolang.backends.hf import native
from boolang.backends.hf.native import stored
from boolang.backends.hf.native.matrix import Matrix
from boolang.backends.hf.native.stored import WeightFile

from ....models import tiny_folder

pytestmark = pytest.mark.skipif(not native.kernel(), reason=native.describe())
PARTS = [torch.arange(100, dtype=torch.uint8)] * 10


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(stored.FOLDER_SETTING, str(tmp_path / "cache"))
    monkeypatch.delenv(stored.LIMIT_SETTING, raising=False)
    monkeypatch.setattr(stored, "_SPARE_BYTES", 0)
    return tmp_path / "cache" / "weights"


@pytest.fixture
def folder(tmp_path):
    return tiny_folder(tmp_path / "model", "llama")


@pytest.fixture
def start(monkeypatch):
    """Gives a model's logits, and whether it had to convert anything."""
    fill, calls = Matrix._fill, []
    monkeypatch.setattr(Matrix, "_fill", lambda *given: calls.append(fill(*given)))

    def start(folder, dtype="int8"):
        calls.clear()
        backend = TransformersBackend.from_pretrained(str(folder), device="cpu", dtype=dtype)
        return backend.logits([Row((1, 2, 3), [])]).tolist(), bool(calls)

    return start


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "stablelm"])
def test_a_second_start_converts_nothing(start, tmp_path, cache, family):
    folder = tiny_folder(tmp_path / "model", family)
    first = {dtype: start(folder, dtype) for dtype in ("int8", "int4")}
    assert first["int8"][0] != first["int4"][0]
    for dtype, (logits, has_converted) in first.items():
        assert has_converted
        assert start(folder, dtype) == (logits, False)
    start(folder, None)
    assert len(list(cache.glob("*.weights"))) == 2


@pytest.mark.parametrize("fault", ["empty", "short", "cut", "longer", "one bit", "foreign"])
def test_a_bad_file_is_rebuilt(start, folder, tmp_path, cache, fault):
    start(tiny_folder(tmp_path / "other", "llama", initializer_range=0.1))
    (other,) = cache.glob("*.weights")
    logits, _ = start(folder)
    (path,) = set(cache.glob("*.weights")) - {other}
    good = path.read_bytes()
    flipped = good[:9000] + bytes([good[9000] ^ 1]) + good[9001:]
    faults = {"empty": b"", "short": good[:5], "cut": good[:-64], "longer": good + bytes(64)}
    path.write_bytes((faults | {"one bit": flipped, "foreign": other.read_bytes()})[fault])
    assert start(folder) == (logits, True)
    assert path.read_bytes() == good


def test_weights_that_change_under_the_same_size_and_date_are_noticed(start, folder, tmp_path):
    other = tiny_folder(tmp_path / "other", "llama", initializer_range=0.1)
    path = "model.safetensors"
    start(folder)
    status = (folder / path).stat()
    shutil.copyfile(other / path, folder / path)
    os.utime(folder / path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start(folder) == (start(other)[0], True)


def test_a_folder_that_cannot_be_made_costs_only_time(start, folder, cache, monkeypatch):
    logits, _ = start(folder)
    monkeypatch.setenv(stored.FOLDER_SETTING, str(folder / "config.json"))
    assert start(folder) == start(folder) == (logits, True)


def test_a_disk_that_fills_is_left_with_no_draft(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(WeightFile, "_checksum", full)
    WeightFile("a").write(PARTS)
    assert {path.name for path in cache.iterdir()} <= {"lock"}


def test_a_disk_that_is_nearly_full_is_left_alone(monkeypatch):
    WeightFile("a").write(PARTS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    WeightFile("b").write(PARTS)
    assert WeightFile("a").path.exists() and not WeightFile("b").path.exists()


def test_the_file_used_longest_ago_goes_first(cache, monkeypatch):
    monkeypatch.setenv(stored.LIMIT_SETTING, str(2500 / 2**30))
    a, b, c = map(WeightFile, "abc")
    for age, file in enumerate((a, b)):
        file.write(PARTS)
        os.utime(file.path, (age, age))
    (cache / "draft").write_bytes(b"left by a process that was killed")
    assert torch.equal(a.read(), torch.cat(PARTS))
    c.write(PARTS)
    WeightFile("too large").write(PARTS * 3)
    assert set(cache.iterdir()) - {cache / "lock"} == {a.path, c.path}


def test_the_limit_can_turn_it_off(start, folder, cache, monkeypatch):
    monkeypatch.setenv(stored.LIMIT_SETTING, "0")
    start(folder)
    assert not cache.exists()
    monkeypatch.setenv(stored.LIMIT_SETTING, "20G")
    with pytest.raises(OptionError, match="BOOLANG_CACHE_GIB must be a number"):
        start(folder)


def test_a_start_does_not_wait_for_another_that_is_writing(start, folder, cache):
    cache.mkdir(parents=True)
    with filelock.FileLock(cache / "lock"):
        logits, _ = start(folder)
    assert start(folder) == (logits, True)


def test_readers_among_writers_get_a_whole_file_or_none():
    def work(_):
        WeightFile("a").write(PARTS)
        return WeightFile("a").read()

    with ThreadPoolExecutor(4) as pool:
        read = [each for each in pool.map(work, range(60)) if each is not None]
    assert read and all(torch.equal(each, torch.cat(PARTS)) for each in read)
