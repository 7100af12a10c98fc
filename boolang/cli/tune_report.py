"""What `tune` prints."""

from dataclasses import asdict

from ..batching.runner import Record
from ..common.display import excerpt, listed
from ..tuning.grid import describe, is_numeric, shown
from ..tuning.outcome import Tuning
from ..tuning.plot import curves
from ..tuning.study import Study
from .output import echo, echo_json, echo_table, report

_MOST_COLUMNS = 10


def measure_name(study: Study) -> str:
    return "F1" if study.metric == "f1" else "accuracy"


def print_json(study: Study, tuning: Tuning) -> None:
    summary = asdict(tuning)
    for setting, accuracy in summary.pop("trials"):
        echo_json({"setting": setting, "rows": tuning.choosing_rows, "accuracy": accuracy})
    echo_json(summary | {"verdict": tuning.verdict})


def print_report(study: Study, tuning: Tuning) -> None:
    measure = measure_name(study)
    if tuning.trials:
        plain = f"the plain prompt has {tuning.choosing_plain_accuracy:.1%}"
        echo(f"The {tuning.choosing_rows:,} validation rows, where {plain}:\n")
        _print_trials(study, tuning)
        echo()
    echo(
        f"The {tuning.rows:,} held-out rows:\n" if tuning.trials else f"All {tuning.rows:,} rows:\n"
    )
    wordings = {
        name: study.plan.defaults[name]
        for name in study.plan.program.first_variant().parameters
        if name in study.grid.axes
    }
    sides = [
        (f"plain {describe(wordings)}", tuning.plain_accuracy, tuning.plain_interval),
        (describe(tuning.best) or "the program", tuning.accuracy, tuning.interval),
    ]
    rows = [[name, f"{mean:.1%}", f"{low:.1%} to {high:.1%}"] for name, mean, (low, high) in sides]
    echo_table(["", measure, "95% interval"], rows)
    for is_fixed, verb, count in (True, "Fixed", tuning.fixed), (False, "Broken", tuning.broken):
        records = [each for each in tuning.examples if _is_fixed(each) == is_fixed]
        more = ", such as:" if count > len(records) else ":" if count else "."
        echo(f"\n{verb}: {count:,} row{'s' * (count != 1)}{more}")
        for record in records:
            _print_example(record)
    echo(f"\n{tuning.verdict}")
    if study.metric == "exact" and not study.plan.is_scoring and not tuning.accuracy:
        hint = "try --metric contains or --stop; to choose among texts, --choices or --continuation"
        report("note", f"no generated answer equals its gold\n  hint: {hint}")


def _print_trials(study: Study, tuning: Tuning) -> None:
    """The best has a star."""
    along, found = curves(study.grid, tuning)
    values = study.grid.axes[along]
    if len(found) == 1 or not is_numeric(values) or len(values) > _MOST_COLUMNS:
        rows = [
            [*map(shown, setting.values()), f"{'*' * (setting == tuning.best)}{accuracy:.1%}"]
            for setting, accuracy in tuning.trials
        ]
        echo_table([*study.grid.axes, measure_name(study)], rows, len(study.grid.axes))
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


def _print_example(record: Record) -> None:
    given = record["input"]
    texts = [given["messages"][-1]["content"]] if isinstance(given.get("messages"), list) else []
    texts = texts or list(given.values())
    width = max(30, 90 // max(len(texts), 1))
    echo(f"  row {record['row']}: {', '.join(excerpt(text, width) for text in texts)}")
    before, after = (excerpt(each["answer"], 50) for each in (record["plain"], record["tried"][0]))
    gold = listed([excerpt(text, 30) for text in record["gold"]], "or")
    echo(f"    {before} -> {after}  (gold {gold})")
