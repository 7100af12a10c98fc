"""A compiled program, and the ways in and out of it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ..common.display import listed
from ..common.errors import BoolangWarning, OptionError, did_you_mean
from ..common.header import Header
from ..common.limits import MAX_VARIANTS, check_text_size
from ..common.options import BANS
from ..common.terms import DEFAULT_DIALECT, Judge, Last, Param, Role, UseModel
from . import boolc
from .binding import (
    Binding,
    Params,
    fill_directives,
    fill_loads,
    parameter_values,
    variant_text,
)
from .instructions import Combine, Load, has_roles, load_size, split_directives
from .listing import format_listing
from .steps import resolve_steps
from .verifier import verify, verify_plain


@dataclass(frozen=True, repr=False)
class Program:
    """Bytecode, independent of any model. Variant i is loaded into register i."""

    loads: tuple[Load, ...]
    combines: tuple[Combine, ...]
    header: Header = field(default_factory=Header, hash=False)
    source: str | None = field(default=None, compare=False)  # if it was compiled from text
    plain_load: Load | None = None
    """With `[tuned]`: what stands outside the source's braces."""

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        """The names of the program's parameters: those in its variants, then those in its ops."""
        parts = [p.count if isinstance(p, Last) else p for load in self.loads for p in load]
        weights = [weight for combine in self.combines for weight in combine.weights]
        return tuple(dict.fromkeys(p.name for p in [*parts, *weights] if isinstance(p, Param)))

    @cached_property
    def model_names(self) -> tuple[str, ...]:
        """The names that its `\\[model]` directives use."""
        return self._names_in(UseModel)

    @cached_property
    def judge_names(self) -> tuple[str, ...]:
        """The names that its `\\[judge]` directives use."""
        return self._names_in(Judge)

    def _names_in(self, kind: type[UseModel] | type[Judge]) -> tuple[str, ...]:
        parts = (part for load in self.loads for part in load)
        return tuple(dict.fromkeys(part.name for part in parts if isinstance(part, kind)))

    def variants(self, params: Params | None = None) -> list[str]:
        """The text of each variant, in register order."""
        names = dict.fromkeys(p.name for load in self.loads for p in load if isinstance(p, Param))
        values = parameter_values(list(names), {**self.header.params, **(params or {})})
        return [variant_text(variant) for variant in fill_loads(self.loads, values)]

    def first_variant(self) -> "Program":
        """Variant 0 alone, with the same header."""
        return self._alone(self.loads[0], self.header)

    def plain(self) -> "Program":
        """The plain prompt: the user's own if `tune` wrote this, and otherwise variant 0."""
        options = self.header.options
        kept = {name: options[name] for name in options if name not in self.steering_options}
        header = replace(self.header, options=kept, tuned=None)
        if self.plain_load == ():  # it adds nothing to a conversation, not even an empty message
            return Program(((),), (), header)
        return self._alone(self.plain_load or self.loads[0], header)

    @property
    def steering_options(self) -> tuple[str, ...]:
        """The options that the plain prompt goes without, whoever gives them."""
        return (*BANS, "backtrack", "cutoff") if self.header.is_suggested else ()

    def _alone(self, load: Load, header: Header) -> "Program":
        directives, parts = split_directives(load)
        if not has_roles(parts) and any(map(has_roles, self.loads)):
            parts = (Role("user"), *parts)
        return Program((directives + parts,), (), header)

    def disassemble(self) -> str:
        return format_listing(self.loads, self.combines, self.header)

    def dumps(self) -> str:
        return boolc.encode(self.loads, self.combines, self.header, self.plain_load)

    def __repr__(self) -> str:
        return f"<Program of {len(self.loads)} variants>"


def check_program(program: object) -> None:
    if not isinstance(program, Program):
        hint = "compile source first: boolang.compile(source)"
        raise OptionError(f"expected a Program, not {type(program).__name__}", hint=hint)


def bind(program: Program, params: Params | None = None, balance: bool | None = False) -> Binding:
    if balance and program.header.dialect not in (None, DEFAULT_DIALECT):
        message = f"balance is not for the {program.header.dialect} dialect"
        raise OptionError(message, hint="each of its ops already normalises its result")
    values = parameter_values(program.parameters, {**program.header.params, **(params or {})})
    steps = resolve_steps(program.combines, values, bool(balance))
    return Binding(fill_loads(program.loads, values), steps, fill_directives(program.loads, values))


def unused_parameters(program: Program, params: Params | None) -> list[BoolangWarning]:
    unused = [str(name) for name in params or () if name not in program.parameters]
    if not unused:
        return []
    message = f"the program does not use the parameter{'s' * (len(unused) > 1)} {listed(unused)}"
    return [BoolangWarning(message, hint=did_you_mean(unused[0], program.parameters))]


def loads(data: str | bytes, max_variants: int = MAX_VARIANTS) -> Program:
    """The program that `Program.dumps` wrote, verified."""
    variants, combines, header, plain = boolc.decode(data, max_variants)
    check_text_size(sum(map(load_size, variants)))
    verify(variants, combines, header)
    if plain is not None:
        verify_plain(plain, variants[0], header)
    return Program(variants, combines, header, plain_load=plain)
