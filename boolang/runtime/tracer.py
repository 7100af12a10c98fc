"""Makes a token's record by watching the evaluation."""

import math
from collections.abc import Sequence

from torch import Tensor

from ..bytecode.steps import Step
from ..common.terms import Op
from ..explanation import OpRecord, Shift, TokenRecord
from .operators import Prediction, Register
from .policy import Policy
from .prompt import Prompt

_SHIFTS_KEPT = 5
_SMALLEST_SHIFT = 1e-5  # of probability; below this it is rounding


class Tracer:
    """Keeps one step's registers until its token is chosen."""

    def __init__(self, prompt: Prompt, policy: Policy, variants: Sequence[Prediction]) -> None:
        self._prompt, self._policy, self._variants = prompt, policy, variants
        self._seen: list[tuple[Step, Register, Register, Register]] = []

    def observe(self, step: Step, left: Register, right: Register, result: Register) -> None:
        self._seen.append((step, left, right, result))

    def record(
        self, token: int, result: Register, plain: Tensor, allowed: Tensor | None, is_steered: bool
    ) -> TokenRecord:
        """`allowed` is the constraint's mask. A token that is not steered is part of reasoning."""
        tokenizer = self._prompt.tokenizer
        first = self._variants[0]
        assert isinstance(first, Tensor)
        if allowed is not None:
            allowed = allowed[: len(first)].to(first.device)

        def chances(register: Register) -> Tensor:
            """What the sampler would start from."""
            scores = register.rescaled() if self._prompt.options.calibrate else register.logprobs
            scores = scores if allowed is None else scores.where(allowed, -math.inf)
            return scores.softmax(-1).nan_to_num()

        before = after = chances(Register(first, 1.0))
        unsteered = before if plain is first else chances(Register(plain, 1.0))
        seen = self._seen if is_steered else []
        if seen:
            before = chances(self._policy.evaluate(self._variants, negatives=False))
            after = chances(result)
        verdicts = {step.right: right.logprobs for step, _, right, _ in self._seen}

        def alone(register: int, variant: Prediction) -> float:
            if not isinstance(variant, Tensor):
                return math.exp(verdicts[register][token])
            if allowed is None:
                return math.exp(variant[token])
            return float(chances(Register(variant, 1.0))[token])

        def largest(start: Tensor, sign: int) -> list[Shift]:
            top = (sign * (after - start)).topk(min(_SHIFTS_KEPT, len(after)))
            return [
                Shift(i, tokenizer.spell(i), float(start[i]), float(after[i]), spelling(i))
                for i in top.indices[top.values > _SMALLEST_SHIFT].tolist()
            ]

        def spelling(token: int) -> list[int]:
            return list(tokenizer.token_bytes(token))

        return TokenRecord(
            token_id=token,
            token=tokenizer.spell(token),
            probability=_probability(result.logprobs, token),
            before=float(before[token]),
            after=float(after[token]),
            plain=alone(0, plain),
            variants=[alone(*each) for each in enumerate(self._variants)],
            ops=[
                OpRecord(
                    probability=_probability(joined.logprobs, token),
                    shares=_shares(step, left.logprobs[token], right.logprobs[token]),
                    left=step.left,
                    symbol=step.op.symbol,
                    right=step.right,
                    calibrated=float(chances(joined)[token]),
                    mass=_shares(step, left.logprobs, right.logprobs),
                    auto_weight=step.right_weight / (1 - step.right_weight) if step.auto else None,
                )
                for step, left, right, joined in seen
            ],
            raised=largest(before, 1),
            lowered=largest(before, -1),
            gained=largest(unsteered, 1),
            lost=largest(unsteered, -1),
            token_bytes=spelling(token),
            allowed=None if allowed is None else int(allowed.sum()),
            is_reasoning=not is_steered,
        )


def _probability(logprobs: Tensor, token: int) -> float:
    return float(logprobs.softmax(-1)[token].nan_to_num())


def _shares(step: Step, left: Tensor, right: Tensor) -> tuple[float, float] | None:
    """How much of an `|` each side gives, at one token or over all."""
    if step.op not in (Op.OR, Op.PA_OR):
        return None
    logs = [
        math.log(weight) + float(side.logsumexp(-1)) if weight else -math.inf
        for weight, side in ((step.left_weight, left), (step.right_weight, right))
    ]
    if max(logs) == -math.inf:
        return 0.0, 0.0
    a, b = (math.exp(log - max(logs)) for log in logs)
    return a / (a + b), b / (a + b)
