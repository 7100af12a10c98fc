"""Checks that loaded bytecode is something that the compiler could have written."""

from collections.abc import Sequence

from ..common.header import Header
from ..common.limits import check_model_count, check_text_size
from ..common.terms import DEFAULT_DIALECT, DIALECTS, Judge, Op, Param, Role, UseModel
from .boolc import damaged
from .instructions import Combine, Load, has_roles, load_size, misplaced_judge, split_directives

_CONTRASTS = (Op.NOT, Op.DIVIDE, Op.AUTO)


def verify(loads: Sequence[Load], combines: Sequence[Combine], header: Header) -> None:
    dialect = header.dialect or DEFAULT_DIALECT
    _verify_combines(combines, len(loads), dialect)
    names: dict[str, type] = {}
    for register, load in enumerate(loads):
        directives, parts = split_directives(load)
        if has_roles(parts) and not isinstance(parts[0], Role):
            raise damaged(f"variant {register} has text before its first role")
        if len(directives) + len(parts) < len(load):
            raise damaged(f"variant {register} has two directives of one kind")
        if directives and dialect != DEFAULT_DIALECT:
            raise damaged(f"variant {register} has a directive, which the {dialect} dialect lacks")
        for named in (part for part in directives if isinstance(part, UseModel | Judge)):
            if names.setdefault(named.name, type(named)) is not type(named):
                raise damaged(f"{named.name:.60} names both a model and a judge")
    check_model_count(len(names))
    if misplaced_judge(loads, combines):
        raise damaged("a judge is not the right side of &")


def verify_plain(plain: Load, first: Load, header: Header) -> None:
    """It is the first variant with groups deleted, so it needs no other values."""
    if header.tuned is None:
        raise damaged("it has a plain prompt, and no [tuned] table")
    verify([plain], (), header)
    holes = {part for part in plain if isinstance(part, Param)}
    if not holes <= set(first):
        raise damaged("its plain prompt has a parameter that the first variant lacks")
    check_text_size(load_size(plain))


def _verify_combines(combines: Sequence[Combine], registers: int, dialect: str) -> None:
    is_core = dialect == DEFAULT_DIALECT
    allowed = {*DIALECTS[dialect].values(), *([Op.MIX, *_CONTRASTS] if is_core else [])}
    live = set(range(registers))
    mixed: set[int] = set()  # registers that hold a MIX's weight, which only a NOT may use
    for index, (op, left, right, left_weight, right_weight) in enumerate(combines):
        if left == right or not {left, right} <= live:
            raise damaged(f"op {index} reads a register that is missing or already consumed")
        if op not in allowed:
            raise damaged(f"op {index} is not in the {dialect} dialect")
        if (left_weight != 1 and op in _CONTRASTS) or (
            (op is Op.AUTO or not is_core) and {left_weight, right_weight} != {1}
        ):
            raise damaged(f"op {index} has a weight where none is allowed")
        if (left in mixed and (op is not Op.MIX or left_weight != 1)) or (
            right in mixed and (op is not Op.NOT or right_weight != 1)
        ):
            raise damaged(f"op {index} misuses a mix of negatives")
        live.remove(right)
        if op is Op.MIX:
            mixed.add(left)
    if live != {0} or 0 in mixed:
        raise damaged("the ops do not leave one result in register 0")
