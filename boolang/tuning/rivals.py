"""The simpler ways that a program has to beat."""

import heapq
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..bytecode.conversation import INPUT
from ..bytecode.instructions import has_roles, split_directives
from ..bytecode.program import Program, check_program
from ..common.errors import OptionError
from ..common.options import CONSTRAINTS
from ..common.terms import Part, Role
from ..runs.candidate import BAN_OPTIONS, SAMPLING, Candidate
from ..runs.inputs import Inputs, warn
from ..runs.run import Run
from ..runs.runner import row_seed
from ..scoring.evaluation import Outcomes
from ..scoring.gold import Gold
from ..scoring.words import Words
from ..tables.columns import folded
from .source import source_of, steerable, with_group
from .trials import Trials

Commands = dict[Candidate, str]  # each rival, and how to run it

RETRIED = "retried"

_DRAWS = 4
_SHOT_POOL = 50  # rows drawn for each example, so that rare answers are among them


def asked(plain: Candidate, instruction: str) -> Candidate:
    has_system = any(part == Role("system") for part in plain.program.loads[0])
    base = plain if has_system else steerable(plain, (), afresh=False)
    return replace(with_group(base, [instruction]), name="asked")


def banned(candidate: Candidate, words: Words) -> Candidate:
    own = candidate.options
    candidate = candidate.with_options(
        ban=(*own.get("ban", ()), *words.phrases),
        ban_regex=(*own.get("ban_regex", ()), *words.regexes),
    )
    is_refusing = not candidate.settings.backtrack
    candidate = candidate.with_options(backtrack=True) if is_refusing else candidate
    return replace(candidate, name="banned", bans_words=bool(words.column))


def retried(trials: Trials, plain: Outcomes) -> Outcomes:
    """In each row, the first of some draws that is free of the habit. The plain reply is one."""
    found, candidate = dict(plain), trials.evaluation.plain
    if candidate.settings.greedy or candidate.settings.temperature == 0:
        candidate = candidate.without("temperature").with_options(greedy=False)
    for draw in range(1, _DRAWS):
        rows = [row for row, outcome in found.items() if outcome.get("marked")]
        again = replace(candidate, name=f"{RETRIED} {draw}", draw=draw)
        for row, outcome in trials.outcomes([again], rows, again.name)[0].items():
            found[row] = outcome | {"length": outcome["length"] + found[row]["length"]}
    return found


def from_file(name: str, program: Program, ours: Candidate) -> Candidate:
    """It samples as our program does, and for as long, unless its own header says how."""
    check_program(program)
    if program.header.model not in (None, ours.program.header.model):
        warn(f"{name} names the model {program.header.model}, but runs on the program's")
    header, theirs = ours.program.header.options, program.header.options
    groups = [] if ours.is_scoring else [SAMPLING, CONSTRAINTS, ("max_tokens",), ("stop",)]
    unset = [each for group in groups if theirs.keys().isdisjoint(group) for each in group]
    options = {each: header[each] for each in unset if each in header}
    options |= {each: value for each, value in ours.options.items() if each not in BAN_OPTIONS}
    params = {key: value for key, value in ours.params.items() if key in program.parameters}
    program = replace(program, header=replace(program.header, labels=(), classifier=None))
    try:
        rival = Candidate.of(program, params, options, ours.reading._replace(column={}), name)
    except OptionError as error:
        raise OptionError(f"{name}: {error.message}", hint=error.hint) from None
    return replace(rival, reading=ours.reading)


def few_shot(plain: Candidate, run: Run, rows: Sequence[int], gold: Gold, count: int) -> Candidate:
    """The plain prompt after some rows with their answers, as many different ones as can be."""
    uses: Counter[str] = Counter()
    pool: list[tuple[int, int, Inputs, str]] = []
    for row in heapq.nsmallest(count * _SHOT_POOL, rows, key=lambda row: row_seed(run.seed, row)):
        inputs = plain.reader.read(cells := run.rows[row])
        uses[answer := _spelled(gold.of(cells, inputs.labels), inputs.labels)] += 1
        pool.append((uses[answer], len(pool), inputs, answer))
    chosen = sorted(sorted(pool)[:count], key=lambda each: each[1])
    shots = [part for *_, inputs, answer in chosen for part in _shot(plain, inputs, answer)]

    directives, parts = split_directives(plain.program.loads[0])
    if has_roles(tuple(shots)) and parts and not has_roles(parts):
        parts = (Role("user"), *parts)
    turns = (i for i, part in enumerate(parts) if isinstance(part, Role) and part.name != "system")
    place = next(turns, len(parts)) if has_roles(parts) else 0
    if plain.reader.placeholder.messages:  # with turns of its own, it must say where a row's goes
        parts = (*parts, Role("user"), INPUT)
    load = (*directives, *parts[:place], *shots, *parts[place:])
    return replace(plain, name=f"{count}-shot", program=replace(plain.program, loads=(load,)))


def _spelled(gold: object, labels: Sequence[str]) -> str:
    """The first right answer, as its label is."""
    text = str(gold[0] if isinstance(gold, list) else gold)
    return next((each for each in labels if folded(each) == folded(text)), text)


def _shot(plain: Candidate, inputs: Inputs, answer: str) -> list[Part]:
    messages, (answer,) = plain.prompt(inputs), plain.spaced([answer], inputs)
    if not (messages[0].role or plain.settings.chat):
        return [f"{messages[0].text}{answer}\n\n"]
    parts: list[Part] = []
    for message in messages:
        if message.role != "system":
            parts += [Role(message.role or "user"), message.text]
    if messages[-1].role == "assistant":
        return [*parts[:-1], messages[-1].text + answer]
    return [*parts, Role("assistant"), answer]


def command_for(rival: Candidate, model: str, *flags: str) -> str:
    """It holds the prompt itself, since `--save` may replace the program's file."""
    load, reading = rival.program.loads[0], rival.reading
    defaults = dict(rival.reader.defaults)
    names = [name for name in rival.program.parameters if name != INPUT.name or not rival.is_chat]
    if reading.system_file:
        names = [name for name in names if name != "system"]
        flags = ("--system", reading.system_file, *flags)
    is_chat = rival.is_chat and not rival.is_scoring and set(names) <= defaults.keys()
    names += [INPUT.name] * (not is_chat and rival.is_chat and INPUT in load)
    words = ["boolang", "chat" if is_chat else "run", "-e", source_of(load, before_role="")]
    words += ["--model", model, *["--chat"] * (rival.settings.chat and not is_chat)]
    for name in names:
        words += ["--set", f"{name}={defaults.get(name, 'TEXT')}"]
    return shlex.join([*words, *flags])
