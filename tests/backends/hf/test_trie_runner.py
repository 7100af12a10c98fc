"""What the trie path promises beyond the backend contract."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from boolang import Row, TransformersBackend

from ...models import byte_tokenizer, tiny_model, uncached_logprobs

FAMILIES = ["llama", "stablelm"]  # one with a forward pass of ours, and one with its own


@pytest.mark.parametrize("family", FAMILIES)
def test_last_positions_equal_separate_passes(family, cpu_code):
    model = tiny_model(family)
    path = TransformersBackend(model, byte_tokenizer())
    rows, counts = [Row((1, 2, 3), [4, 5, 6]), Row((1, 2), [3, 9]), Row((7,), [])], [4, 2, 1]
    ends = [(rows[0], 3), (rows[0], 4), (rows[0], 5), (rows[0], 6), (rows[1], 3), (rows[1], 4)]
    expected = [uncached_logprobs(model, row.tokens[:end]) for row, end in [*ends, (rows[2], 1)]]
    for _ in ("new", "cached"):
        with torch.inference_mode():
            got = path.last_logits(rows, counts).log_softmax(-1)
        assert_close(got, torch.stack(expected), atol=1e-4, rtol=0)


def test_long_rows_that_share_little_attend_apart_and_equal_separate_passes(monkeypatch):
    model = tiny_model("stablelm", max_position_embeddings=512)
    backend = TransformersBackend(model, byte_tokenizer())
    rows = [Row((1, first, *[5, 6, 7] * 100), []) for first in (2, 3)]
    backend.logits(rows)
    widths, attend = [], functional.scaled_dot_product_attention

    def noting(query, keys, *rest, **more):
        widths.append(keys.shape[2])
        return attend(query, keys, *rest, **more)

    for row in rows:
        row.output.extend(range(20, 32))
    expected = torch.stack([uncached_logprobs(model, row.tokens) for row in rows])
    monkeypatch.setattr(functional, "scaled_dot_product_attention", noting)
    assert_close(backend.logits(rows).log_softmax(-1), expected, atol=1e-4, rtol=0)
    assert max(widths) < 2 * 300


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("others", [2, 12])
def test_nan_stays_in_its_own_row(family, others, cpu_code):
    model = tiny_model(family, tie_word_embeddings=False)
    healthy = tiny_model(family, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[99] = torch.nan
    backend = TransformersBackend(model, byte_tokenizer(), cache_tokens=0)

    def check(rows):
        for row, logits in zip(rows, backend.logits(rows), strict=True):
            if 99 in row.tokens:
                assert logits.isnan().all()
            else:
                expected = uncached_logprobs(healthy, row.tokens)
                assert_close(logits.log_softmax(-1), expected, atol=1e-4, rtol=0)

    rows = [Row((1, 2), []), Row((1, 2, 99, 4), []), *(Row((1, 10 + i), []) for i in range(others))]
    for token in (5, 6):
        check(rows)
        for row in rows:
            row.output.append(token)
    backend.release([rows.pop(1)])
    check(rows)
    check([*rows, Row((8, 7, 6, 5, 4, 3), [])])  # in the slots that held NaN
