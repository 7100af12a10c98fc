"""The names by which a program calls its other models. Checking them loads nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from ..common.errors import BoolangWarning, OptionError, did_you_mean
from ..common.terms import Param, Role
from .program import Program


def check_bound(program: Program, given: Collection[str], trusts_header: bool = True) -> None:
    """Refuse a name that is bound neither among those given nor by the program's header."""
    bound = [*given, *(program.header.models if trusts_header else ())]
    for name in (*program.model_names, *program.judge_names):
        if name in bound:
            continue
        remedy = (
            f"give --with {name}=MODEL, a [models] table in the header, or models= in Python"
            if trusts_header
            else f"here only the server can bind one: start it with --with {name}=MODEL"
        )
        message = f"no model is bound to the name {name}"
        raise OptionError(message, hint=did_you_mean(name, bound) or remedy)


if TYPE_CHECKING:
    from ..runtime.generation import GenerationJob
    from ..vm import VM


@dataclass(frozen=True)
class Order:
    """The arguments of one `VM.prepare`, and what the compiler had to say."""

    program: Program
    params: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    warnings: Sequence[BoolangWarning] = ()
    ids: Sequence[int] | None = None
    """A prompt of tokens, which stands in for the program."""
    grammar: str | None = None
    """A constraint in llguidance's Lark, which stands in for the options' own."""
    is_baseline: bool = False
    """It runs only to be compared with another, whose options it shares, so it gives no warning."""

    @property
    def characters(self) -> int:
        """The size of all variants with their values filled in, found without filling them."""
        values = {**self.program.header.params, **self.params}

        def size(part: object) -> int:
            if isinstance(part, Param):
                return len(values.get(part.name, ""))
            return len(str(part)) + (len(part.details or "") if isinstance(part, Role) else 0)

        given_to_each = len(str(self.options.get("template_args") or ""))
        loads = self.program.loads
        return sum(map(size, chain.from_iterable(loads))) + given_to_each * len(loads)

    def prepare(self, vm: "VM") -> "GenerationJob":
        if self.ids is not None:
            return vm._prepare_ids(self.ids, **self.options)
        if self.grammar is not None:
            return vm._prepare_grammar(self.program, self.params, self.grammar, **self.options)
        return vm.prepare(self.program, self.params, **self.options)
