"""What `fill`, `rewrite` and `senses` share."""

from typing import TYPE_CHECKING

from ..bytecode.program import Program
from ..masked.settings import DEFAULT_MASKED_MODEL
from .common import ModelChoice, loading, model_options_with

if TYPE_CHECKING:
    from ..masked.reader import MaskReader

masked_model_options = model_options_with(
    f"A Hugging Face name or a folder.  [default: {DEFAULT_MASKED_MODEL}]"
)


def load_reader(choice: ModelChoice, program: Program, predicts: bool = True) -> "MaskReader":
    from ..masked.model import reader_for

    with loading(name := choice.name(program, DEFAULT_MASKED_MODEL)):
        return reader_for(
            program,
            name,
            predicts,
            device=choice.device,
            dtype=choice.dtype,
            trust_remote_code=choice.trust_remote_code,
        )
