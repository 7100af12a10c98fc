import functools
import json
import shutil
import sys

import pytest

import boolang
from boolang import BoolangWarning

from ..models import toy_backend

lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from boolang.experiments.harness import ProgramModel  # noqa: E402

INPUT = boolang.compile(r"\(input)")
LONG = "A long story. " * 30


def requests(*arguments):
    return [Instance("loglikelihood", {}, each, 0) for each in arguments]


@pytest.fixture(scope="module")
def models(tiny):
    from lm_eval.models.huggingface import HFLM

    return ProgramModel(boolang.VM(tiny), INPUT, {}, {}, tiny), HFLM(tiny, device="cpu")


@pytest.mark.filterwarnings("ignore:variant 0 ends in a space")
def test_the_plain_program_gives_the_results_of_hf(models):
    ours, theirs = models
    asked = requests(*((text, {"until": ["e"], "max_gen_toks": 6}) for text in ("Q: Why?", LONG)))
    with pytest.warns(BoolangWarning, match="lose their start"):
        texts = ours.generate_until(asked)
    # A sample that is cut inside a character leaves that character out.
    assert texts == [text.removesuffix("\ufffd") for text in theirs.generate_until(asked)]

    pairs = [("Q: Why?", " So"), ("", "Alone"), ("Q: Why?", " No"), ("Q: ", "A"), (LONG, " End")]
    asked = requests(*pairs, *((f"Q: {n}", chr(byte)) for n in "12" for byte in range(32, 127)))
    scores, is_greedy = zip(*ours.loglikelihood(asked), strict=True)
    expected, expected_greedy = zip(*theirs.loglikelihood(asked), strict=True)
    assert scores == pytest.approx(expected, abs=1e-3)
    assert is_greedy == expected_greedy and any(is_greedy)

    asked = requests(("Short",), (LONG,))
    expected = theirs.loglikelihood_rolling(asked)
    assert ours.loglikelihood_rolling(asked) == pytest.approx(expected, abs=1e-2)


def test_a_conversation_goes_through_the_chat_template(models):
    history = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Why?"}]

    def lead(model):
        """hf also scores the newline that ends the template, which is the same for each answer."""
        context = model.apply_chat_template(history)
        (a, _), (b, _) = model.loglikelihood(requests((context, "So"), (context, "No")))
        return a - b

    assert lead(models[0]) == pytest.approx(lead(models[1]), abs=1e-3)


def test_requests_are_steered_in_shared_passes():
    vm, program = boolang.VM(toy_backend()), boolang.compile(r"\(input)~A:\:\(w)")
    model = ProgramModel(vm, program, {"w": 2}, {"rule": "whole"}, "toy")
    results = model.loglikelihood(requests(("a", "x"), ("b", "x"), ("a", "y")))
    assert len(vm.backend.calls) == 1
    expected = vm.score(program, ["y"], {"input": "a", "w": 2}, rule="whole", start_token="none")
    assert results[2][0] == expected[0]


def test_the_command_runs_a_local_task(cli, tiny, models, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    # Listing the harness's own thousands of tasks takes long.
    only_local = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_local)
    rows = [{"q": f"Is {n} odd?", "choices": ["no", "yes"], "gold": n % 2} for n in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "odd", "dataset_path": "json", "test_split": "test"}
    task["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "rows.jsonl")}}
    task |= {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_choice": "choices"}
    (tmp_path / "odd.yaml").write_text(json.dumps(task | {"doc_to_target": "gold"}))
    flags = ["--tasks", tmp_path / "odd.yaml", "--output_path", tmp_path / "out"]
    result = cli("eval", "harness", "-e", r"\(input)", "--model", tiny, "--", *flags)
    assert result.exit_code == 0, result.stderr
    saved = json.loads(next((tmp_path / "out").rglob("results*.json")).read_text())
    asked = requests(*((row["q"], f" {choice}") for row in rows for choice in row["choices"]))
    scores = [score for score, _ in models[1].loglikelihood(asked)]
    right = [(scores[2 * n + 1] > scores[2 * n]) == n % 2 for n in range(6)]
    assert saved["results"]["odd"]["acc,none"] == sum(right) / 6
    assert saved["config"]["boolang"]["program"] == r"\(input)"
    assert saved["model_name"].startswith(f"{tiny}+expression-")


def test_each_program_and_setting_has_a_name_of_its_own(cli, monkeypatch):
    names = []
    monkeypatch.setattr("lm_eval.api.registry.register_model", lambda name: lambda model: model)
    monkeypatch.setattr("lm_eval.__main__.cli_evaluate", lambda: names.append(sys.argv[5]))
    for flags in [r"\(input)"], [r"\(input)~"], [r"\(input)~", "--rule", "whole"], [r"\(input)"]:
        cli("eval", "harness", "-e", *flags)
    assert (len(names), len(set(names))) == (4, 3)


def test_the_models_generation_config_counts_as_in_hf(tiny, tmp_path):
    from lm_eval.models.huggingface import HFLM

    folder = str(shutil.copytree(tiny, tmp_path / "model"))
    config = tmp_path / "model" / "generation_config.json"
    config.write_text(json.dumps({"do_sample": True, "top_k": 1}))
    asked = requests(("Q", {"until": [], "max_gen_toks": 6, "do_sample": True, "temperature": 5.0}))
    vm, (expected,) = boolang.VM(folder), HFLM(folder, device="cpu").generate_until(asked)
    (text,) = ProgramModel(vm, INPUT, {}, {}, folder).generate_until(asked)
    assert text.rstrip("\ufffd") == expected.rstrip("\ufffd")

    config.write_text(json.dumps({"repetition_penalty": 1.1, "no_repeat_ngram_size": 2}))
    with pytest.warns(BoolangWarning) as caught:
        ProgramModel(vm, INPUT, {}, {}, folder).generate_until(asked)
    assert ["penalty" in str(each.message) for each in caught] == [True, False]


@pytest.mark.parametrize(
    "source, flags, message",
    [("a", [], "no \\(input)"), (r"\(input)", ["--", "--model_args", "a=b"], "has no effect")],
)
def test_refusals(cli, source, flags, message):
    result = cli("eval", "harness", "-e", source, *flags)
    assert (result.exit_code, message in result.stderr) == (2, True)
