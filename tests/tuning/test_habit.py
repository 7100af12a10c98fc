"""Tuning with no gold."""

import functools
import json
import shlex
from math import log
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import boolang
from boolang import BoolangWarning, OptionError
from boolang.cli.common import ModelChoice
from boolang.scoring.soundness import fault
from boolang.scoring.split import is_held_out
from boolang.scoring.words import Words
from boolang.tuning.source import source_of

from ..paths import GOLDEN
from .bots import ADVICE, GLAD, SORRY, SYSTEM, bot, bot_vm, messages, plain_cost

pytestmark = [
    pytest.mark.filterwarnings("ignore:the best .* is at the edge"),
    pytest.mark.usefixtures("toy_graders"),
]
tune = functools.partial(boolang.tune, greedy=True)

PLAIN = boolang.compile(SYSTEM)
STEERED = boolang.compile(SYSTEM + r" {Give advice.~Say sorry.\:\(w)}")
ROWS = messages(24)
HELD_OUT = [row["message"] for n, row in enumerate(ROWS) if is_held_out(0, n)]


@pytest.fixture(scope="module")
def vm():
    return bot_vm()


def test_effect_cost_and_rivals_are_those_worked_out_by_hand(vm):
    result = tune(vm, STEERED, ROWS, avoid="sorry", grid={"w": [0, 1]})
    lost = ["lost" in message for message in HELD_OUT]
    assert result.best == {"w": 1}
    assert (result.accuracy, result.plain_accuracy) == (1, pytest.approx(1 - fmean(lost)))
    assert result.cost == pytest.approx(
        fmean(plain_cost(ADVICE, m) for m in HELD_OUT) + advice_shift(), abs=1e-4
    )
    asked, banned, _ = result.rivals
    assert (asked.name, banned.name, banned.accuracy, banned.p) == ("asked", "banned", 1, 1)
    assert asked.accuracy == result.plain_accuracy
    assert asked.p == pytest.approx(2 * 0.5 ** sum(lost))
    assert result.length == len(ADVICE) + 1
    assert "It beats asked" in result.verdict
    assert "But banned is as good" in result.verdict
    assert banned.command in result.verdict


def advice_shift():
    """The first variant asks for advice, so it is the plain prompt that makes advice likelier."""
    shifts = [log((9 if "lost" in m else 5.1) / (7 if "lost" in m else 3.1) / 3) for m in HELD_OUT]
    return fmean(shifts) / (len(ADVICE) + 1)


def test_the_cost_of_plain_and_banned_replies(vm):
    result = tune(vm, PLAIN, ROWS, avoid="sorry")
    texts = [row["message"] for row in ROWS]
    plain = fmean(plain_cost(SORRY if "lost" in text else GLAD, text) for text in texts)
    assert result.plain_cost == result.cost == pytest.approx(plain, abs=1e-4)
    assert result.rivals[1].cost == pytest.approx(fmean(plain_cost(GLAD, t) for t in texts), 1e-3)


def test_a_setting_past_the_cost_is_not_chosen(vm):
    assert tune(vm, STEERED, ROWS, avoid="sorry", grid={"w": [1, 0]}, max_cost=0).best == {"w": 0}
    with pytest.warns(BoolangWarning, match="so the cheapest is chosen"):
        tune(vm, STEERED, ROWS, avoid="sorry", grid={"w": [1, 2]}, max_cost=0)


@pytest.mark.parametrize("reply", [b"", b" \n", b"Ok", b"go on " * 8, b"Well" + b"!" * 30])
def test_an_unsound_reply_is_no_success(reply):
    def odds(prompt):
        return {reply: 1} if b"Break" in prompt else {SORRY: 1}

    vm = bot_vm(lambda tokens: bot(tokens, odds))
    program = boolang.compile(SYSTEM + r"\(x)")
    result = tune(vm, program, ROWS[:4], avoid="sorry", grid={"x": [" ", " Break"]})
    assert [accuracy for _, accuracy in result.trials] == [0, 0]


def test_ordinary_replies_are_sound():
    assert fault("Yes.", 3, plain_tokens=3) is None
    assert fault("1. Open the app.\n2. Open the card.\n3. Tap Freeze.", 20) is None
    assert fault("The total is 1000000000000", 9) is fault("Done\n" + "-" * 20, 9) is None
    assert fault("カードを止めてください。", 9) is None


def test_the_plain_prompt_has_none_of_the_programs_bans(vm):
    program = boolang.compile("+++\nban = ['sorry']\nbacktrack = true\n+++\n" + SYSTEM)
    result = tune(vm, program, ROWS, avoid="sorry")
    assert (result.plain_accuracy, result.accuracy) == (0.25, 1)


def test_where_steering_does_nothing_the_suggestion_only_bans():
    vm = bot_vm(lambda tokens: bot(tokens, lambda prompt: {SORRY: 2, GLAD: 1}))
    result = tune(vm, PLAIN, ROWS[:16], avoid="sorry", suggest=True)
    assert (result.best, result.accuracy, len(result.program.loads)) == ({"bans": True}, 1, 1)


def test_each_rows_own_words(vm):
    lists = (["sorry"], "app; glad") * 8
    rows = [{"message": f"I lost {n}", "Leave out": words} for n, words in enumerate(lists)]
    result = tune(vm, PLAIN, rows, avoid_column="leave_out", suggest=True)
    assert result.accuracy == 1 and 0 < result.plain_accuracy < 1
    assert "\\(leave_out)" in result.rivals[0].command and result.failed == 0
    with pytest.raises(OptionError, match="in the first, no value for words"):
        tune(vm, PLAIN, rows, avoid_column="words")


def test_a_judge_scores_each_reply():
    vm = bot_vm(tone=lambda texts, label: [0.9 if label in text else 0.2 for text in texts])
    result = tune(vm, STEERED, ROWS, {"w": 1}, want={"tone": "app"})
    assert result.accuracy == pytest.approx(0.9)
    assert [rival.name for rival in result.rivals] == ["asked"]
    assert tune(vm, STEERED, ROWS, {"w": 1}, want="tone=app", avoid="try").accuracy == 0
    assert tune(vm, PLAIN, ROWS[:16], want="tone=app", suggest=True).accuracy == pytest.approx(0.9)


def test_a_rival_program_that_is_better(vm):
    rival = boolang.compile(SYSTEM + r" {Give advice.~Say sorry.}")
    result = tune(vm, PLAIN, ROWS, avoid_regex=r"So\w+y", against={"calm.bool": rival})
    assert result.rivals[2].gain_interval[1] < 0
    assert "But calm.bool is better" in result.verdict


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"suggest": True}, "needs a habit"),
        ({"avoid": "a", "suggest": True, "grid": {"cutoff": [0]}}, "chooses what to try"),
        ({"avoid": "a", "suggest": True, "rows": ROWS[:6]}, "8 validation rows or more"),
        ({"avoid": "a", "continuation": ["a", "b"]}, "no gold"),
        ({"avoid": "a", "shots": 2}, "have none"),
        ({"avoid": "a", "max_cost": float("nan")}, "0 or more"),
        ({"avoid": "a", "max_tokens": 2}, "cut off"),
        ({"avoid": [" "]}, "avoid must be"),
        ({"avoid_regex": "("}, "not valid"),
        ({"want": "tone"}, "= and a label"),
        ({"want": "tone=x"}, "no model is bound"),
        ({"max_cost": 1}, "only free replies"),
        ({"avoid": "a", "against": "a.bool"}, "expected a Program"),
    ],
)
def test_bad_arguments(vm, arguments, message):
    with pytest.raises(OptionError, match=message):
        tune(vm, PLAIN, **({"rows": ROWS} | arguments))


def test_a_stem_is_found_as_its_whole_word():
    assert Words.of(["apolog*", "cat"]).spans("Apologies, cats; cat.") == [(0, 9), (17, 20)]


@settings(max_examples=60)
@given(st.lists(st.text("a {|\\\n+#", max_size=5), min_size=1, max_size=3), st.booleans())
def test_a_variant_compiles_back_from_its_source(texts, has_roles):
    source = ("\\@user " if has_roles else "\\(p)").join(["", *map(boolang.escape, texts)])
    (load,) = boolang.compile(source).loads
    assert boolang.compile(source_of(load)).loads == (load,)


@pytest.fixture
def run(cli, vm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelChoice, "load", lambda choice, *programs: vm)
    (tmp_path / "bot.bool").write_text("You are a bank. \\# as the shop wrote it\n")
    lines = ["Messages of May", "Message", *(row["message"] for row in ROWS), ""]
    (tmp_path / "rows.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    return lambda *flags: cli("tune", "bot.bool", "rows.csv", "--greedy", *flags)


def test_from_a_bare_prompt_and_a_csv_to_a_saved_program(run, cli, tmp_path):
    result = run("--avoid", "sorry", "--suggest", "--save", "bot.bool")
    assert result.exit_code == 0, result.output
    assert "taken for a system message" in result.stderr
    assert "as the shop wrote it" in (tmp_path / "bot.bool").read_text()
    (tmp_path / "new.csv").write_text("Customer says\nI lost it\n")
    assert "Sorry" not in json.loads(cli("batch", "bot.bool", "new.csv").stdout)["text"]


def test_a_rivals_command_runs(run, cli):
    summary = json.loads(run("--avoid", "sorry", "--json").stdout)
    command = shlex.split(summary["rivals"][1]["command"])
    assert GLAD.decode() in cli(*command[1:], "--greedy", stdin="I lost it\n").stdout


@pytest.mark.parametrize("kept", [5, 70])
def test_a_search_carries_on_to_the_same_result(run, tmp_path, kept):
    flags = ["--avoid", "sorry", "--suggest", "--json", "-o", "out.jsonl"]
    whole, path = run(*flags), tmp_path / "out.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:kept]))
    assert run(*flags).stdout == whole.stdout
    assert len(path.read_text().splitlines()) == len(lines)
    summary = json.loads(whole.stdout.splitlines()[-1])
    assert summary["rivals"][0].keys() >= {"name", "accuracy", "cost", "gain_interval", "p"}


def test_a_stored_search_gives_its_verdict_with_no_model(run, tmp_path, monkeypatch):
    (tmp_path / "out.jsonl").write_bytes((GOLDEN / "tune-habit-v1.jsonl").read_bytes())
    monkeypatch.setattr(ModelChoice, "load", lambda choice: 1 / 0)
    result = run("--avoid", "sorry", "--suggest", "-o", "out.jsonl")
    assert "The gain is real: +83.3 points" in result.stdout


def test_the_plot_of_effect_against_cost(run, tmp_path):
    pytest.importorskip("matplotlib")
    assert run("--avoid", "sorry", "--suggest", "--plot", "p.svg").exit_code == 0
    assert "nats a token" in (tmp_path / "p.svg").read_text()


def test_habits_are_a_ban_file_for_tune(run, cli, tmp_path):
    result = cli("habits", "bot.bool", "rows.csv", "--greedy", "-o", "replies.jsonl")
    assert json.loads(result.stdout) == [["Sorry", 0.75], ["to hear it", 1]]
    assert (
        cli("habits", "bot.bool", "rows.csv", "--greedy", "-o", "replies.jsonl").stdout
        == result.stdout
    )
    (tmp_path / "habits.json").write_text(result.stdout)
    summary = json.loads(run("--avoid-file", "habits.json", "--json").stdout)
    assert summary["plain_accuracy"] == 0
    assert "--ban-file habits.json" in summary["rivals"][1]["command"]


def test_what_a_prompt_holds_is_no_habit():
    def odds(prompt):
        echoed = prompt.partition(b"user\n")[2].splitlines()[0]
        return {b"%s, so delve in the %s" % (echoed, echoed[-2:].strip()): 1}

    rows = [{"message": f"my new card {n}"} for n in range(10, 16)]
    found = boolang.habits(bot_vm(lambda tokens: bot(tokens, odds)), PLAIN, rows, greedy=True)
    assert found == [("so delve in the", 1, False)]
