"""What `tune` prints."""

from string import ascii_uppercase
from typing import Any

from ..common.display import excerpt, listed, to_json
from ..runs.candidate import split_header
from ..runs.replies import Record
from ..scoring.comparison import Comparison, figure_columns
from ..scoring.coverage import rows_to_show
from ..tuning.gold_tuner import GoldTuner
from ..tuning.grid import Grid, Setting, describe, is_numeric, shown
from ..tuning.habit_tuner import HabitTuner
from ..tuning.label_tuner import LabelTuner
from ..tuning.plot import curves
from ..tuning.result import PROGRAM, Tuning
from ..tuning.suggester import Suggester
from ..tuning.tuner import Tuner
from .output import echo, echo_json, echo_table, report

_MOST_COLUMNS = _MOST_CONFUSIONS = 10
_REPLY_WIDTH = 150


def print_json(tuner: Tuner, tuning: Tuning) -> None:
    names = ["rows", "accuracy"]
    if isinstance(tuner, HabitTuner):
        names += ["cost", "repetition", "length", "habits", "answering"]
    for setting, figures in tuning.validation:
        echo_json({"setting": setting} | {name: getattr(figures, name) for name in names})
    echo_json(tuning.summary())


def print_report(tuner: Tuner, tuning: Tuning) -> None:
    comparison = tuning.comparison
    if any(setting for setting, _ in tuning.validation):
        plain = f"the plain prompt has {tuning.choosing_plain_accuracy:.1%}"
        echo(f"The {tuning.choosing_rows:,} validation rows, where {plain}:\n")
        if isinstance(tuner, HabitTuner):
            _print_costed_trials(tuning, isinstance(tuner, Suggester))
        else:
            _print_trials(tuner.grid, tuning)
        if isinstance(tuner, LabelTuner):
            echo("\nEach is fitted and cross-validated. The star has the best probabilities.")
        echo()
    if isinstance(tuner, Suggester) and tuning.program and tuning.program.source:
        body = split_header(tuning.program.source)[1].strip().replace("\n", "\n  ")
        bans = [excerpt(each, 30) for each in tuning.program.header.options.get("ban", ())]
        bans = bans if len(bans) <= _MOST_COLUMNS else [f"{len(bans):,} phrases"]
        echo(f"The program{f', which bans {listed(bans)}' if bans else ''}:\n\n  {body}\n")
    rows = "The {:,} held-out rows" if tuning.choosing_rows else "All {:,} rows"
    echo(f"{rows.format(tuning.rows)}:\n")
    echo_table(*comparison.table())
    if legend := comparison.legend():
        echo("\n" + "\n".join(legend))
    if isinstance(tuner, GoldTuner):
        _print_changes(tuning)
        _print_confusions(tuning)
        _print_coverage(tuning, tuner.target_accuracy)
    else:
        _print_replies(comparison)
    echo(f"\n{tuning.verdict}")
    _print_hints(tuner, tuning)


def _print_hints(tuner: Tuner, tuning: Tuning) -> None:
    if isinstance(tuner, GoldTuner):
        if not (tuner.program.is_scoring or tuning.accuracy) and tuner.gold.metric == "exact":
            hint = "try --metric contains or --stop; to choose among texts, --continuation"
            report("note", f"no generated answer equals its gold\n  hint: {hint}")
        if tuning.confusions and not isinstance(tuner, LabelTuner):
            report(
                "note", "--classify learns more from labelled rows, and tries a trained classifier"
            )
        return
    outcomes = tuning.comparison.outcomes
    if not (tuning.validation or tuner.against) and outcomes[PROGRAM] == outcomes["plain"]:
        report("note", "the program is the plain prompt\n  hint: --suggest writes one that steers")
    plain = tuning.comparison.figures["plain"]
    if (shares := [*plain.habits.values(), plain.has_words]) != [None] and not any(shares):
        hint = "`boolang habits` lists what they repeat"
        report("note", f"no plain reply has the habit\n  hint: {hint}")


def _print_costed_trials(tuning: Tuning, is_suggested: bool) -> None:
    """The best has a star. Settings may have run on different rows, so a cost is over plain's."""
    settings, figures = map(list, zip(*tuning.validation, strict=True))
    stars = ["*" * (setting == tuning.best) for setting in settings]
    settings = _with_lettered_wordings(settings) if is_suggested else settings
    names = dict.fromkeys(name for setting in settings for name in setting)
    columns = {name: [_cell(each.get(name, "-")) for each in settings] for name in names}
    columns["rows"] = [f"{each.rows:,}" for each in figures]
    scores = zip(stars, figures, strict=True)
    columns[tuning.comparison.measure] = [f"{star}{each.accuracy:.1%}" for star, each in scores]
    columns |= figure_columns(figures, is_added=True)
    echo_table(list(columns), zip(*columns.values(), strict=True), len(names))


def _with_lettered_wordings(settings: list[Setting]) -> list[Setting]:
    """Prints each wording once, so that the table stays narrow."""
    letters: dict[str, str] = {}
    lettered = []
    for setting in map(dict, settings):
        sides = [
            setting.pop(key) for key in ("positive", "negative", "instruction") if key in setting
        ]
        if sides:
            wording = f"{{{'~'.join(sides)}}}"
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


def _print_replies(comparison: Comparison) -> None:
    """Figures miss what a ban does to the sense, so each side's replies stand together."""
    width = max(map(len, comparison.titles.values()))
    for row in comparison.telling_rows(PROGRAM):
        echo(f"\nrow {row}: {excerpt(comparison.question(row), 90)}")
        for name, title in comparison.titles.items():
            text = comparison.outcomes[name][row]["answer"].strip()
            echo(f"  {title:{width}}  {_start(text, _REPLY_WIDTH)}")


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


def _print_coverage(tuning: Tuning, wanted: float | None) -> None:
    if len(curve := tuning.coverage) > 1:
        echo("\nKeeping only the answers that it is surest of:\n")
        rows = [[f"{c.threshold:.4f}", f"{c.kept:.0%}", f"{c.accuracy:.1%}"] for c in curve]
        echo_table(["confidence from", "rows kept", "accuracy"], rows, 0)
    if tuning.calibration_error is not None:
        gap = f"{100 * tuning.calibration_error:.1f} points"
        echo(f"\nCalibration error, the mean gap between confidence and accuracy: {gap}.")
    if not wanted:
        return
    if not (found := tuning.target):
        least = rows_to_show(wanted)
        takes = f"{least:,} right answers in a row at the least" if wanted < 1 else "endless rows"
        # A classifier's own threshold comes from twice the rows, and the verdict gives it.
        is_fitted = tuning.calibration_error is not None
        then = "So none is tested here." if is_fitted else "Label more rows, or ask for less."
        echo(
            f"\nThe {tuning.choosing_rows:,} validation rows are too few to show {wanted:.1%} at "
            f"any threshold: that takes {takes}. {then}"
        )
        return
    threshold = f"a confidence of {found.threshold:.4f} or more"
    echo(f"\nOn the validation rows, {threshold} shows {wanted:.1%}, beyond luck.")
    if found.accuracy is None or found.interval is None:
        echo("It keeps none of the held-out rows.")
        return
    low, high = found.interval
    result = "which meets the target" if found.accuracy >= wanted else "which falls short"
    echo(
        f"It keeps {found.kept:.0%} of the held-out rows, at {found.accuracy:.1%} "
        f"(95% interval {low:.1%} to {high:.1%}), {result}."
    )


def _print_trials(grid: Grid, tuning: Tuning) -> None:
    """The best has a star."""
    along, found = curves(grid, tuning)
    values = grid.axes[along]
    if len(found) == 1 or not is_numeric(values) or len(values) > _MOST_COLUMNS:
        rows = [
            [*map(shown, setting.values()), f"{'*' * (setting == tuning.best)}{accuracy:.1%}"]
            for setting, accuracy in tuning.trials
        ]
        echo_table([*tuning.best, tuning.comparison.measure], rows, len(tuning.best))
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
