"""What `tune` prints."""

import dataclasses
from string import ascii_uppercase
from typing import Any

from ..batching.runner import Record
from ..common.display import excerpt, listed, to_json
from ..common.errors import BoolangError
from ..tuning.grid import Setting, describe, is_numeric, shown
from ..tuning.outcome import Figures, Tuning
from ..tuning.plot import curves
from ..tuning.study import Study
from ..tuning.suggestions import Suggestions
from ..tuning.task import Task
from ..tuning.wording import split_header
from .output import echo, echo_json, echo_table, report

_MOST_COLUMNS = _MOST_CONFUSIONS = 10
_REPLY_WIDTH = 150
_COSTS = ["cost", "repetition", "tokens"]


def measure_name(task: Task) -> str:
    if task.goal:
        return "score" if task.goal.wanted else "habit-free"
    return "F1" if task.metric == "f1" else "accuracy"


def print_json(study: Study, tuning: Tuning) -> None:
    for setting, figures in study.validation.tried:
        costs = figures.costs if study.task.goal else {}
        echo_json({"setting": setting, "rows": figures.rows, "accuracy": figures.accuracy} | costs)
    summary = dataclasses.asdict(dataclasses.replace(tuning, program=None))
    del summary["trials"], summary["program"]
    echo_json(summary | {"verdict": tuning.verdict})


def print_report(study: Study, tuning: Tuning) -> None:
    task = study.task
    if tuning.trials and study.search.needs_rows:
        plain = f"the plain prompt has {tuning.choosing_plain_accuracy:.1%}"
        echo(f"The {tuning.choosing_rows:,} validation rows, where {plain}:\n")
        (_print_costed_trials if task.goal else _print_trials)(study, tuning)
        echo()
    is_suggested = isinstance(study.search, Suggestions)
    if is_suggested and tuning.program and tuning.program.source:
        body = split_header(tuning.program.source)[1].strip().replace("\n", "\n  ")
        lead = f"The program, with{'' if tuning.best['bans'] else 'out'} the bans"
        if "negative" not in tuning.best:
            lead = "No steering removed half of the habit within the cost, so the program only bans"
        echo(f"{lead}:\n\n  {body}\n")
    rows = f"The {tuning.rows:,} held-out rows" if tuning.trials else f"All {tuning.rows:,} rows"
    echo(f"{rows}:\n")
    wordings = {
        name: task.plan.defaults[name]
        for name in task.plain.program.parameters
        if name in task.grid.axes
    }
    chosen = "program" if is_suggested else describe(tuning.best) or "the program"
    names = [f"plain {describe(wordings)}".strip(), chosen, *(each.name for each in tuning.rivals)]
    _print_held_out(study, tuning, names)
    if task.goal:
        _print_replies(study, tuning, names)
    else:
        _print_changes(tuning)
        _print_confusions(tuning)
        _print_coverage(study, tuning)
    echo(f"\n{tuning.verdict}")
    if not (task.goal or task.plan.is_scoring or tuning.accuracy) and task.metric == "exact":
        hint = "try --metric contains or --stop; to choose among texts, --choices or --continuation"
        report("note", f"no generated answer equals its gold\n  hint: {hint}")
    is_plain = len(task.program.loads) == 1 and not (task.plan.settings.ban or tuning.trials)
    if task.goal and is_plain and not (task.plan.settings.ban_regex or task.against):
        report("note", "the program is the plain prompt\n  hint: --suggest writes one that steers")
    if task.goal.habit and tuning.plain_accuracy == 1:
        report(
            "note", "no plain reply has the habit\n  hint: `boolang habits` lists what they repeat"
        )


def _print_held_out(study: Study, tuning: Tuning, names: list[str]) -> None:
    goal, sides = study.task.goal, study.comparison.figures
    intervals = [tuning.plain_interval, tuning.interval, *(each.interval for each in tuning.rivals)]
    rows = [
        [name, f"{figures.accuracy:.1%}", f"{low:.1%} to {high:.1%}", *_costs(figures)]
        for name, figures, (low, high) in zip(names, sides, intervals, strict=True)
    ]
    echo_table(["", measure_name(study.task), "95% interval", *_COSTS * bool(goal)], rows)
    if goal:
        echo(
            "\nCost is nats a token under the plain prompt: lower reads more like the plain model."
        )
    faults = [
        f"{name} has {listed(f'{count} {fault}' for fault, count in sorted(each.faults.items()))}"
        for name, each in zip(names, sides, strict=True)
        if each.faults
    ]
    if faults:
        echo(f"Unsound replies count as failures: {'; '.join(faults)}.")


def _costs(figures: Figures) -> list[str]:
    cost, repetition, length = figures.costs.values()
    return [] if cost is None else [f"{cost:.2f}", f"{repetition:.0%}", f"{length:.0f}"]


def _print_costed_trials(study: Study, tuning: Tuning) -> None:
    """The best has a star. Settings may have run on different rows, so a cost is over plain's."""
    settings = [setting for setting, _ in tuning.trials]
    if isinstance(study.search, Suggestions):
        settings = _with_lettered_wordings(settings)
    names = list(dict.fromkeys(name for setting in settings for name in setting))
    rows = [
        [
            *(_cell(cells.get(name, "-")) for name in names),
            f"{figures.rows:,}",
            f"{'*' * (setting == tuning.best)}{figures.accuracy:.1%}",
            f"{figures.added_cost:+.2f}",
            *_costs(figures)[1:],
        ]
        for cells, (setting, figures) in zip(settings, study.validation.tried, strict=True)
    ]
    echo_table([*names, "rows", measure_name(study.task), *_COSTS], rows, len(names))


def _with_lettered_wordings(settings: list[Setting]) -> list[Setting]:
    """Prints each wording once, so that the table stays narrow."""
    letters: dict[str, str] = {}
    lettered = []
    for setting in map(dict, settings):
        if "negative" in setting:
            wording = f"{{{setting.pop('positive')}~{setting.pop('negative')}}}"
            if wording not in letters:
                letters[wording] = ascii_uppercase[len(letters)]
                echo(f"{letters[wording]}  {wording}")
            setting = {"wording": letters[wording], **setting}
        lettered.append(setting)
    echo()
    return lettered


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return _start(value, 24) if isinstance(value, str) else shown(value)


def _start(text: str, width: int) -> str:
    return to_json(text[: width - 1] + "…" if len(text) > width else text)[1:-1].replace('\\"', '"')


def _print_replies(study: Study, tuning: Tuning, names: list[str]) -> None:
    """Figures miss what a ban does to the sense, so each side's replies stand together."""
    broken = [each for each in tuning.examples if not _is_fixed(each)][:1]
    records = {each["row"]: each for each in [*study.comparison.plain_failures, *broken]}
    width = max(map(len, names))
    for record in records.values():
        echo(f"\n{_question(record)}")
        outcomes = [record["plain"], *record["tried"], *record.get("rivals", ())]
        for name, outcome in zip(names, outcomes, strict=True):
            echo(f"  {name:{width}}  {_start(outcome['answer'].strip(), _REPLY_WIDTH)}")


def _print_changes(tuning: Tuning) -> None:
    for is_fixed, verb, count in (True, "Fixed", tuning.fixed), (False, "Broken", tuning.broken):
        records = [each for each in tuning.examples if _is_fixed(each) == is_fixed]
        more = ", such as:" if count > len(records) else ":" if count else "."
        echo(f"\n{verb}: {count:,} row{'s' * (count != 1)}{more}")
        for record in records:
            _print_example(record)


def _print_confusions(tuning: Tuning) -> None:
    if tuning.confusions:
        rows = [[a, b, f"{count:,}"] for a, b, count in tuning.confusions[:_MOST_CONFUSIONS]]
        left_out = len(tuning.confusions) - len(rows)
        echo("\nConfusions" + f", less {left_out:,} rarer ones" * bool(left_out) + ":\n")
        echo_table(["gold", "answered", "rows"], rows, 2)


def _print_coverage(study: Study, tuning: Tuning) -> None:
    if len(curve := tuning.coverage) > 1:
        echo("\nKeeping only the answers that it is surest of:\n")
        rows = [[f"{c.threshold:.4f}", f"{c.kept:.0%}", f"{c.accuracy:.1%}"] for c in curve]
        echo_table(["confidence from", "rows kept", "accuracy"], rows, 0)
    if not (wanted := study.target_accuracy):
        return
    if not curve:
        raise BoolangError("these saved results hold no confidences", hint="add --overwrite")
    if not (found := tuning.target):
        echo(f"\nNo threshold reaches {wanted:.1%} on the validation rows.")
        return
    threshold = f"a confidence of {found.threshold:.4f} or more"
    echo(f"\nOn the validation rows, {threshold} reaches {wanted:.1%}.")
    if found.accuracy is None or found.interval is None:
        echo("It keeps none of the held-out rows.")
        return
    low, high = found.interval
    result = "which meets the target" if found.accuracy >= wanted else "which falls short"
    echo(
        f"It keeps {found.kept:.0%} of the held-out rows, at {found.accuracy:.1%} "
        f"(95% interval {low:.1%} to {high:.1%}), {result}."
    )


def _print_trials(study: Study, tuning: Tuning) -> None:
    """The best has a star."""
    along, found = curves(study.task.grid, tuning)
    values = study.task.grid.axes[along]
    if len(found) == 1 or not is_numeric(values) or len(values) > _MOST_COLUMNS:
        rows = [
            [*map(shown, setting.values()), f"{'*' * (setting == tuning.best)}{accuracy:.1%}"]
            for setting, accuracy in tuning.trials
        ]
        echo_table([*tuning.best, measure_name(study.task)], rows, len(tuning.best))
        return
    others = describe({name: value for name, value in tuning.best.items() if name != along})
    best = others, values.index(tuning.best[along])
    rows = [
        [label, *(f"{'*' * ((label, i) == best)}{each:.1%}" for i, each in enumerate(accuracies))]
        for label, accuracies in found.items()
    ]
    echo_table(["", *(describe({along: value}) for value in values)], rows)


def _is_fixed(record: Record) -> bool:
    return record["tried"][0]["score"] > record["plain"]["score"]


def _question(record: Record) -> str:
    given = record["input"]
    texts = [given["messages"][-1]["content"]] if isinstance(given.get("messages"), list) else []
    texts = texts or list(given.values())
    width = max(30, 90 // max(len(texts), 1))
    return f"row {record['row']}: {', '.join(excerpt(text, width) for text in texts)}"


def _print_example(record: Record) -> None:
    echo(f"  {_question(record)}")
    before, after = (excerpt(each["answer"], 50) for each in (record["plain"], record["tried"][0]))
    gold = listed([excerpt(text, 30) for text in record["gold"]], "or")
    echo(f"    {before} -> {after}  (gold {gold})")
