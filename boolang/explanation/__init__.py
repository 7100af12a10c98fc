"""One sample, with what the operators did at each token."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from ..common.display import excerpt, to_json
from ..common.options import flag_name
from .characters import labels
from .outline import Join, Outline
from .page import render
from .records import OpRecord, Shift, TakenBack, TokenRecord
from .sentence import ending, sentence
from .table import Column, columns

__all__ = ["Explanation", "OpRecord", "Shift", "TakenBack", "TokenRecord"]

_MOST_LISTED = 20  # entries of an option, such as the bans of a file
_LONGEST_SHORT_VARIANT = 60  # characters; the page's list may cut a longer one


@dataclass(frozen=True)
class Explanation(Sequence[TokenRecord]):
    """One sample's records, a token each. A notebook shows it as a page."""

    variants: list[str]
    ops: list[str]
    records: list[TokenRecord]
    pieces: list[str]
    """The text that each token added."""
    finish_reason: str
    reasoning: str | None
    directives: list[str]
    """Each variant's, as they are written."""
    source: str | None
    """None for a program that was loaded as bytecode."""
    model: str
    models: Mapping[str, str]
    """What each name in a directive stood for."""
    params: Mapping[str, str]
    options: Mapping[str, Any]
    """Those that repeat the sample, with the seed that was drawn if none was given."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def sentences(self) -> list[str]:
        """For each token, what raised or lowered it, and by how much."""
        outline = self._outline()
        return [sentence(outline, *each) for each in zip(self, labels(self), strict=True)]

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> TokenRecord: ...
    @overload
    def __getitem__(self, index: slice) -> list[TokenRecord]: ...
    def __getitem__(self, index: int | slice) -> TokenRecord | list[TokenRecord]:
        return self.records[index]

    def to_html(self) -> str:
        """A page that needs no other file."""
        return self._render(whole_page=True)

    def _repr_html_(self) -> str:
        return self._render(whole_page=False)

    @property
    def _answer(self) -> list[TokenRecord]:
        return [record for record in self if not record.is_reasoning]

    def _columns(self) -> list[Column]:
        return columns(self._answer, labels(self._answer))

    def _outline(self) -> Outline:
        ops = self._answer[0].ops if self._answer else []
        joins = [Join(op.left, op.symbol, op.right) for op in ops]
        return Outline(self.variants, self.directives, joins)

    def _settings(self) -> Iterator[tuple[str, str]]:
        yield "model", self.model
        yield from ((f"with {name}", model) for name, model in self.models.items())
        for name, value in self.options.items():
            rest = len(value) - _MOST_LISTED if isinstance(value, list | tuple) else 0
            text = f"{to_json(value[:_MOST_LISTED])} and {rest:,} more" if rest > 0 else None
            yield flag_name(name), text or to_json(value)
        yield from ((f"\\({name})", excerpt(value)) for name, value in self.params.items())

    def _render(self, whole_page: bool) -> str:
        is_cut = any(len(variant) > _LONGEST_SHORT_VARIANT for variant in self.variants)
        return render(
            self._outline(),
            list(zip(self.pieces, self.records, strict=False)),
            self.source,
            whole_page=whole_page,
            ops=self.ops,
            about_plain="the plain prompt is what stands outside the braces"
            if any(record.plain != record.variants[0] for record in self)
            else "variant 0 is the plain prompt",
            settings=self._settings(),
            whole_variants=self.variants if is_cut else [],
            reasoning=self.reasoning,
            ending=ending(self.finish_reason, self.options),
            columns=self._columns(),
            changes=[record.change for record in self._answer],
        )
