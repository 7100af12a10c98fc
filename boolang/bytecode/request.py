"""One call's program, values and options, checked once. Making one needs no model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..common.display import brief
from ..common.errors import BoolangWarning, OptionError, did_you_mean
from ..common.options import Options, resolve_options
from .binding import Params
from .conversation import Messages, with_messages
from .program import Program, check_program


@dataclass(frozen=True)
class Request:
    program: Program
    params: Params = field(default_factory=dict)
    options: Options = Options()
    given: Collection[str] = ()
    """The options that the caller set. One that has no effect gets a warning."""
    logprobs: int | None = None
    explain: bool = False
    targets: int = 0
    """For baking: each piece keeps this many tokens of the distribution it was drawn from."""
    logits_processors: Sequence[Callable[[Any, Any], Any]] = ()
    token_ids: Sequence[int] | None = None
    """A prompt of tokens, in place of the text of a program of one variant."""
    grammar: str | None = None
    """A constraint in llguidance's Lark, in place of the options' own."""
    forced_texts: Sequence[str] = ()
    """That grammar's own names and markup, which bans leave alone."""
    warnings: Sequence[BoolangWarning] = ()
    """Those found on the way here, which the job passes on."""

    def __post_init__(self) -> None:
        if self.logprobs is not None and (type(self.logprobs) is not int or self.logprobs < 0):
            message = f"logprobs must be a whole number, 0 or more, not {brief(self.logprobs)}"
            raise OptionError(message)

    @classmethod
    def of(
        cls,
        program: Program,
        params: Params | None,
        messages: Messages | None,
        options: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> "Request":
        """With the messages put in, and the options over the header's, over the model's own."""
        check_program(program)
        resolved = resolve_options(defaults or {}, program.header.options, options)
        texts: Params = {}
        if messages is not None:
            program, texts = with_messages(program, messages, params=params)
        given = [name for name, value in options.items() if value is not None]
        return cls(program, {**(params or {}), **texts}, resolved, given, **fields)

    def plain(self) -> "Request":
        """The same call of the program's plain prompt, with only the values that it uses."""
        program = self.program.plain()
        params = {name: value for name, value in self.params.items() if name in program.parameters}
        dropped = self.program.steering_options
        options = replace(self.options, **{name: getattr(Options, name) for name in dropped})
        given = [name for name in self.given if name not in dropped]
        return replace(self, program=program, params=params, options=options, given=given)


def check_bound(program: Program, given: Collection[str], trusts_header: bool = True) -> None:
    """Refuse a model's name that is bound neither among those given nor by the header."""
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
