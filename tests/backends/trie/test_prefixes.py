"""Prefix planning, with no model."""

from hypothesis import given
from hypothesis import strategies as st

from boolang import Row
from boolang.backends.trie.prefixes import PrefixTrie, chunked


def computed(plan):
    return sum(len(branch.tokens) for branch in plan.branches)


def test_shared_prefixes_are_computed_once_and_each_step_adds_a_node_a_row():
    trie, output = PrefixTrie(0), []
    rows = [Row(prompt, output) for prompt in [(1, 2, 3), (1, 2, 4), (1, 2), (1, 2, 3)]]
    assert computed(trie.plan(rows)) == 4
    output.append(9)
    assert computed(trie.plan(rows)) == 3


def test_released_prefixes_are_reused_within_a_bound():
    trie, document = PrefixTrie(100), tuple(range(80))
    for question in range(1000, 1500):
        row = Row((*document, question), [])
        assert computed(trie.plan([row])) == (81 if question == 1000 else 1)
        trie.release([row])
    assert trie.slot_count <= 100 + len(document) + 2  # the idle limit, and one running row


def ask(trie, tokens):
    row = Row(tuple(tokens), [])
    count = computed(trie.plan([row]))
    trie.release([row])
    return count


def test_a_conversation_past_the_limit_costs_its_new_tokens_even_when_read_in_chunks():
    trie, conversation = PrefixTrie(100), list(range(2000))
    ask(trie, conversation)
    ask(trie, range(5000, 5010))  # another caller takes only the slots that it needs
    assert trie.cached_length(conversation) == 1990
    assert [ask(trie, conversation[:end]) for end in (512, 1024, 1536)] == [1, 1, 1]
    assert ask(trie, [*conversation, 7, 8]) == 12


def test_a_sliding_window_does_not_flush_a_long_prefix():
    trie, document = PrefixTrie(1000), range(10_000, 10_800)
    ask(trie, document)
    for start in range(1, 2000):
        ask(trie, [0, *range(start, start + 8)])
    assert ask(trie, document) == 1
    assert trie.slot_count <= 1000 + 3 * 9


def test_last_positions_are_computed_once_whether_cached_or_new():
    trie = PrefixTrie(100)
    ask(trie, [1, 2, 3, 4, 5])
    plan = trie.plan([Row((1, 2), [3, 4]), Row((1, 2), [3, 4, 5, 6])], [1, 5])
    assert sorted(token for branch in plan.branches for token in branch.tokens) == [2, 3, 4, 5, 6]
    assert plan.reads == [3, 1, 2, 3, 4, 5]


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=5)


@given(
    st.lists(st.tuples(st.lists(TOKENS, max_size=3), st.integers(0, 2), TOKENS)), st.integers(0, 16)
)
def test_every_token_sees_exactly_its_own_prefix(script, idle_limit):
    trie, cache, rows = PrefixTrie(idle_limit), {}, []
    for prompts, leaving, next_tokens in script:
        trie.release(rows[:leaving])
        rows = rows[leaving:] + [Row(tuple(prompt), []) for prompt in prompts]
        counts = [min(len(row.output) + 1, 1 + (i + leaving) % 3) for i, row in enumerate(rows)]
        plan, fresh = trie.plan(rows, counts), {}
        for chunk in chunked(plan.branches, 3):
            assert sum(len(branch.tokens) for branch in chunk) <= 3
            for tokens, path in chunk:
                for depth, token in enumerate(tokens, len(path) - len(tokens)):
                    prefix = [cache[slot][-1] for slot in path[:depth]]
                    cache[path[depth]] = fresh[path[depth]] = [*prefix, token]
        assert [fresh[slot] for slot in plan.reads] == [
            row.tokens[: len(row.tokens) - back]
            for row, count in zip(rows, counts, strict=True)
            for back in reversed(range(count))
        ]
        for row, token in zip(rows, next_tokens, strict=False):
            row.output.append(token)


def held_tokens(rows):
    return len({tuple(row.tokens[: end + 1]) for row in rows for end in range(len(row.tokens))})


def run_mix(trie, draw, steps, longest):
    """Rows of every length join, grow, sit out and leave. Gives the most tokens held so far."""
    rows, most_held = [], 0
    for _ in range(steps):
        leaving = [row for row in rows if draw.random() < 0.4]
        trie.release(leaving)
        rows = [row for row in rows if row not in leaving]
        for _ in range(draw.choice([0, 0, 1, 4])):
            tokens = draw.choices(range(draw.choice([2, 999])), k=draw.randint(1, longest))
            rows.append(Row(tuple(tokens), []))
        stepping = [row for row in rows if not row.output or draw.random() < 0.8]
        for row in stepping:
            row.output.append(draw.randrange(3))
        trie.plan(stepping)
        most_held = max(most_held, held_tokens(rows))
        yield most_held


@given(st.randoms(use_true_random=True), st.sampled_from([0, 1, 16, 200]), st.integers(1, 20))
def test_the_cache_keeps_to_its_bound_under_any_mix_of_rows(draw, idle_limit, longest):
    trie = PrefixTrie(idle_limit)
    for most_held in run_mix(trie, draw, 60, longest):
        assert trie.slot_count <= idle_limit + most_held


@given(st.randoms(use_true_random=True), st.sampled_from([1, 16, 200]))
def test_a_long_conversation_gives_up_only_the_slots_that_others_take(draw, idle_limit):
    trie, conversation = PrefixTrie(idle_limit), range(1000, 1600)
    ask(trie, conversation)
    *_, most_held = run_mix(trie, draw, 5, 6)
    assert trie.slot_count == len(conversation) >= most_held
    assert trie.cached_length(conversation) >= len(conversation) - 5 * 4 * (6 + 5)


def test_a_new_row_does_not_evict_what_a_later_row_of_its_step_needs():
    trie, conversation = PrefixTrie(10), tuple(range(600))
    ask(trie, conversation)
    plan = trie.plan([Row(tuple(range(1000, 1050)), []), Row(conversation[:500], [500, 501, 7])])
    assert computed(plan) == 50 + 1
