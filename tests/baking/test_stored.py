"""Folders that each version stored: one finished, and one that was killed in training."""

import json
import shutil

import pytest
import torch

from ..models import GPT2
from ..paths import GOLDEN

peft = pytest.importorskip("peft")
pytest.importorskip("gguf")

from boolang.baking import elsewhere, training  # noqa: E402
from boolang.runs.runner import ReplyWriter  # noqa: E402

pytestmark = pytest.mark.usefixtures("toy_graders")

CSV = "message\n" + "".join(f"secret {number}\n" for number in range(40))
PROGRAM = ["-e", r"\@system Help.{ Be brief.~ Go on.}", "-"]
FLAGS = ["--ban", "~", "--avoid-regex", "[a-m]", "--max-tokens", 6, "--rank", 1, "--json"]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def results(folder):
    return json.loads((folder / "bake.json").read_bytes())["results"]


@pytest.fixture
def bake(cli, tmp_path):
    for version in 1, 2:  # the first has the base model too
        shutil.unpack_archive(GOLDEN / f"bake-folders-v{version}.zip", tmp_path)

    def bake(folder, *flags):
        flags = [*FLAGS, "-m", tmp_path / "base", "-o", folder, *flags]
        return cli("bake", *PROGRAM, *flags, stdin=CSV)

    return bake


@pytest.mark.parametrize("version", [1, 2])
def test_a_finished_one_gives_its_report_and_stays_as_it_is(bake, tmp_path, version):
    before = contents(folder := tmp_path / f"finished-v{version}")
    result = bake(folder)
    assert json.loads(result.stdout) == results(folder) | {"examples": []}
    assert "is baked already" in result.stderr and contents(folder) == before


@pytest.mark.parametrize("version", [1, 2])
def test_an_unfinished_one_is_kept_from_another_bake_and_ends_as_it_would_have(
    bake, tmp_path, version, monkeypatch
):
    before = contents(folder := tmp_path / f"unfinished-v{version}")
    assert "holds another bake" in bake(folder, "--seed", 1).stderr
    assert contents(folder) == before

    written, write = set(), ReplyWriter._prepare

    def noting(self, work, inputs):
        if work.cells and not work.tokens:
            written.add(self._candidates[work.candidates[0]].name)
        return write(self, work, inputs)

    monkeypatch.setattr(ReplyWriter, "_prepare", noting)
    monkeypatch.setattr(elsewhere, "TAUGHT", range(0, len(elsewhere.MESSAGES), 2))
    result = bake(folder)
    assert result.exit_code == 0, result.stderr
    assert "steered" not in written and (folder / "model.gguf").exists()
    finished = tmp_path / f"finished-v{version}"
    weights = (peft.load_peft_weights(str(path), "cpu") for path in (folder, finished))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    for side in "plain", "steered":
        assert results(folder)[side]["habit"] == results(finished)[side]["habit"]


def test_a_finished_one_of_version_1_gets_a_model_for_ollama_when_asked(
    bake, tmp_path, monkeypatch
):
    monkeypatch.delattr(training, "Trainer")
    folder = tmp_path / "finished-v1"
    before, adapter = results(folder), (folder / "adapter_model.safetensors").read_bytes()
    assert "--gguf-type Q8_0 adds the whole model" in bake(folder).stderr
    assert bake(folder, "--gguf-type", "Q8_0").exit_code == 0
    assert (folder / "Modelfile").read_text().startswith("FROM ./model.gguf\n")
    assert (folder / "adapter_model.safetensors").read_bytes() == adapter
    assert results(folder)["plain"]["cost"] == pytest.approx(before["plain"]["cost"], abs=1e-3)


def test_one_of_version_1_on_a_model_of_the_hub(cli, tmp_path):
    golden = GOLDEN / "bake-v1.json"
    shutil.copy(golden, tmp_path / "bake.json")
    for name in "adapter_config.json", "adapter_model.safetensors":  # PEFT's formats, and not read
        (tmp_path / name).touch()
    flags = ["-m", GPT2, "--max-tokens", 2, "--rank", 1, "--ban", "the", "-o", tmp_path, "--json"]
    result = cli("bake", "-e", r"\(message){~ is}", "-", *flags, stdin=CSV)
    assert json.loads(result.stdout) == results(tmp_path) | {"examples": []}
    assert (tmp_path / "bake.json").read_bytes() == golden.read_bytes()
