"""Scaling a matrix's columns before it is rounded to int4, to suit the inputs that it gets.

Rotation gives every column the same error, which a large input then magnifies. So weights move
into the columns of large inputs, and those inputs shrink by as much (as in AWQ, by Lin et al.,
2024). The inputs' sizes come from one pass over a text, as varied as so short a one can be.
"""

from torch import Tensor

TEXT = """\
The ferry was late again, so Marta bought two coffees and waited under the clock. "You don't have \
to come," her brother had said, but she knew that he hadn't meant it.

User: Can you explain why the sky is blue? Keep it short, please!
Assistant: Sure. Air scatters short wavelengths far more than long ones, so blue light reaches you \
from every direction.

## Results
1. **Revenue** rose 12.5% to $3,480 million in 2019, according to the Ministry of Finance.
2. If 3x + 7 = 22, then x = (22 - 7) / 3 = 5.

```python
def count_words(path: str) -> dict:
    with open(path) as file:
        return {"total": len(file.read().split()), "error": None}
```

Le musée ferme à dix-huit heures. ¿Dónde está la estación? Morgen regnet es. 今天天气很好。

Patients who received the drug had fewer infections, although the court later ruled that the trial \
was unlawful. I'm sorry, but I think we should melt the butter first.
"""

# Added to mean squares, as shares of the usual column's, since another text has other inputs.
_LEAST_WEIGHT, _LEAST_INPUT = 0.01, 0.05
_FEW_ROWS = 8  # of inputs, which say as much as knowing nothing does


def balance(column_squares: Tensor, inputs: Tensor | None) -> Tensor:
    """What to divide the columns by, and multiply the inputs by, for the least squared error."""
    ratio = _relative(column_squares) + _LEAST_WEIGHT
    if inputs is not None and inputs.numel():
        # Each row counts alike, or the first token's huge values would be all that counted.
        rows = _relative(inputs.reshape(-1, len(ratio)).square())
        ratio /= rows.nanmean(0).nan_to_num(1) + _LEAST_INPUT + _FEW_ROWS / len(rows)
    return ratio**0.25


def _relative(squares: Tensor) -> Tensor:
    return squares / squares.mean(-1, keepdim=True).clamp(min=1e-30)
