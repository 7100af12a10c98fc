"""What answers a row: the plain prompt, the program under a setting, or a rival to it."""

import heapq
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..batching.plan import BatchPlan, Filling, row_seed
from ..bytecode.conversation import INPUT, with_messages
from ..bytecode.instructions import Load, has_roles, split_directives
from ..bytecode.program import Program, bind
from ..common.display import listed
from ..common.terms import Param, Part, Role
from ..lexer import escape
from .examples import Example
from .metrics import folded
from .replies import Goal
from .wording import source_of, with_instruction

BAN_OPTIONS = ("ban", "ban_regex", "backtrack")

_MOST_ASKED = 20  # phrases in an instruction; a list of thousands fills a model's context
_SHOT_POOL = 50  # rows drawn for each example, so that rare answers are among them


@dataclass(frozen=True)
class Contender:
    program: Program
    options: Mapping[str, Any]
    params: Mapping[str, Any] = field(default_factory=dict)
    """Over those of the row."""
    bans_row_words: bool = False
    table: int = 0
    """Which of an example's fillings it reads: the program's, or that of a file to compare with."""
    name: str = ""
    command: str = ""
    """For a rival: how to run it."""


def without_bans(program: Program, options: Mapping[str, Any]) -> Contender:
    def others(table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in table.items() if name not in BAN_OPTIONS}

    header = replace(program.header, options=others(program.header.options))
    return Contender(replace(program, header=header), others(options))


def asked(plan: BatchPlan, goal: Goal, seen: Counter[str]) -> Contender:
    """The plain prompt with an instruction. `seen` counts the habit's words in its replies."""
    words = [escape(f'"{word}"') for word in goal.habit.spelled(seen, _MOST_ASKED)]
    sentences = [f"Do not say {listed(words, 'or')}."] if words else []
    if goal.habit.column:
        sentences.append(f"Do not use these words: {Param(goal.habit.parameter)}.")
    if goal.wanted:
        sentences.append(f"Make your reply {escape(goal.qualities)}.")
    program = with_instruction(plan.program, " ".join(sentences), plan.settings.chat)
    command = command_for(plan, program.loads[0])
    return replace(without_bans(program, plan.options), name="asked", command=command)


def banned(plan: BatchPlan, goal: Goal) -> Contender:
    habit, plain = goal.habit, without_bans(plan.program.first_variant(), plan.options)
    options = {**plain.options, "ban": habit.phrases, "ban_regex": habit.regexes, "backtrack": True}
    flags = [*habit.ban_flags, *["--ban", "WORD"] * bool(habit.column), "--backtrack"]
    command = command_for(plan, plain.program.loads[0], *flags)
    return Contender(plain.program, options, {}, bool(habit.column), name="banned", command=command)


def few_shot(plan: BatchPlan, plain: Contender, rows: Iterable[Example], count: int) -> Contender:
    """The plain prompt after some rows with their answers, as many different ones as can be."""
    pool = heapq.nsmallest(count * _SHOT_POOL, rows, key=lambda row: row_seed(plan.seed, row.row))
    uses: Counter[str] = Counter()
    rank = {}
    for example in pool:
        uses[answer := _answer(example)] += 1
        rank[example.row] = uses[answer]
    chosen = {each.row for each in sorted(pool, key=lambda each: rank[each.row])[:count]}
    shots = [part for each in pool if each.row in chosen for part in _shot(plan, each)]

    directives, parts = split_directives(plain.program.loads[0])
    if has_roles(tuple(shots)) and parts and not has_roles(parts):
        parts = (Role("user"), *parts)
    turns = (i for i, part in enumerate(parts) if isinstance(part, Role) and part.name != "system")
    place = next(turns, len(parts)) if has_roles(parts) else 0
    load = (*directives, *parts[:place], *shots, *parts[place:])
    command = command_for(plan, load)
    program = replace(plain.program, loads=(load,))
    return Contender(program, plain.options, name=f"{count}-shot", command=command)


def _answer(example: Example) -> str:
    """The first right answer, spelled as its choice is."""
    gold = str(example.gold[0] if isinstance(example.gold, list) else example.gold)
    return next((each for each in example.choices if folded(each) == folded(gold)), gold)


def _shot(plan: BatchPlan, example: Example) -> list[Part]:
    filling: Filling = example.filling
    program, said = with_messages(plan.program.first_variant(), filling.messages or [])
    messages = bind(program, filling.params | said).variants[0]
    (answer,) = plan.spaced([_answer(example)], filling)
    if not (messages[0].role or plan.settings.chat):
        return [f"{messages[0].text}{answer}\n\n"]
    parts: list[Part] = []
    for message in messages:
        if message.role != "system":
            parts += [Role(message.role or "user"), message.text]
    if messages[-1].role == "assistant":
        return [*parts[:-1], messages[-1].text + answer]
    return [*parts, Role("assistant"), answer]


def command_for(plan: BatchPlan, load: Load, *flags: str) -> str:
    """It holds the prompt itself, since `--save` may replace the program's file."""
    names = list(Program((load,), ()).parameters)
    is_chat = (plan.settings.chat or has_roles(load)) and not plan.is_scoring
    is_chat = is_chat and set(names) <= {INPUT.name, *plan.defaults}
    words = ["boolang", "chat" if is_chat else "run", "-e", source_of(load, before_role="")]
    words += ["--model", plan.program.header.model] if plan.program.header.model else []
    words += ["--chat"] * (plan.settings.chat and not is_chat)
    for name in names:
        if not (is_chat and name == INPUT.name):
            words += ["--set", f"{name}={plan.defaults.get(name, 'TEXT')}"]
    return shlex.join([*words, *flags])


def options_in_row(contender: Contender, words: Sequence[str]) -> dict[str, Any]:
    """The contender's options in a row that has these words to avoid."""
    if not contender.bans_row_words:
        return dict(contender.options)
    return {**contender.options, "ban": (*contender.options["ban"], *words)}
