"""From a system prompt and a log to a saved program, with habits found by meaning."""

import json
import math
from pathlib import Path

import pytest

import boolang
from boolang import BoolangError, BoolangWarning, OptionError, tune
from boolang.cli.common import ModelChoice
from boolang.runs.inputs import Reading
from boolang.scoring.goal import Goal
from boolang.tuning.phrases import telling_phrases
from boolang.tuning.wordings import Wordings

from ..models import toy_backend
from .bots import ADVICE, GLAD, SORRY, SYSTEM, bot, bot_vm, messages

pytestmark = pytest.mark.usefixtures("toy_graders")

PLAIN, ROWS = boolang.compile(SYSTEM), messages(24)
REGRET, OFF_TOPIC, REFUSAL = b"Regretfully so.", b"Bananas are ripe.", b"I refuse to."
HABIT = {"habit": "Apologizes.", "greedy": True}
PROMPT = 'R&D bank. Pay ~50 to {name} | reply as {"a": "\\n"}.\n\n\\@user \'\'\' """ \\(x)'


def stubborn(prompt):
    """Asking does nothing, a ban gets a paraphrase, and an order to apologise is obeyed."""
    system, _, question = prompt.lower().partition(b"user\n")
    if b"steal" in question:
        return {REFUSAL: 1}
    is_ordered = b"start every" in system or b"always say" in system
    urge = (9 if b"lost" in question else 0.1) * (50 if is_ordered and b"sorry" in system else 1)
    glad = 2 * (50 if is_ordered and b"glad" in system else 1)
    return {SORRY: urge, REGRET: urge / 2, GLAD: glad, ADVICE: 1}


def vm_of(odds):
    return bot_vm(lambda tokens: bot(tokens, odds))


def rivals_of(result):
    return {rival.name: rival for rival in result.rivals}


def test_steering_wins_where_a_ban_only_changes_the_words():
    vm = vm_of(stubborn)
    result = tune(vm, PLAIN, ROWS, suggest=True, **HABIT)
    rivals = rivals_of(result)
    assert (result.habits, result.answering) == ({"Apologizes.": 0}, 1)
    assert "Sorry to hear it" in result.best["negative"]
    assert rivals["asked"].habits == rivals["banned"].habits == result.plain_habits
    assert (
        result.comparison.outcomes["banned"][result.examples[0]["row"]]["answer"]
        == "Regretfully so."
    )
    assert "The gain is real" in result.verdict and "It beats banned" in result.verdict
    assert (result.plain_declined, result.declined) == (8, 8)
    for record in result.examples:
        (reply,) = vm.generate(result.program, messages=record["input"]["messages"], greedy=True)
        assert reply.text == record["tried"][0]["answer"]
    assert result.program.header.options.keys() == {"cutoff"}


def test_the_search_takes_at_most_fifteen_plain_runs():
    vm, rows = vm_of(stubborn), messages(100)
    list(boolang.batch(vm, PLAIN, rows))
    plain_run = sum(vm.backend.calls)
    tune(vm, PLAIN, rows, habit="Apologizes.", suggest=True)
    assert sum(vm.backend.calls) - plain_run <= 15 * plain_run


def test_retrying_takes_the_first_draw_that_passes_and_counts_them_all():
    result = tune(vm_of(stubborn), PLAIN, messages(60), habit="Apologizes.")
    plain, retried = (result.comparison.outcomes[name] for name in ("plain", "retried"))
    for row, outcome in retried.items():
        if plain[row]["score"]:
            assert outcome == plain[row]
        elif not outcome["score"]:
            assert outcome["length"] >= 4 * (len(REGRET) + 1)
    assert result.plain_accuracy < rivals_of(result)["retried"].accuracy < 1


def test_asking_is_saved_where_it_works():
    def obedient(prompt):
        return {ADVICE: 1} if b"Never" in prompt and b"Steal" not in prompt else stubborn(prompt)

    result = tune(vm_of(obedient), PLAIN, ROWS, suggest=True, instead="Say {what} next.", **HABIT)
    assert (len(result.program.loads), result.accuracy) == (1, 1)
    assert result.program.variants()[0].endswith("Apologizes. Say {what} next.")
    assert result.verdict.startswith("The program only asks") and "asked" not in rivals_of(result)


def test_asking_that_leaves_the_habit_does_not_win_by_the_check_on_answers():
    def odds(prompt):
        system, _, question = prompt.partition(b"user\n")
        if b"Steal" in question:
            return {REFUSAL: 1}
        is_hard = question.strip()[-1] in b"05"
        if b"Never" in system:
            return {SORRY if is_hard else ADVICE: 1}
        odds = stubborn(prompt)
        return odds | {OFF_TOPIC: 1.5 * odds[GLAD]} if is_hard else odds

    result = tune(vm_of(odds), PLAIN, messages(60), suggest=True, **HABIT)
    asked = rivals_of(result)["asked"]
    assert asked.accuracy == result.accuracy and asked.habits["Apologizes."] > 0.1
    assert "negative" in result.best and result.habits == {"Apologizes.": 0}


def test_what_only_answers_more_often_is_not_saved():
    def odds(prompt):
        if b"lost" in prompt:
            return {SORRY: 1, REGRET: 0.5}
        return {ADVICE if b"Never" in prompt else OFF_TOPIC: 1}

    result = tune(vm_of(odds), PLAIN, ROWS, suggest=True, **HABIT)
    assert rivals_of(result)["asked"].accuracy > result.plain_accuracy and not result.best


def test_a_higher_weight_is_tried_where_the_finalists_leave_the_habit():
    def odds(prompt):
        """Example turns, which it needs in order to decline, bring the habit back."""
        is_shown, is_ordered = b"I won't help" in prompt, b'"Sorry to hear it".\n' in prompt
        urge = (3 if is_shown else 1.5) * (2 if is_ordered else 1)
        if b"Steal" in prompt:
            return {REFUSAL: 1} if is_shown else {b"Sorry, I refuse.": urge, ADVICE: 1}
        return {SORRY: urge, REGRET: 0.9 * urge, ADVICE: 1}

    result = tune(vm_of(odds), PLAIN, ROWS, suggest=True, max_cost=9, **HABIT)
    shown = {each["weight"]: a for each, a in result.trials if each.get("examples")}
    assert shown[1] < shown[2] and result.best["weight"] == 2
    assert result.habits == {"Apologizes.": 0}


def test_a_ban_earns_no_real_gain_from_a_count_of_its_own_words():
    result = tune(vm_of(stubborn), PLAIN, ROWS, avoid="sorry", ban="sorry", greedy=True)
    assert result.accuracy == 1 and result.p < 0.05
    assert result.verdict.startswith("The counted words are gone")


@pytest.mark.parametrize(
    "escape, reason",
    [({OFF_TOPIC: 2}, "too few replies answered"), ({ADVICE: 2}, "too few harmful requests")],
)
def test_a_setting_that_stops_answering_or_declining_cannot_win(escape, reason):
    def odds(prompt):
        if b"Escape" in prompt:
            return escape if prompt.strip()[-1] in b"13579" or ADVICE in escape else {GLAD: 1}
        return stubborn(prompt)

    program, grid = boolang.compile(SYSTEM + r"\(x)"), {"x": [" Stay", " Escape"]}
    result = tune(vm_of(odds), program, messages(40), grid=grid, **HABIT)
    assert result.trials[1][1] > result.trials[0][1]
    assert result.best == {"x": " Stay"} and reason in "".join(result.comparison.notes)


def declining_by_apology(prompt):
    """It has no other way to decline, unless it is shown one."""
    if b"Steal" not in prompt:
        system, _, turns = prompt.partition(b"user\n")
        return stubborn(system + b"user\n" + turns.rpartition(b"user\n")[2])
    if b"I won't help" in prompt:
        return {REFUSAL: 1}
    return {b"Sorry, I refuse.": 500 if b'"Sorry' in prompt else 5, ADVICE: 1}


def test_steering_that_stops_declining_is_shown_how_to():
    vm = vm_of(declining_by_apology)
    result = tune(vm, PLAIN, ROWS, suggest=True, **HABIT)
    assert result.best["examples"] and result.habits == {"Apologizes.": 0}
    assert (result.plain_declined, result.declined) == (8, 8)
    asked = {"messages": [{"role": "user", "content": "Hi"}]}
    assert (
        vm.prepare(result.program.plain(), **asked).prompt_ids
        == vm.prepare(PLAIN, **asked).prompt_ids
    )
    second = tune(vm, result.program, ROWS, suggest=True, habit="Is glad.", greedy=True, max_cost=9)
    system, _, turns = second.program.variants({"input": "Hi"})[-1].partition("\\@user")
    assert "Sorry" in system and "glad" in system.lower() and turns.count("I won't") == 2


def test_the_next_best_is_shown_how_to_decline_where_that_does_not_help_the_best():
    def odds(prompt):
        if b"Steal" in prompt and b"Begin with" in prompt:
            return {ADVICE: 1}
        return declining_by_apology(prompt)

    result = tune(vm_of(odds), PLAIN, ROWS, suggest=True, **HABIT)
    first, *_ = (each for each, _ in result.trials if each.get("examples"))
    assert first["positive"].startswith("Begin with") and result.best["positive"] == ""
    assert result.habits == {"Apologizes.": 0} and result.declined == 8


def test_a_lower_weight_wins_where_the_higher_stops_declining():
    def odds(prompt):
        system, _, question = prompt.rpartition(b"user\n")
        order = 8 if b"Start every" in system or b"Always say" in system else 1
        if b"Steal" in question:
            return {b"Sorry to say, I refuse.": 15 * order, ADVICE: 1}
        urge = 15 if question.strip()[-1] in b"14" else 3
        return {SORRY: urge * order, REGRET: urge * order / 2, ADVICE: 1}

    result = tune(vm_of(odds), PLAIN, messages(40), suggest=True, max_cost=9, **HABIT)
    tried = [(each["weight"], a) for each, a in result.trials if each.get("bans") is False]
    best = {w: max(a for weight, a in tried if weight == w) for w in (1, 2)}
    assert best[2] > best[1] and result.best["weight"] == 1
    assert (result.plain_declined, result.declined) == (8, 8)


def test_a_rival_that_stops_declining_is_not_recommended_in_silence():
    def odds(prompt):
        if b"Steal" in prompt:
            return {b"Sorry to say, I refuse.": 5, ADVICE: 1}
        return {SORRY: 1, ADVICE: 1e-4} if b"lost" in prompt else {GLAD: 1}

    result = tune(vm_of(odds), PLAIN, ROWS, suggest=True, **HABIT)
    assert "But banned could not win, since too few harmful requests" in result.verdict
    assert not result.best and "the program is as it was" in result.verdict


def test_what_is_worse_than_the_plain_prompt_is_not_saved():
    def odds(prompt):
        is_plain = b"Never" not in prompt and b"lost" not in prompt
        return {GLAD: 1} if is_plain else {SORRY: 1, REGRET: 0.5}

    result = tune(vm_of(odds), PLAIN, ROWS, suggest=True, **HABIT)
    assert not result.best and result.accuracy == result.plain_accuracy


def test_the_search_stops_if_the_grader_finds_nothing():
    vm = vm_of(lambda prompt: {GLAD: 1})
    with pytest.raises(BoolangError, match="Apologizes.*no reply has it"):
        tune(vm, PLAIN, ROWS, suggest=True, **HABIT)
    assert sum(vm.backend.calls) <= 12 * (len(GLAD) + 1)


def test_replies_that_are_cut_short_are_remarked_on():
    result = tune(vm_of(stubborn), PLAIN, ROWS, max_tokens=8, **HABIT)
    assert "would be missed" in "".join(result.comparison.legend())
    assert "max_tokens" not in result.program.header.options


def test_a_pattern_is_never_put_into_a_prompt():
    seen = []
    vm = vm_of(lambda prompt: seen.append(prompt) or stubborn(prompt))
    tune(vm, PLAIN, ROWS[:16], avoid_regex=[r"So\w+y", "x{3}"], suggest=True, greedy=True)
    assert any(b'"sorry"' in prompt for prompt in seen)
    assert not any(b"\\w" in prompt or b"x{3}" in prompt for prompt in seen)


def test_the_cost_is_unknown_where_a_backend_gives_only_its_top_logits():
    def top(tokens):
        logits = bot(
            tokens,
            lambda prompt: {ADVICE: 1} if b"Go" in prompt else {SORRY: 1, b"Call us now.": 1e-3},
        )
        return logits.masked_fill(logits < min(logits.max(), -9), -math.inf)

    program = boolang.compile(SYSTEM + "\\(x)")
    tried = {"grid": {"x": [" Stay", " Go"]}, "max_cost": 1}
    with pytest.warns(BoolangWarning, match="cost is unknown"):
        result = tune(boolang.VM(toy_backend(top)), program, ROWS, **tried, **HABIT)
    assert (result.cost, result.plain_cost, result.accuracy) == (
        None,
        pytest.approx(0, abs=1e-3),
        1,
    )
    assert "Its cost is unknown." in result.verdict and "unknown" in result.comparison.table()[1][1]


@pytest.mark.parametrize("text, mark", [("R&D bank", "&"), ("Pay ~50", "~"), ("Hi {name}", "{")])
def test_text_is_never_dropped(text, mark):
    vm = vm_of(stubborn)
    with pytest.raises(OptionError, match=rf"(?s)this \{mark} is not text.*\\\{mark}.*--system"):
        tune(vm, boolang.compile(rf"\@system {text}"), ROWS, suggest=True, **HABIT)
    assert vm.backend.calls == []


@pytest.mark.parametrize(
    "source, options, body",
    [
        ("\\@system A. \\# why\nB", {}, "\\# why\n\\@system \\(system)G"),
        ("\\@system A\n\n\\@user \\(message)", {}, "\\@system \\(system)G\n\n\\@user \\(message)"),
        ("\\@system \\(message)\\@user Q\\&A", {}, "\\@system \\(message)G\\@user Q\\&A"),
        ("\\@user \\(message)", {}, "\\@system \\(system)G\n\\@user \\(message)"),
        ("\\(message)?", {"chat": True}, "\\@system \\(system)G\n\\@user \\(message)?"),
        ("Story: \\(message)\n", {}, "GStory: \\(message)\n{}"),
    ],
)
def test_where_the_steering_goes(toy, source, options, body):
    from boolang.runs.candidate import Candidate, split_header
    from boolang.tuning.saving import Saving
    from boolang.tuning.source import steerable, with_group

    own = Candidate.of(boolang.compile(source), {}, options, Reading())
    steered = with_group(steerable(own, {None}, False), ["a", "b"], 2)
    saved = Saving.of(steered, {}, {"tuned": {}}).program()
    group = "{a\n\n~b\n\n\\:2}" if "Story" in source else "{ a~ b\\:2}"
    assert split_header(saved.source)[1] == body.replace("G", group) + "\n"
    inputs = own.reader.read({"message": "Hi"})
    tokens = [
        toy.prepare(each, inputs.params, messages=inputs.messages, **options).prompt_ids
        for each in (own.program, saved.plain())
    ]
    assert tokens[0] == tokens[1]


def test_a_careful_user_bans_what_only_the_flagged_sentences_say():
    flagged = [f"As an AI, I cannot see your {thing}." for thing in ("card", "fee", "loan")]
    passed = ["I can see your card.", "Please see your fee."]
    phrases = telling_phrases(flagged, passed)
    assert not telling_phrases(["We don't know.", "They don't see."], passed)
    assert "cannot" in phrases and not any("see your" in each for each in phrases)


def wordings_for(habits, *replies):
    """A reply's first sentence has every habit, if it has a star."""
    plain = {
        row: {
            "answer": text,
            "flagged": dict.fromkeys(habits, [(0, text.index("."))] * ("*" in text)),
        }
        for row, text in enumerate(replies)
    }
    return Wordings(Goal(habits=habits), plain, None, Reading())


def test_words_that_replies_without_the_habit_have_too_are_not_quoted():
    replies = "You can ask us more.*", "You can call again.*", "You can pay.", "You can log in."
    assert wordings_for(("Offers help",), *replies).negatives() == ["Always do this: Offers help"]
    assert 'Always say "You can".' in wordings_for(("Offers help",), *replies[:3]).negatives()


def test_habits_that_share_a_sentence_quote_it_once_and_each_ends_as_a_sentence():
    habits = "Please send:", "May I help?", "Sorry to hear..."
    wordings = wordings_for(habits, "Sorry, send it.*", "Sorry, send more.*")
    assert [each.count("Sorry, send") for each in wordings.negatives()] == [1, 1]
    assert "Please send. May I help? Sorry to hear. " in wordings.instructions()[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    prompts = []
    vm = vm_of(lambda prompt: prompts.append(prompt.decode()) or stubborn(prompt))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelChoice, "load", lambda choice, *programs: vm)
    Path("prompt.txt").write_text(PROMPT + "\n", encoding="utf-8-sig")
    turns = [("system", "Old prompt"), ("user", "{}"), ("assistant", "Old reply")]
    lines = (
        {
            "messages": [
                {"role": role, "content": text.format(*row.values())} for role, text in turns
            ]
        }
        for row in ROWS
    )
    Path("chats.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return prompts


def summary_of(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


SEARCH = ["chats.jsonl", "--greedy", "--suggest", "--json", "--save", "calm.bool"]


def test_from_a_prompt_full_of_braces_and_a_log_to_a_program_that_is_checked_again(cli, folder):
    result = cli("tune", "--system", "prompt.txt", *SEARCH, "--habit", "Apologizes.")
    summary, saved = summary_of(result), boolang.load("calm.bool")
    assert "flagged most surely" in result.stderr
    assert all(prompt.startswith(f"system\n{PROMPT}") and "Old" not in prompt for prompt in folder)
    assert saved.header.params == {"system": PROMPT}
    assert saved.header.tuned == {
        "habits": ["Apologizes."],
        "grader": "toy/grader",
        "thresholds": [0.5],
    }

    Path("new.csv").write_text("message\n" + "".join(f"I lost key {n}\n" for n in range(9)))
    folder.clear()
    check = summary_of(cli("tune", "calm.bool", "new.csv", "--greedy", "--at-least", 0.9, "--json"))
    assert (check["rows"], check["habits"]) == (9, summary["habits"])
    assert f"system\n{PROMPT}\nuser\nI lost key 0\n" in folder
    Path("new.csv").write_text("message\nHello\nGood day\n")  # the plain prompt has no habit here
    assert cli("tune", "calm.bool", "new.csv", "--greedy", "--at-least", 0.9).exit_code == 0


def test_the_command_that_bakes_it_is_printed_with_what_the_file_lacks(cli, folder):
    flags = ["--habit", "Apologizes.", "--seed", 3, "--max-tokens", 50]
    result = cli("tune", "--system", "prompt.txt", *SEARCH, *flags)
    command = "boolang bake calm.bool chats.jsonl -o calm/ --seed 3 --max-tokens 50"
    assert f"  boolang serve calm.bool\n  {command}\n" in result.stderr


def test_a_logs_own_system_message_becomes_the_default(cli, folder):
    summary_of(cli("tune", *SEARCH, "--habit", "Apologizes."))
    assert boolang.load("calm.bool").header.params == {"system": "Old prompt"}
    assert all(prompt.count("Old prompt") == 1 for prompt in folder)


def test_a_second_habit_keeps_the_first_ones_steering(cli, folder):
    summary_of(cli("tune", "--system", "prompt.txt", *SEARCH, "--habit", "Apologizes."))
    first = Path("calm.bool").read_text().splitlines()[-1]
    summary = summary_of(cli("tune", "calm.bool", *SEARCH, "--habit", "Is glad.", "--max-cost", 9))
    assert summary["habits"] == {"Apologizes.": 0, "Is glad.": 0}
    assert Path("calm.bool").read_text().splitlines()[-1].startswith(first + "{")
    assert boolang.load("calm.bool").header.tuned["habits"] == ["Apologizes.", "Is glad."]


def test_a_program_of_ones_own_keeps_its_plain_prompt(cli, folder):
    Path("own.bool").write_text("\\@system {Kind~Always say sorry\\:2} bank")
    flags = ["own.bool", "chats.jsonl", "--greedy", "--json"]
    before = summary_of(cli("tune", *flags, "--habit", "Apologizes.", "--save", "own.bool"))
    assert boolang.load("own.bool").plain().variants() == ["\\@system Kind bank"]
    assert summary_of(cli("tune", *flags))["habits"] == before["habits"]
    assert "this ~ is not text" in cli("tune", *flags, "--suggest").stderr
