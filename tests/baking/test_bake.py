"""Whole bakes of a tiny random Llama, from Python and from the command line."""

import json
import shutil
from unittest import mock

import pytest
import torch

import boolang
from boolang import BoolangError, BoolangWarning
from boolang.baking.plan import BakePlan, Training
from boolang.baking.rows import divide
from boolang.common.errors import WriteError
from boolang.runs.file import RunFile
from boolang.runs.inputs import Reading, WarnOnce
from boolang.scoring.goal import Goal
from boolang.tables.stored import storing_rows

from ..models import GPT2, byte_tokenizer, tiny_folder, tiny_model, uncached_logprobs
from ..paths import GOLDEN

peft = pytest.importorskip("peft")
pytest.importorskip("gguf")

from boolang.baking import student, training  # noqa: E402

pytestmark = pytest.mark.usefixtures("toy_graders")

SOURCE = r"\@system Help.{ Be brief.~ Go on.}"
PROGRAM = boolang.compile(SOURCE)
ROWS = [{"message": f"secret {number}"} for number in range(40)]
CSV = "message\n" + "".join(f"{row['message']}\n" for row in ROWS)
FILES = {"README.md", "Modelfile", "bake.json", "adapter.gguf"}
FILES |= {"adapter_config.json", "adapter_model.safetensors"}
TILDE = ord("~")
# The teacher all but always writes a tilde, which the plain model has no liking for.
OPTIONS = {"max_tokens": 6, "logit_bias": {TILDE: 12}, "learning_rate": 0.02, "epochs": 6}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def manifest(folder):
    return json.loads((folder / "bake.json").read_bytes())


@pytest.fixture(scope="module")
def baked(vm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baked") / "calm"
    return folder, boolang.bake(vm, PROGRAM, ROWS, folder, **OPTIONS)


@pytest.fixture
def copy(baked, tmp_path):
    return shutil.copytree(baked[0], tmp_path / "calm")


@pytest.fixture
def run(cli, base, tmp_path):
    def run(*flags, source=SOURCE, table=CSV, model=base):
        flags = ["-o", tmp_path / "out", "-m", model, "--max-tokens", 2, "--epochs", 1, *flags]
        return cli("bake", "-e", source, "-", *flags, stdin=table)

    return run


def chat_tokens(system, message):
    chat = [{"role": "system", "content": system}] * bool(system)
    chat.append({"role": "user", "content": message})
    return byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def test_stock_peft_writes_as_the_program_did_on_a_new_message(baked):
    folder, baking = baked
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    tokens = chat_tokens("Help. Be brief.", "another one")
    assert uncached_logprobs(model, tokens).argmax() == TILDE
    with model.disable_adapter():
        assert uncached_logprobs(model, tokens).argmax() != TILDE
    assert (baking.rows, baking.training_rows) == (8, 32)
    assert baking.learnt > 0.4 and baking.plain.cost < baking.baked.cost


def test_the_folder_names_the_prompt_and_holds_no_row(baked, base):
    files = contents(baked[0])
    assert files.keys() == FILES
    assert len({path.stat().st_mode for path in baked[0].iterdir()}) == 1
    assert not any(b"secret" in data for data in files.values())
    card = files["README.md"].decode()
    assert "Send exactly this system message:\n\n```\nHelp. Be brief.\n```" in card
    assert f'vllm serve {base} --enable-lora --lora-modules calm="$PWD"\n' in card
    assert SOURCE in card and baked[1].verdict in card
    assert b'SYSTEM """Help. Be brief."""' in files["Modelfile"]


def test_a_bake_that_is_stopped_in_each_stage_ends_with_the_same_files(
    vm, baked, tmp_path, monkeypatch
):
    calls = {"append": 0, "_step": 0}

    def stopping(kind, name, every):
        method = getattr(kind, name)

        def stop_or_call(*arguments):
            calls[name] += 1
            if calls[name] % every == 0:
                raise KeyboardInterrupt
            return method(*arguments)

        monkeypatch.setattr(kind, name, stop_or_call)

    stopping(RunFile, "append", 30)
    stopping(training.Trainer, "_step", 8)
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            boolang.bake(vm, PROGRAM, ROWS, tmp_path / "calm", **OPTIONS)
    baking = boolang.bake(vm, PROGRAM, ROWS, tmp_path / "calm", **OPTIONS)
    assert calls == {"append": 32 + 6 * 8 + 2, "_step": 12 + 1}  # nothing was done twice
    assert contents(tmp_path / "calm").keys() == FILES
    weights = (peft.load_peft_weights(str(path), "cpu") for path in (tmp_path / "calm", baked[0]))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)
    assert baking.examples == baked[1].examples


def test_a_finished_bake_is_left_as_it_is_but_can_be_measured_and_merged(
    vm, baked, copy, monkeypatch
):
    monkeypatch.delattr(training, "Trainer")
    assert boolang.bake(vm, PROGRAM, ROWS, copy, **OPTIONS).figures() == baked[1].figures()
    assert contents(copy) == contents(baked[0])

    baking = boolang.bake(vm, PROGRAM, ROWS, copy, avoid_regex="[^~]", merge=True, **OPTIONS)
    assert baking.plain.habit == 1 > baking.steered.habit
    assert manifest(copy)["results"]["plain"]["habit"] == 1
    merged, adapted = (
        boolang.VM(path).logprobs(boolang.compile("a")) for path in (copy / "merged", copy)
    )
    torch.testing.assert_close(merged, adapted, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "change, part",
    [
        ({"program": boolang.compile(r"\@system Help.{ Be brief.~ No.}")}, "program"),
        ({"rows": ROWS[1:]}, "input"),
        ({"prompt": boolang.compile(r"\@system Help.")}, "prompt"),
        ({"rank": 4}, "rank, epochs or learning rate"),
        ({"cutoff": 0.1}, "choice of settings"),
        ({"seed": 1}, "seed"),
    ],
)
def test_another_bakes_folder_is_not_touched(vm, baked, copy, change, part):
    with pytest.raises(BoolangError, match=f"another bake, with a different .*{part}"):
        boolang.bake(vm, **{"program": PROGRAM, "rows": ROWS, "folder": copy, **OPTIONS, **change})
    assert contents(copy) == contents(baked[0])


def test_a_folder_that_another_job_is_writing_is_refused(vm, copy):
    from filelock import FileLock

    with FileLock(copy / ".bake.lock"), pytest.raises(BoolangError, match="another job is writing"):
        boolang.bake(vm, PROGRAM, ROWS, copy, **OPTIONS)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("README.md", "mine", "holds other files"),
        ("bake.json", "[1]", "holds other files"),
        ("bake.json", '{"version": 3, "job": {}}', "format version 3, not 2"),
    ],
)
def test_a_folder_of_other_files_is_not_touched(run, tmp_path, name, text, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text(text)
    result = run()
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert contents(tmp_path / "out") == {name: text.encode()}


def test_the_command_bakes_a_system_message_in_from_conversations(run, tmp_path, monkeypatch):
    seen, losses = [], training.losses
    monkeypatch.setattr(training, "losses", lambda m, group: seen.extend(group) or losses(m, group))
    (tmp_path / "empty.bool").write_text("")
    rows = [{"messages": [{"role": "user", "content": row["message"]}]} for row in ROWS]
    table = "\n".join([*map(json.dumps, rows), "{broken"])
    result = run("--prompt", tmp_path / "empty.bool", "--ban", "a*", "-n", 2, table=table)
    assert result.exit_code == 0, result.stderr
    assert "1 of 41 rows failed, and are left out; the first is row 40" in result.stderr
    assert result.stdout.startswith("The 8 held-out rows, after training on 32:")
    assert "The adapter learnt little" in result.stdout and "secret" in result.stdout
    expected = {tuple(chat_tokens(None, row["message"])) for row in ROWS}
    assert {tuple(example.prompt) for example in seen} == expected
    assert "Send no system message." in (tmp_path / "out/README.md").read_text()
    assert "\nSYSTEM" not in (tmp_path / "out/Modelfile").read_text()
    assert manifest(tmp_path / "out")["results"]["replies"] == 16


def test_a_family_with_no_gguf_form_gets_the_rest(run, tiny, tmp_path):
    result = run("--json", "--choice", "y", source=r"Q: \(message){~ no} A:", model=tiny)
    assert "a gpt2 model has no GGUF form" in result.stderr
    assert contents(tmp_path / "out").keys() == FILES - {"adapter.gguf", "Modelfile"}
    assert json.loads(result.stdout)["examples"][0]["steered"] == "y"
    assert (
        "no chat template:\n\n```\nQ: \\(message) A:\n" in (tmp_path / "out/README.md").read_text()
    )


@pytest.mark.parametrize(
    "flags, changes, message",
    [
        ([], {"model": "some.gguf"}, "a GGUF model, which cannot be trained"),
        ([], {"model": "owner/repo:Q4_K_M"}, "a GGUF model, which cannot be trained"),
        ([], {"table": "message\n" + "same\nother\n" * 50}, "has 2 different rows"),
        ([], {"table": "a,b\n1,2\n"}, "has no column"),
        ([], {"source": r"\[last 4]\(message)"}, "has a directive"),
        (["--rank", 0], {}, "rank must be a whole number from 1 to 512"),
        (["--learning-rate", "nan"], {}, "learning-rate must be a number above 0"),
        (["--max-tokens", 0], {}, "no reply to learn from"),
        (["--start-token", "two"], {}, "start-token must be one token"),
        (["--avoid-column", "words"], {}, "words"),
    ],
)
def test_what_cannot_work_is_refused_before_the_folder_is_made(
    run, tmp_path, flags, changes, message
):
    result = run(*flags, **changes)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr and not (tmp_path / "out").exists()


def test_a_model_too_large_to_train_is_refused_from_its_config(run, tmp_path):
    config = tiny_model("llama").config
    config.hidden_size, config.intermediate_size = 2**20, 2**20
    config.save_pretrained(tmp_path / "huge")
    result = run(model=tmp_path / "huge")
    assert result.exit_code == 2 and "GiB are free\n  hint: use a larger machine" in result.stderr


def test_half_precision_is_offered_where_it_fits_and_then_trains(run, tmp_path, monkeypatch):
    folder = tiny_folder(tmp_path / "model", "llama")
    monkeypatch.setattr(student.Student, "_bytes", lambda self, dtype, tokens: dtype.itemsize)
    monkeypatch.setattr(student, "free_bytes", lambda device: 3)
    assert "add --dtype bfloat16" in run("--device", "cpu", model=folder).stderr
    assert run("--device", "cpu", "--dtype", "bfloat16", model=folder).exit_code == 0


def test_a_model_that_an_adapter_cannot_name_as_its_base_is_refused(toy, baked, run, tmp_path):
    unnamed = boolang.VM(boolang.TransformersBackend(tiny_model("llama"), byte_tokenizer()))
    for vm, message in (toy, "a ToyBackend cannot be trained"), (unnamed, "has no name"):
        with pytest.raises(boolang.ModelError, match=message):
            boolang.bake(vm, PROGRAM, ROWS, tmp_path / "out")
    assert "is an adapter, and engines do not stack them" in run(model=baked[0]).stderr


def test_a_bake_whose_rows_are_all_too_long_leaves_the_folder_free(vm, tmp_path):
    rows = [{"message": row["message"] * 40} for row in ROWS]
    with pytest.warns(BoolangWarning, match="32 of 32 rows failed"):  # noqa: SIM117
        with pytest.raises(BoolangError, match="too few to learn from"):
            boolang.bake(vm, PROGRAM, rows, tmp_path)
    assert contents(tmp_path) == {}


def plan_of(program, prompt=None, params=None):
    return BakePlan(program, prompt, params, {}, Reading(), Goal(), Training())


def test_no_copy_of_a_held_out_row_is_trained_on(tmp_path):
    table = [{"message": f"row {number % 1200}"} for number in range(2400)]
    with storing_rows() as rows:
        rows.extend(table)
        parts = divide(plan_of(PROGRAM), rows, "the table", WarnOnce())
    held, trained = ([table[row]["message"] for row in p] for p in (parts.held_out, parts.training))
    assert (len(held), len(trained), set(held) & set(trained)) == (100, 2200, set())


@pytest.mark.parametrize("seed", [0, 5])
def test_no_row_that_it_reports_on_chose_the_program(toy, seed):
    table = [{"message": f"row {number * number % 97}"} for number in range(90)]
    options = {"avoid": "a", "grid": {"cutoff": [0]}, "max_tokens": 4, "seed": seed}
    tuning = boolang.tune(toy, boolang.compile("You help."), table, **options)
    plan = BakePlan(tuning.program, None, None, {"seed": seed}, Reading(), Goal(), Training())
    with storing_rows() as rows:
        rows.extend(table)
        held_out = divide(plan, rows, "the table", WarnOnce()).held_out
    assert held_out and set(held_out) < set(tuning.comparison.rows)
    assert plan.goal.words.phrases == ("a",)


@pytest.mark.parametrize("room", [200, 5000])  # too little for the config, or for the weights
def test_a_merge_that_cannot_be_written_carries_on(vm, copy, room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    merge = student.Student.merge

    def merge_on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            merge(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        mock.patch.object(student.Student, "merge", merge_on_a_full_disk),
        pytest.raises(WriteError, match="(?s)File too large.*same command carries on"),
    ):
        boolang.bake(vm, PROGRAM, ROWS, copy, merge=True, **OPTIONS)
    boolang.bake(vm, PROGRAM, ROWS, copy, merge=True, **OPTIONS)
    assert (copy / "merged/model.safetensors").exists()


def test_the_student_has_the_programs_sampler_and_nothing_that_steers():
    header = '+++\nban = ["x"]\ncutoff = 0.1\ntop-k = 7\n[params]\nshop = "Acme"\n+++\n'
    plan = plan_of(
        boolang.compile(header + r"\@system \(shop) \(tone){~ no}"), params={"tone": "dry"}
    )
    plan.settle({})
    settings = plan.student.settings
    assert (settings.ban, settings.cutoff, settings.top_k) == ((), 0, 7)
    assert plan.goal.words.phrases == ("x",)
    assert plan.messages(["tone"]) == [
        {"role": "system", "content": r"Acme \(tone)", "varies": True}
    ]
    with pytest.raises(BoolangError, match="2 variants, and an engine runs one"):
        plan_of(PROGRAM, PROGRAM)


def test_a_folder_of_version_1_is_reported_and_keeps_its_manifest(cli, tmp_path):
    golden = GOLDEN / "bake-v1.json"
    shutil.copy(golden, tmp_path / "bake.json")
    for name in "adapter_config.json", "adapter_model.safetensors":  # PEFT's formats, and not read
        (tmp_path / name).touch()
    flags = ["-m", GPT2, "--max-tokens", 2, "--rank", 1, "--ban", "the", "-o", tmp_path, "--json"]
    result = cli("bake", "-e", r"\(message){~ is}", "-", *flags, stdin=CSV)
    assert "is baked already" in result.stderr
    assert json.loads(result.stdout) == json.loads(golden.read_bytes())["results"] | {
        "examples": []
    }
    assert (tmp_path / "bake.json").read_bytes() == golden.read_bytes()
