"""The llama.cpp backend against transformers, on tiny random models written as GGUF files."""

import functools
import json
import random

import psutil
import pytest
import torch

import boolang
from boolang import Row
from boolang.backends.gguf import context as gguf_context
from boolang.backends.gguf.model import library
from boolang.testing import check_backend

from ...models import EOS, SEVEN, byte_tokenizer, uncached_logprobs
from ..reference import check_against_passes

pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")

from .files import FAMILIES, WINDOW, twin, write_gguf

TOLERANCE = 2e-2  # llama.cpp's attention is in half precision

every_family = pytest.mark.parametrize("family", FAMILIES)
twin = functools.cache(twin)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    return functools.cache(lambda family: write_gguf(folder / f"{family}.gguf", twin(family)))


@pytest.fixture
def load(files):
    return lambda family="qwen2", **options: boolang.LlamaCppBackend(files(family), **options)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each call that llama.cpp completes."""
    sizes, decode = [], library().llama_decode

    def counted(context, batch):
        status = decode(context, batch)
        sizes.extend([] if status else [batch.n_tokens])
        return status

    monkeypatch.setattr(library(), "llama_decode", counted)
    return sizes


def check(backend, family, rows, sample=None):
    pairs = list(zip(rows, backend.logits(rows), strict=True))
    for row, logits in random.Random(0).sample(pairs, min(len(pairs), sample or len(pairs))):
        expected = uncached_logprobs(twin(family), row.tokens)
        torch.testing.assert_close(logits.log_softmax(-1), expected, atol=TOLERANCE, rtol=0)


def noise(count, seed=0):
    return tuple(random.Random(seed).choices(range(256), k=count))


@every_family
def test_keeps_the_backend_contract(load, family):
    check_against_passes(load(family), twin(family), TOLERANCE)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "mamba"])
def test_a_ban_goes_back_as_it_does_in_transformers(load, family, fed):
    program = boolang.compile("{a prompt that is read once~another}:")
    options = {"greedy": True, "max_tokens": 12, "speculate": False, "ban_regex": "(?s)[a-z].."}
    options["logit_bias"] = dict.fromkeys(range(97, 123), 2)
    explanation = boolang.VM(load(family)).explain(program, **options)
    reference = boolang.TransformersBackend(twin(family), byte_tokenizer())
    assert explanation.text == boolang.VM(reference).generate(program, **options)[0].text
    assert any(record.taken_back for record in explanation)
    reads_of_the_prompt = sum(size > 20 for size in fed)
    assert (reads_of_the_prompt == 1) == (family != "mamba")  # whose state cannot be rewound


def test_keeps_the_contract_against_itself_at_the_default_tolerance(load):
    check_backend(load(), steps=20)


@every_family
@pytest.mark.parametrize("cache_tokens", [0, 4096])
def test_rows_that_come_and_go_at_random(load, family, cache_tokens):
    """Prefixes collide all the time, and sequence ids are scarce."""
    backend, draw, samples = load(family, cache_tokens=cache_tokens), random.Random(1), []
    backend._shard_rows = 8
    stems = [noise(3 * WINDOW, seed) for seed in range(2)]

    def prompt():
        return draw.choice(stems)[: draw.randint(1, 3 * WINDOW)] + (1,) * draw.randint(0, 2)

    for _ in range(30):
        if len(samples) < 6:
            output = draw.choices([1, 2], k=draw.choice([0, 0, 2]))
            samples.append([Row(prompt(), output) for _ in range(draw.randint(1, 4))])
        running = draw.sample(samples, draw.randint(1, len(samples)))
        check(backend, family, [row for rows in running for row in rows], sample=4)
        for rows in running:
            rows[0].output.extend(draw.choices([1, 2], k=draw.choice([0, 1, 1, 1])))
            if draw.random() < 0.25:
                samples.remove(rows)
                backend.release(rows)


@every_family
def test_a_context_grows_without_computing_anything_again(load, fed, family):
    backend, output = load(family), []
    rows = [Row(noise(20) + (i,) + noise(59, i), output) for i in range(25)]
    fed.clear()
    for count in (3, 12, 25):
        check(backend, family, rows[:count], sample=3)
    check(backend, family, rows[:3])
    context = backend._shards[0].context
    assert context.sequences == 32
    assert context.cells > 1500 or family == "mamba"
    if family in ("qwen2", "phi3"):  # the others cannot always go back a token
        assert sum(fed) == 20 + 25 * 60 + (3 + 12 + 3)  # a row that is asked again feeds one


def test_a_prefix_that_has_left_the_window_is_computed_again(load):
    backend, text = load("gemma2"), noise(600)
    for tokens in (text, noise(400, 1)):
        backend.logits([row := Row(tokens, [])])
        backend.release([row])
    row = Row(noise(10, 2), [])
    for _ in range(100):  # wraps round, over the cells of the first text
        backend.logits([row])
        row.output.append(7)
    check(backend, "gemma2", [Row(text[:length], []) for length in (5, 30, 595)])


def test_all_variants_go_in_one_call_with_shared_prefixes(load, fed):
    vm, program = boolang.VM(load()), boolang.compile(SEVEN)
    fed.clear()
    job = vm.prepare(program, max_tokens=4, greedy=True)
    list(vm.run([job]))
    assert fed == [job.prompt_tokens, 7, 7, 7]


def test_scoring_feeds_each_token_once(load, fed):
    vm, program = boolang.VM(load()), boolang.compile("one {a~b}")
    fed.clear()
    vm.score(program, ["x" * 150])
    assert sum(fed) == 5 + 2 + 2 * 149
    assert len(fed) == 3


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_more_rows_than_sequence_ids(load, fed, family):
    backend, output = load(family), []
    limit = library().llama_max_parallel_sequences()
    rows = [Row(noise(10) + divmod(i, 20), output) for i in range(limit + 40)]
    for step in range(3):
        fed.clear()
        check(backend, family, rows, sample=10)
        output.append(step)
    assert fed == [limit, 40]
    backend.release(rows)
    backend.logits(rows[:1])
    assert len(backend._shards) == 1


@pytest.mark.parametrize(("cache_tokens", "expected"), [(4096, 4), (100, 805)])
def test_prefixes_are_kept_between_calls_within_a_bound(load, fed, cache_tokens, expected):
    vm = boolang.VM(load(cache_tokens=cache_tokens))
    for text in ("d" * 800 + " Who?", "Something else"):
        vm.logprobs(boolang.compile(text))
    fed.clear()
    vm.logprobs(boolang.compile("d" * 800 + " How?"))
    assert sum(fed) == expected


def test_an_interrupted_step_leaves_the_backend_right(load, monkeypatch):
    backend, rows = load(), [Row(noise(9), []), Row(noise(5, 1), [])]
    backend.logits(rows[:1])

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(library(), "llama_decode", interrupt)
        backend.logits(rows)
    rows[1].output.append(3)
    check(backend, "qwen2", rows)


@every_family
def test_the_last_positions_of_rows_that_fork_and_go_back(load, fed, family):
    backend, stem = load(family), noise(12)
    first = Row(stem, [*noise(40, 1)])
    calls = [
        {first: 41, Row(stem, [*noise(7, 1)]): 3, Row(stem[:5], [1, 2]): 3},
        {first: 2, Row(stem, [*noise(37, 1), 4, 5]): 3},
    ]
    fed.clear()
    for counts in calls:
        got = backend.last_logits([*counts, first], [*counts.values(), 1]).log_softmax(-1)
        expected = [
            uncached_logprobs(twin(family), row.tokens[: len(row.tokens) - back])
            for row, count in [*counts.items(), (first, 1)]
            for back in reversed(range(count))
        ]
        torch.testing.assert_close(got, torch.stack(expected), atol=TOLERANCE, rtol=0)
    assert backend.caches_prefixes == (family not in ("mamba", "lfm2"))
    if family == "qwen2":
        assert fed == [12 + 40 + 2, 2 + 3]


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_nan_in_one_row_reaches_no_other(tmp_path, family):
    def spoil(writer, tensors):
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
        tensors["token_embd.weight"] = tensors["token_embd.weight"].clone()
        tensors["token_embd.weight"][EOS + 1] = torch.nan

    backend = boolang.LlamaCppBackend(write_gguf(tmp_path / "a.gguf", twin(family), edit=spoil))
    good, bad = Row(noise(100), []), Row((*noise(50), EOS + 1, *noise(50, 1)), [])
    logits = backend.logits([bad, good])
    assert logits[0].isnan().all()
    expected = uncached_logprobs(twin(family), good.tokens)
    torch.testing.assert_close(logits[1].log_softmax(-1), expected, atol=TOLERANCE, rtol=0)
    backend.release([bad])
    good.output.append(1)
    check(backend, family, [good, Row(noise(80, 2), [])])


@every_family
@pytest.mark.parametrize("respelled", [0, 5])
def test_a_turn_costs_its_new_tokens(load, fed, family, respelled):
    """Both variants together are past `cache_tokens`. A template may respell a prompt's end."""
    backend = load(family, cache_tokens=100)
    texts = [noise(90, seed) for seed in range(2)]
    for turn in range(6):
        output = []
        rows = [Row(text, output) for text in texts]
        fed.clear()
        check(backend, family, rows)
        assert not turn or sum(fed) <= 2 * (16 + 3 + 10)
        for token in noise(3, turn):
            output.append(token)
            backend.logits(rows)
        backend.release(rows)
        texts = [(*text[: len(text) - respelled], *output, *noise(10, turn)) for text in texts]


def test_a_row_that_is_listed_twice(load):
    first, second = Row(noise(4), []), Row(noise(6, 1), [])
    check(load(), "qwen2", [first, second, first])


def test_footprint_follows_the_cache(load):
    def per_token(backend):
        return backend.footprint(1001, 0) - backend.footprint(1000, 0)

    keys_and_values = 2 * 2 * 2 * 8 * 2  # layers, keys and values, heads, width, float16
    attention, recurrent = load(), load("mamba")
    assert keys_and_values <= per_token(attention) <= keys_and_values + 32
    assert per_token(recurrent) == 0
    assert recurrent.footprint(0, 1) - attention.footprint(0, 1) > 2 * 64 * 16 * 4


def test_work_past_the_memory_budget_is_refused_before_it_starts(load, fed):
    vm = boolang.VM(load())
    vm.backend.memory_budget = vm.backend.footprint(500, 2)
    fed.clear()
    with pytest.raises(boolang.LimitError, match="one sample needs"):
        vm.generate(boolang.compile("a~b"), max_tokens=1000)
    assert not fed


def test_a_cache_that_cannot_be_allocated(load, monkeypatch):
    """llama.cpp really fails here: it is asked for a larger cache than the process may map."""
    resource = pytest.importorskip("resource")
    backend, opened = load(), gguf_context.Context._open
    before = resource.getrlimit(resource.RLIMIT_AS)
    with monkeypatch.context() as patch:
        patch.setattr(gguf_context.Context, "_open", lambda c, _, n: opened(c, 1 << 21, n))
        limit = psutil.Process().memory_info().vms + (150 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, before[1]))
        try:
            with pytest.raises(boolang.LimitError, match="ran out of memory.*\n.*fewer variants"):
                backend.logits([Row(noise(1500), [])])
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
    check(backend, "qwen2", [Row(noise(9), [])])


def test_the_vm_gives_what_it_gives_on_transformers(files):
    ours = boolang.VM(files("qwen2"))
    theirs = boolang.VM(boolang.TransformersBackend(twin("qwen2"), byte_tokenizer()))
    theirs.backend.eos_ids = ours.backend.eos_ids  # llama.cpp knows <|im_end|> for an end
    for source in (SEVEN, "rabbit{ in Peru~}", "é~", "\\@user Name a {cat~dog}"):
        program = boolang.compile(source)
        options = {"n": 3, "seed": 0, "max_tokens": 12, "temperature": 0.3}
        got, wanted = (vm.generate(program, balance=False, **options) for vm in (ours, theirs))
        assert got == wanted
        texts = [" yes", " no, not that"]
        got, wanted = (vm.score(program, texts, balance=False) for vm in (ours, theirs))
        assert got == pytest.approx(wanted, abs=0.05)


def test_every_command_runs_without_chatter(files, cli, capfd, tmp_path):
    model = ("--model", files("qwen2"), "--json")
    table = tmp_path / "rows.jsonl"
    table.write_text('{"x": "cat"}\n{"x": "dog"}\n')
    sampling = ("--greedy", "--max-tokens", 5)
    results = [
        cli("run", "-e", "A {cat~fish}", *model, *sampling),
        cli("score", "-e", "A {cat~fish}", " sat", " swam", *model),
        cli("explain", "-e", "A {cat~fish}", *model, *sampling),
        cli("batch", "-e", "A {\\(x)~fish}", table, *model[:2], *sampling),
    ]
    assert [(result.exit_code, result.stderr) for result in results] == [(0, "")] * 4
    run, score, explain, batch = ([*map(json.loads, r.stdout.splitlines())] for r in results)
    assert len(score) == 2
    assert [record["token_id"] for record in explain] == run[0]["token_ids"]
    assert batch[0]["text"] == run[0]["text"]
    assert capfd.readouterr() == ("", "")
