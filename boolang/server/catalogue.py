"""The models that a request can name, and the limits that a request's program is held to."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

from ..bytecode.conversation import BLANK
from ..bytecode.program import Program
from ..bytecode.request import Request, check_bound
from ..common.display import excerpt, listed
from ..common.errors import BoolangError, BoolangWarning, ModelError, OptionError
from ..common.terms import NAME, Param, Role
from ..compiler import Compiled, compile_source
from ..vm import VM, engine_of
from .limits import MAX_VARIANT_MESSAGES, Limits, check, check_sources
from .refusals import Refusal

MODEL, JUDGE = "model", "judge"
_SETTING = re.compile(rf"[:,] ?({NAME.pattern})=")


class ServedModel(NamedTuple):
    """What a request's `model` names."""

    name: str
    program: Program
    params: Mapping[str, str]


@dataclass(frozen=True)
class Catalogue:
    """Everything that a request can name. Nothing is loaded or read on its behalf."""

    model: str
    files: Mapping[str, Program]
    limits: Limits
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The names that the server bound, each a "model" or a "judge"."""
    params: Mapping[str, str] = field(default_factory=dict)
    """From --set, for whichever files have them."""
    model_options: Mapping[str, Any] = field(default_factory=dict)
    """Those that the model asks for, below a header's and a request's."""
    reasons: bool = False
    """Whether the model may reason before it answers a chat."""
    bound: Mapping[str, str] = field(default_factory=dict)
    """The model behind each alias, as a client may know it."""
    run_flags: Mapping[str, str] = field(default_factory=dict)
    """What `boolang run` needs to load these models, where a header cannot say it.

    Each is under the alias that it is for, or "" for the main model.
    """

    @property
    def names(self) -> list[str]:
        return [*self.files, self.model]

    def default(self, is_source: bool) -> str:
        """The name for a request that gives none. Source is a program itself, so needs no file."""
        if is_source or not self.files:
            return self.model
        if len(self.files) > 1:
            message = f"model is required, since this server offers {listed(self.names)}"
            raise Refusal(message, "model")
        return next(iter(self.files))

    def find(self, asked: str) -> ServedModel:
        """The name may carry parameters, as in `pirate:strength=2,mood=grim`."""
        name, *settings = [asked] if asked in self.names else _SETTING.split(asked)
        if name not in self.names:
            message = f"this server offers {listed(self.names)}, and no model {excerpt(asked)}"
            raise Refusal(message, "model", 404, "model_not_found")
        program = self.files.get(name, BLANK)
        params = {key: self.params[key] for key in program.parameters if key in self.params}
        params.update(zip(settings[::2], settings[1::2], strict=True))
        return ServedModel(name, program, params)

    def compile(self, source: str, name: str, is_file: bool = False) -> Compiled:
        """A client's source, whose header is held to the same limits as its fields."""
        check_sources([source])
        compiled = compile_source(
            source, max_variants=self.limits.max_variants, name=name, is_file=is_file
        )
        header = compiled.program.header
        if header.model not in (None, self.model):
            raise OptionError(
                f"the header asks for the model {excerpt(header.model)}, "
                f"and this server runs {self.model}",
                hint="remove the header's model line",
            )
        self._check_aliases(compiled.program)
        self.limits.check_options(header.options)
        if not header.models.items() <= self.bound.items():
            message = "the header's [models] has no effect: the server binds the names"
            compiled.warnings.append(BoolangWarning(message))
        return compiled

    def compile_joined(self, source: str) -> Program:
        """Source that is made of parts which `compile` has passed."""
        return compile_source(source, max_variants=self.limits.max_variants).program

    def check_size(self, requests: Sequence[Request]) -> None:
        limits = self.limits
        variants = max(len(request.program.loads) for request in requests)
        check(variants, limits.max_variants, "variants", "--max-variants")
        parts = (part for request in requests for load in request.program.loads for part in load)
        messages = sum(isinstance(part, Role) for part in parts)
        check(messages, MAX_VARIANT_MESSAGES, "messages in all variants")
        characters = sum(map(_characters, requests))
        check(characters, limits.max_body_bytes, "characters in all variants", "--max-body-bytes")

    def _check_aliases(self, program: Program) -> None:
        check_bound(program, self.aliases, trusts_header=False)
        for name, kind in kinds_in(program).items():
            if kind != self.aliases[name]:
                raise OptionError(f"{name} is used as a {kind}, and is a {self.aliases[name]} here")


def _characters(request: Request) -> int:
    """The size of all variants with their values filled in, found without filling them."""
    values, loads = {**request.program.header.params, **request.params}, request.program.loads

    def size(part: object) -> int:
        if isinstance(part, Param):
            return len(str(values.get(part.name, "")))
        return len(str(part)) + (len(part.details or "") if isinstance(part, Role) else 0)

    given_to_each = len(str(request.options.template_args or ""))
    return sum(map(size, chain.from_iterable(loads))) + given_to_each * len(loads)


def load_aliases(vm: VM, names: Collection[str], files: Iterable[Program]) -> dict[str, str]:
    """Each name's kind. Where no file uses a name, it is what its model loads as."""
    engine_of(vm).trusts_headers = False
    kinds = {name: kind for file in files for name, kind in kinds_in(file).items()}
    return {name: _load(vm, name, kinds.get(name)) for name in names}


def kinds_in(program: Program) -> dict[str, str]:
    return dict.fromkeys(program.model_names, MODEL) | dict.fromkeys(program.judge_names, JUDGE)


def _load(vm: VM, name: str, known: str | None) -> str:
    uses = {JUDGE: rf"&\[judge {name} any]", MODEL: rf"\[model {name}]"}
    reasons = {}
    for kind in [known] if known else uses:
        try:
            engine_of(vm).load(compile_source(uses[kind]).program)
            return kind
        except BoolangError as error:
            if known:
                raise
            reasons[kind] = error
    raise ModelError(
        f"{name} cannot be used as a model: {reasons[MODEL].message}",
        hint=f"nor as a judge: {reasons[JUDGE].message}",
    )
