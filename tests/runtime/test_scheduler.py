"""Jobs that share a VM: their passes, their turns, their threads and their failures."""

import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import boolang
from boolang import Scheduler, compile
from boolang.backends.base import MAX_PASS_TOKENS

from ..models import byte_tokenizer, scripted_vm, tiny_model, toy_backend, toy_logits

EMPTY = compile("")
PROGRAMS = [compile(f"a shared start, {{{word}~other}}") for word in ("one", "two", "six", "ten")]
OPTIONS = {"max_tokens": 20, "seed": 1}


def tiny_vm(**settings):
    return boolang.VM(boolang.TransformersBackend(tiny_model(**settings), byte_tokenizer()))


@pytest.fixture(scope="module")
def alone():
    return [tiny_vm().generate(program, **OPTIONS)[0].text for program in PROGRAMS]


def test_a_finished_job_is_freed_with_no_garbage_collection(toy):
    gc.disable()
    try:
        jobs = [toy.prepare(PROGRAMS[0], n=2, **OPTIONS), toy.prepare_score(PROGRAMS[0], ["a b"])]
        references = [weakref.ref(job) for job in toy.run(jobs)]
        jobs.clear()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_a_failing_job_leaves_the_others_running():
    def broken(input_ids, scores):
        raise RuntimeError("broken")

    vm = scripted_vm("abc")
    bad, good = vm.prepare(EMPTY, n=2, logits_processors=[broken]), vm.prepare(EMPTY)
    assert list(vm.run([bad, good])) == [bad, good]
    assert str(bad.error) == "broken" and good.completions[0].text == "abc"
    assert not vm.backend.live


def test_an_abandoned_stream_frees_its_rows():
    vm = scripted_vm("abc")
    stream = vm.stream(EMPTY, n=3)
    assert next(stream) == "a" and len(vm.backend.live) == 3
    stream.close()
    assert not vm.backend.live


def test_work_is_chunked_within_the_memory_budget_or_refused_before_it_starts():
    vm = scripted_vm("abc")
    vm.backend.memory_budget = vm.backend.footprint(0, rows=4)
    assert len(vm.generate(compile("a|b"), n=5)) == 5 and max(vm.backend.calls) == 4
    with pytest.raises(boolang.LimitError, match="one sample needs"):
        vm.prepare(compile("a|b|c|d|e"))


def test_threads_get_what_they_would_alone(alone):
    vm = tiny_vm()

    def work(program):
        streamed = "".join(vm.stream(program, **OPTIONS))
        next(vm.stream(program, n=3))  # and abandoned
        return streamed, vm.generate(program, **OPTIONS)[0].text, vm.score(program, [" yes"])[0]

    with ThreadPoolExecutor(4) as pool:
        streamed, generated, scores = zip(*pool.map(work, PROGRAMS * 3), strict=True)
    assert list(streamed) == list(generated) == alone * 3
    assert scores[:4] == pytest.approx(
        [tiny_vm().score(p, [" yes"])[0] for p in PROGRAMS], abs=1e-4
    )


def test_two_vms_on_one_backend_are_safe_too(alone):
    backend = tiny_vm().backend
    with ThreadPoolExecutor(4) as pool:
        samples = pool.map(lambda p: boolang.VM(backend).generate(p, **OPTIONS), PROGRAMS)
    assert [completion.text for (completion,) in samples] == alone


def test_threads_share_their_passes():
    vm, all_added = scripted_vm("abcdefgh"), threading.Barrier(4)

    def work(_):
        scheduler, job = Scheduler(vm), vm.prepare(EMPTY)
        scheduler.add(job)
        all_added.wait()
        while len(scheduler):
            scheduler.step()
        return job.completions[0].text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == ["abcdefgh"] * 4
    assert vm.backend.calls == [4] * 9 and not vm.backend.live


def test_streams_read_in_turn_share_their_passes():
    vm = scripted_vm("abcdefgh")
    pairs = list(zip(vm.stream(EMPTY), vm.stream(EMPTY), strict=True))
    assert ["".join(side) for side in zip(*pairs, strict=True)] == ["abcdefgh"] * 2
    assert len(vm.backend.calls) == 10


def test_calls_inside_a_stream_and_inside_a_processor(alone):
    vm, inner = tiny_vm(), []

    def asking(input_ids, scores):
        inner.append(vm.generate(PROGRAMS[1], **OPTIONS)[0].text)
        return scores

    outer = ""
    for piece in vm.stream(PROGRAMS[0], logits_processors=[asking], **OPTIONS):
        outer += piece
        assert vm.generate(PROGRAMS[2], **OPTIONS)[0].text == alone[2]
    assert outer == alone[0] and set(inner) == {alone[1]}


def test_a_nested_call_runs_though_the_outer_one_holds_all_the_room():
    vm = scripted_vm("abc")
    vm.backend.memory_budget = vm.backend.footprint(0, rows=1)
    inner = []

    def asking(input_ids, scores):
        inner.append(vm.generate(EMPTY)[0].text)
        return scores

    assert vm.generate(EMPTY, logits_processors=[asking])[0].text == "abc"
    assert inner == ["abc"] * 4


def test_a_stream_may_be_collected_in_the_middle_of_a_pass():
    abandoned = []

    def collecting(tokens):
        abandoned.clear()
        gc.collect(0)
        return toy_logits(tokens)

    vm = boolang.VM(toy_backend(collecting))
    stream = vm.stream(EMPTY, seed=0)
    next(stream)
    abandoned.append(stream)
    del stream
    assert len(vm.generate(EMPTY, max_tokens=3, seed=1)[0].token_ids) == 3
    assert not vm.backend.live


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_fails_its_own_job_alone(bad):
    vm = boolang.VM(toy_backend(lambda t: toy_logits(t) * (bad if t[1] == ord("!") else 1)))
    jobs = [vm.prepare(compile(source), **OPTIONS) for source in ("a~!", "a~b")]
    list(vm.run(jobs))
    assert isinstance(jobs[0].error, boolang.ModelError) and "NaN" in str(jobs[0].error)
    assert jobs[1].completions == vm.generate(compile("a~b"), **OPTIONS)


@pytest.mark.parametrize("failure", [RuntimeError, boolang.ModelError])
def test_a_models_error_reaches_only_the_caller_that_caused_it(toy, failure):
    def fragile(tokens):
        if tokens[1] == ord("!") and len(tokens) > 3:
            raise failure("broken")
        return toy_logits(tokens)

    vm = boolang.VM(toy_backend(fragile))
    doomed = vm.stream(compile("!"), **OPTIONS)
    next(doomed)
    assert vm.generate(compile("a"), **OPTIONS) == toy.generate(compile("a"), **OPTIONS)
    with pytest.raises(failure, match="broken"):
        list(doomed)
    assert not vm.backend.live


def test_ctrl_c_leaves_the_vm_and_other_streams_whole(toy):
    def interrupted(input_ids, scores):
        raise KeyboardInterrupt

    stream = toy.stream(compile("a"), **OPTIONS)
    first = next(stream)
    with pytest.raises(KeyboardInterrupt):
        toy.generate(compile("b"), logits_processors=[interrupted])
    assert first + "".join(stream) == toy.generate(compile("a"), **OPTIONS)[0].text


def steps_until_done(scheduler, job):
    scheduler.add(job)
    return next(count for count in range(1, 99) if job in scheduler.step() and job.done)


@pytest.mark.parametrize(
    "source, n, jobs",
    [("{a|b}{c|d}{e|f}", 16, 1), ("{a|b}" * 6, 16, 1), ("{a|b}" * 8, 2, 1), ("{a|b}" * 4, 2, 20)],
)
def test_a_small_job_starts_within_two_steps(source, n, jobs):
    vm = scripted_vm("x" * 99)
    scheduler = Scheduler(vm)
    for _ in range(jobs):
        scheduler.add(vm.prepare(compile(source), n=n))
    scheduler.step()
    assert steps_until_done(scheduler, vm.prepare(EMPTY, max_tokens=1)) <= 2
    scheduler.close()


def test_a_large_job_is_not_kept_out_by_a_flow_of_small_ones():
    vm = scripted_vm("xxxx")
    vm.backend.max_rows = 8
    scheduler, large = Scheduler(vm), vm.prepare(compile("{a|b}{c|d}{e|f}"), max_tokens=1)
    for step in range(40):
        scheduler.add(vm.prepare(EMPTY))
        if step == 3:
            scheduler.add(large)
        scheduler.step()
    assert large.done


def test_a_long_prompt_is_read_in_chunks_between_other_jobs_steps(monkeypatch):
    vm, lengths = tiny_vm(max_position_embeddings=4096), []
    program = compile("".join(map(str, range(900))) + "{ yes~ no}")
    expected = tiny_vm(max_position_embeddings=4096).backend.logits(
        [boolang.Row(tuple(vm.prepare(program).prompt_ids), [])]
    )
    logits = vm.backend.logits
    monkeypatch.setattr(
        vm.backend,
        "logits",
        lambda rows: lengths.append(max(len(r.tokens) for r in rows)) or logits(rows),
    )
    scheduler, long = Scheduler(vm), vm.prepare(program, max_tokens=1, logprobs=0)
    scheduler.add(long)
    scheduler.step()
    assert steps_until_done(scheduler, vm.prepare(EMPTY, max_tokens=1)) == 1 and not long.done
    while len(scheduler):
        scheduler.step()
    assert max(b - a for a, b in zip([0, *lengths], lengths, strict=False)) <= MAX_PASS_TOKENS
    (piece,) = long.take_pieces()
    plain = expected[0].log_softmax(-1)[piece.token_id]
    assert piece.plain_logprob == pytest.approx(float(plain), abs=1e-4)

    lengths.clear()
    vm.generate(program, max_tokens=1)
    assert len(lengths) == 1, "a prompt that is cached needs no chunks"
