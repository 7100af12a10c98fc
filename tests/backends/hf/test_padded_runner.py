"""What the paths beside the trie compute, keep and hold apart."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boolang
from boolang import Row, TransformersBackend, compile
from boolang.backends.hf import caches

from ...models import byte_tokenizer
from .families import assert_equals_separate_passes, build

TEXT = tuple(random.Random(0).choices(range(32, 127), k=3000))


def watched(name, cache_tokens=None, **changes):
    """A model, its backend, and the shape of the tokens of each pass that the backend runs."""
    model, passes = build(name, **changes), []
    backend = TransformersBackend(model, byte_tokenizer(), cache_tokens=cache_tokens)

    def note(module, positional, named):
        passes.append(named.get("decoder_input_ids", named.get("input_ids")).shape)

    backend._model.register_forward_pre_hook(note, with_kwargs=True)
    return model, backend, passes


def fed(passes):
    tokens = sum(map(math.prod, passes))
    passes.clear()
    return tokens


@pytest.mark.parametrize("name", ["qwen3_5_text", "gptj", "mamba", "t5", "openai-gpt"])
def test_a_score_is_one_pass(name):
    _, backend, passes = watched(name)
    boolang.VM(backend).score(compile("abc"), ["a continuation"])
    assert len(passes) == 1


@pytest.mark.parametrize("name", ["lfm2", "gptj", "llama4_text unlisted"])
def test_continuations_share_the_reading_of_their_prompt(name):
    _, backend, passes = watched(name)
    continuations = [letter * length for letter in "abc" for length in (1, 2, 3)]
    boolang.VM(backend).score(
        compile("\\(text)"), continuations, {"text": bytes(TEXT[:200]).decode()}
    )
    assert len(passes) <= 3
    assert fed(passes) <= 201 + 9 * 3


@pytest.mark.parametrize("name", ["lfm2", "gptj"])
@pytest.mark.parametrize("history", ["as written", "without the reply's opening", "unsteered"])
def test_a_turn_costs_no_more_as_the_conversation_grows(name, history):
    model, backend, passes = watched(name, max_position_embeddings=2048)
    systems, past, opening, costs = [TEXT[-5:], TEXT[-20:-8]], (), (1, 2, 3), []
    for turn in range(8):
        message, reply = TEXT[100 * turn :][:60], list(TEXT[100 * turn + 60 :][:10])
        steering = [(9,), (8, 8)] if history == "unsteered" else [(), ()]
        pairs = zip(systems, steering, strict=True)
        rows = [Row((*system, *past, *steer, *message, *opening), []) for system, steer in pairs]
        backend.logits(rows)
        costs.append(fed(passes))
        for token in reply:
            for row in rows:
                row.output.append(token)
            backend.logits(rows)
        assert len(passes) == len(reply)  # the variants go on in one batch
        assert_equals_separate_passes(backend, model, rows, [1, 1])
        backend.release(rows)
        passes.clear()
        past += (*message, *(opening if history == "as written" else ()), *reply)
    new, turn = len(message) + len(opening), len(message) + len(reply) + 2
    again = {"as written": 0, "without the reply's opening": 16 + len(reply), "unsteered": 2 * turn}
    assert max(costs[3:]) <= 2 * (new + again[history])


@pytest.mark.parametrize("name", ["mamba", "jamba"])
def test_a_cache_that_takes_a_token_at_a_time_steps_through_a_short_turn(name):
    model, backend, passes = watched(name)

    def cost(length):
        rows = [Row((*system, *TEXT[:length]), []) for system in ((1,), (2, 3))]
        assert_equals_separate_passes(backend, model, rows, [1, 1])
        backend.release(rows)
        return fed(passes)

    cost(90)
    assert cost(95) == 2 * 5
    assert cost(140) >= 2 * 140  # one pass over all is quicker than 45 steps


def test_a_long_prompt_that_is_read_in_chunks_is_read_once():
    _, backend, passes = watched("lfm2", max_position_embeddings=2048)
    vm, text = boolang.VM(backend), bytes(TEXT[:1500]).decode()
    vm.generate(compile("\\(text)"), {"text": text}, max_tokens=1)
    assert max(width for _, width in passes) <= 512
    assert fed(passes) <= 1510
    vm.generate(compile("\\(text) and more"), {"text": text}, max_tokens=1)
    assert fed(passes) <= 30


def test_rows_join_and_sit_out_without_being_computed_again():
    model, backend, passes = watched("bloom")
    rows = []
    for step in range(12):
        rows += [Row((step, 1, 2), [])] * (step < 6)
        taking_part = [row for index, row in enumerate(rows) if step > 9 or (index - step) % 3 != 1]
        backend.logits(taking_part)
        assert fed(passes) == len(taking_part) + 2 * (step < 6)
        for row in taking_part:
            row.output.append(step)
    assert_equals_separate_passes(backend, model, rows, [1] * len(rows))
    assert len(passes) == 1


@pytest.fixture(scope="module")
def sliding():
    """Recurrent states, and keys and values both whole and in a window."""
    model = build("inkling_text unlisted")
    return model, TransformersBackend(model, byte_tokenizer())


@settings(max_examples=4)
@given(st.randoms(use_true_random=False))
def test_rows_that_come_and_go_at_random(sliding, draw):
    model, backend = sliding
    rows = []
    for _ in range(4):
        rows.append(Row(TEXT[draw.choice([0, 0, 7]) :][: draw.choice([1, 5, 40, 60])], []))
        chosen = draw.sample(rows, draw.randint(1, len(rows)))
        for row in chosen:
            row.output.extend(TEXT[: draw.randint(0, 3)])
        counts = [draw.randint(1, min(2, len(row.output) + 1)) for row in chosen]
        assert_equals_separate_passes(backend, model, chosen, counts)
        if draw.random() < 0.3:
            backend.release([rows.pop(0)])
    backend.release(rows)


@pytest.mark.parametrize("name", ["gptj", "lfm2", "mamba", "t5", "openai-gpt", "phi3 LongRoPE"])
def test_nan_stays_in_its_row(name):
    model = build(name)

    def spoil_token_0(module, inputs, output):
        return output.masked_fill(inputs[0][..., None] == 0, math.nan)

    embedding = (model.get_encoder() if name == "t5" else model).get_input_embeddings()
    embedding.register_forward_hook(spoil_token_0)
    backend = TransformersBackend(model, byte_tokenizer())
    with_nan, others = Row((*TEXT[:60], 0), []), [Row(TEXT[:n], []) for n in (58, 3, 60)]
    for _ in range(2):
        logits = backend.logits([with_nan, *others])
        assert logits.isnan().any(1).tolist() == [True, False, False, False]
        for row in (with_nan, *others):
            row.output.append(7)
    backend.release([with_nan])
    assert_equals_separate_passes(backend, model, [*others, Row(TEXT[:70], [])], [1] * 4)


def kept_bytes(backend):
    store = backend._runner.states
    batches = {state.batch for state in (*store.saved, *store.held.values())}
    return sum(sum(caches.sizes(batch.cache)) for batch in batches)


def test_what_is_kept_stays_within_its_limits():
    def run(backend):
        rows = [Row(TEXT[start:][:100], []) for start in range(40)]
        backend.logits(rows)
        assert kept_bytes(backend) <= backend.footprint(40 * 100, 40)
        backend.release(rows)
        return kept_bytes(backend)

    assert run(watched("lfm2", cache_tokens=0)[1]) == 0
    backend = watched("lfm2")[1]
    backend._runner.reserve(100_000)
    assert 0 < run(backend) <= 2 * 100_000


def test_a_recurrent_state_counts_in_the_footprint():
    _, backend, _ = watched("mamba2")
    backend.logits([Row((1, 2, 3), [])])
    assert backend.footprint(0, 1) > kept_bytes(backend) > 0


def test_an_interrupted_pass_leaves_the_states_as_they_were():
    model, backend, passes = watched("lfm2")
    rows = [Row(TEXT[:9], [])]
    backend.logits(rows)
    rows[0].output.append(5)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = backend._model.model.layers[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        backend.logits(rows)
    hook.remove()
    assert_equals_separate_passes(backend, model, rows, [1])
    assert passes[-1] == torch.Size([1, 1])
