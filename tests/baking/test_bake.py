"""Whole bakes of a tiny random Llama, from Python and from the command line."""

import json
import shutil
from contextlib import suppress
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import boolang
from boolang import BoolangError, BoolangWarning
from boolang.baking.plan import BakePlan, Training
from boolang.baking.rows import divide
from boolang.common.errors import WriteError
from boolang.runs.file import RunFile
from boolang.runs.inputs import Reading, WarnOnce
from boolang.scoring.goal import Goal
from boolang.tables.stored import storing_rows

from ..models import byte_tokenizer, tiny_folder, tiny_model, uncached_logprobs

peft = pytest.importorskip("peft")
gguf = pytest.importorskip("gguf")

from boolang.baking import elsewhere, export, gguf_files, student, training  # noqa: E402

pytestmark = pytest.mark.usefixtures("toy_graders")

SOURCE = r"\@system Help.{ Be brief.~ Go on.}"
PROGRAM = boolang.compile(SOURCE)
ROWS = [{"message": f"secret {number}"} for number in range(40)]
CSV = "message\n" + "".join(f"{row['message']}\n" for row in ROWS)
FILES = {"README.md", "Modelfile", "bake.json", "adapter.gguf", "model.gguf", "chat_template.jinja"}
FILES |= {"adapter_config.json", "adapter_model.safetensors"}
TILDE = ord("~")
# The teacher all but always writes a tilde, which the plain model has no liking for.
OPTIONS = {"max_tokens": 6, "logit_bias": {TILDE: 12}, "learning_rate": 0.02, "epochs": 6}
STOPS = {"append": 30, "_step": 8}  # every so many calls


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
    assert "no system message gets this one:\n\n```\nHelp. Be brief.\n```" in card
    assert f'vllm serve {base} --enable-lora --lora-modules calm="$PWD" ' in card
    assert """'{"temperature": 0.7, "top_k": 50, "top_p": 0.95, "min_p": 0.0}'""" in card
    assert SOURCE in card and baked[1].verdict in card
    assert files["Modelfile"].startswith(b"FROM ./model.gguf\n")
    assert b"ADAPTER" not in files["Modelfile"]


def test_a_bake_that_is_stopped_in_each_stage_ends_with_the_same_files(
    vm, baked, tmp_path, monkeypatch
):
    calls = {"append": 0, "_step": 0}

    def stopping(kind, name):
        method = getattr(kind, name)

        def stop_or_call(*arguments):
            calls[name] += 1
            if calls[name] % STOPS[name] == 0:
                raise KeyboardInterrupt
            return method(*arguments)

        monkeypatch.setattr(kind, name, stop_or_call)

    stopping(RunFile, "append")
    stopping(training.Trainer, "_step")
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    baking = None
    while not baking:
        with suppress(KeyboardInterrupt):
            baking = boolang.bake(vm, PROGRAM, ROWS, tmp_path / "calm", **OPTIONS)
    # Nothing is done twice: a reply a row, three and their costs a held-out one, and the steps.
    whole = {"append": 32 + 6 * 8 + len(elsewhere.TAUGHT) + len(elsewhere.TESTED), "_step": 12}
    assert calls == {name: count + count // (STOPS[name] - 1) for name, count in whole.items()}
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
    assert result.stdout.startswith("The 8 held-out rows, after training on 32. Baked is model")
    assert "The adapter learnt little" in result.stdout and "secret" in result.stdout
    expected = {tuple(chat_tokens(None, row["message"])) for row in ROWS}
    others = {tuple(chat_tokens(None, text)) for text in elsewhere.MESSAGES}
    assert {tuple(example.prompt) for example in seen} - others == expected
    assert "It adds no system message" in (tmp_path / "out/README.md").read_text()
    assert manifest(tmp_path / "out")["results"]["replies"] == 16


def test_a_family_with_no_gguf_form_gets_the_rest(run, tiny, tmp_path):
    result = run("--json", "--choice", "y", source=r"Q: \(message){~ no} A:", model=tiny)
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == FILES - {"adapter.gguf", "model.gguf"} | {"merged"}
    assert json.loads(result.stdout)["examples"][0]["steered"] == "y"
    card = (tmp_path / "out/README.md").read_text()
    assert "in this text:\n\n```\nQ: \\(input) A:\n" in card and "--enable-lora" not in card
    assert card.index("cannot write this model as GGUF") < card.index("## Running it")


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
        (["--gguf-type", "Q4_K_M"], {}, "for a K-quant"),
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
    tuning = boolang.tune(toy, boolang.compile(r"\@system You help."), table, **options)
    plan = BakePlan(tuning.program, None, None, {"seed": seed}, Reading(), Goal(), Training())
    with storing_rows() as rows:
        rows.extend(table)
        held_out = divide(plan, rows, "the table", WarnOnce()).held_out
    assert held_out and set(held_out) < set(tuning.comparison.rows)
    assert plan.goal.words.phrases == ("a",)


@pytest.mark.parametrize(
    "method, room",
    [("_merge", 200), ("_merge", 5000), ("_write_gguf", 200), ("_write_gguf", 20000)],
    ids=["config", "weights", "GGUF header", "GGUF tensors"],
)
def test_a_model_that_cannot_be_written_carries_on(vm, baked, copy, method, room):
    resource = pytest.importorskip("resource")
    limits, write = resource.getrlimit(resource.RLIMIT_FSIZE), getattr(export.Export, method)

    def write_on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    (copy / "model.gguf").unlink()
    with (
        mock.patch.object(export.Export, method, write_on_a_full_disk),
        pytest.raises(WriteError, match="(?s)cannot write.*same command carries on"),
    ):
        boolang.bake(vm, PROGRAM, ROWS, copy, merge=True, **OPTIONS)
    boolang.bake(vm, PROGRAM, ROWS, copy, merge=True, **OPTIONS)
    assert (copy / "merged/model.safetensors").exists()
    assert (copy / "model.gguf").read_bytes() == (baked[0] / "model.gguf").read_bytes()


def test_text_layers_under_a_wrapper_go_to_vllm_merged(run, tmp_path):
    """vLLM would load the adapter of such a model, and use none of it."""
    text = tiny_model("qwen3_5_text", layer_types=["full_attention"] * 2).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    result = run(model=tmp_path / "model")
    assert result.exit_code == 0, result.stderr
    card = (tmp_path / "out/README.md").read_text()
    assert "vllm serve merged " in card and "--enable-lora" not in card
    merged, adapted = (
        boolang.VM(tmp_path / each).logprobs(boolang.compile("a")) for each in ("out/merged", "out")
    )
    torch.testing.assert_close(merged, adapted, atol=1e-3, rtol=0)


def test_a_disk_with_no_room_for_the_model_is_refused_before_any_work(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: mock.Mock(free=1000))
    result = run()
    assert (result.exit_code, "--gguf-type none" in result.stderr) == (1, True)
    assert not (tmp_path / "out").exists()
    assert run("--gguf-type", "none").exit_code == 0
    assert contents(tmp_path / "out").keys() == FILES - {"model.gguf", "Modelfile"}


def test_the_figures_are_of_the_rounded_file(vm, baked, copy, monkeypatch):
    monkeypatch.delattr(training, "Trainer")
    exact, rough = (
        boolang.bake(vm, PROGRAM, ROWS, copy, gguf_type=each, **OPTIONS) for each in ("f32", "q4_0")
    )
    assert (baked[1].measured_on, rough.measured_on) == ("model.gguf (Q8_0)", "model.gguf (Q4_0)")
    assert "Q4_0" in {t.tensor_type.name for t in gguf.GGUFReader(copy / "model.gguf").tensors}
    errors = [abs(each.elsewhere - exact.elsewhere) for each in (baked[1], rough)]
    assert 0 < errors[0] < errors[1]
    # A file that has lost the adapter is seen to have learnt nothing.
    monkeypatch.setattr(gguf_files.Adapter, "change", lambda *arguments: 0.0)
    lost = boolang.bake(vm, PROGRAM, ROWS, copy, gguf_type="F32", **OPTIONS)
    assert (lost.learnt, lost.elsewhere) == pytest.approx((0, 0), abs=1e-3)


def test_other_messages_hold_the_model_in_place(vm, baked, tmp_path, monkeypatch):
    monkeypatch.setattr(elsewhere, "TAUGHT", [])
    unheld = boolang.bake(vm, PROGRAM, ROWS, tmp_path, **OPTIONS)
    assert 0 < baked[1].elsewhere < unheld.elsewhere


def test_a_tuned_program_needs_no_flags(run, tmp_path, monkeypatch):
    seen, losses = [], training.losses
    monkeypatch.setattr(training, "losses", lambda m, group: seen.extend(group) or losses(m, group))
    tuned = '[tuned]\nhabits = ["Says zebra"]\nthresholds = [0.5]\n'
    source = f'+++\n[params]\nsystem = "R&D"\n{tuned}+++\n' + r"\@system \(system){ Go.~ No.}"
    result = run("--report", tmp_path / "calm.html", source=source)
    assert result.exit_code == 0, result.stderr
    before, _, _ = result.stderr.partition("note: training")
    assert "no plain reply to the 8 held-out rows has the habit" in before
    assert "No plain reply to these rows" in result.stdout and "itself" not in result.stdout
    assert all(heading in result.stdout for heading in ("good", "habit", "answers"))
    assert tuple(chat_tokens("R&D", "secret 0")) in {tuple(example.prompt) for example in seen}
    assert manifest(tmp_path / "out")["habit"]["sentences"] == ["Says zebra"]
    assert (tmp_path / "calm.html").read_text().count("secret") >= 8
    assert f"ollama create out -f {tmp_path / 'out/Modelfile'}" in result.stderr


def test_a_system_file_and_a_habit_need_no_program(cli, base, tmp_path):
    (tmp_path / "prompt.txt").write_text("R&D {x}")
    flags = ["--system", tmp_path / "prompt.txt", "--habit", "Says zebra", "--ban", "zebra"]
    flags += ["-o", tmp_path / "out", "-m", base, "--max-tokens", 2, "--epochs", 1, "--json"]
    result = cli("bake", "-", *flags, stdin=CSV)
    assert json.loads(result.stdout)["plain"].keys() >= {"accuracy", "answering", "habit"}
    template = (tmp_path / "out/chat_template.jinja").read_text()
    chat = [{"role": "user", "content": "Hi"}]
    read = byte_tokenizer().apply_chat_template(
        chat, chat_template=template, add_generation_prompt=True
    )
    assert read["input_ids"] == chat_tokens("R&D {x}", "Hi")


def test_a_device_with_no_bfloat16_trains_in_float32_and_is_not_told_otherwise(base, monkeypatch):
    monkeypatch.setattr(student, "half_dtype", lambda device: torch.float16)
    monkeypatch.setattr(student.Student, "_bytes", lambda self, dtype, tokens: dtype.itemsize)
    monkeypatch.setattr(student, "free_bytes", lambda device: 3)
    settings = {"device": "cpu", "dtype": "bfloat16", "trust_remote_code": False}
    with pytest.warns(BoolangWarning, match="training is in float32"):
        found = student.Student(base, tiny_model("llama").config, settings, Training())
    with pytest.raises(BoolangError, match="a larger machine"):
        found.check_fits(10)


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
