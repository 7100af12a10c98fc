import hashlib
import http.server
import json
import threading
from functools import partial

import pytest

import boolang
from boolang.experiments import lambada, lambada_data, words
from boolang.scoring import statistics

from ..models import GPT2, stock, uncached_logprobs

pytest.importorskip("nltk")

PASSAGES = [
    "Mara gave the key to Quillon. He hid it well. Next day, Mara asked for it back from Quillon",
    "“Is that a ladder?” she asked.\n\nHe nodded, and began to climb the ladder",
    "The soup was cold. Nobody had thought to tell the giraffe",
]


def test_the_last_sentence_phrase_and_word():
    context = "“Stop!” she said.\n\nHe ran, but he didn't"
    assert lambada.last_parts(context) == {
        "context": context,
        "sentence": "He ran, but he didn't",
        "phrase": " but he didn't",
        "word": "n't",
    }


def test_questions(gpt2):
    assert lambada.ask(gpt2, PASSAGES[0], "token").answer == "illon"
    assert lambada.ask(gpt2, PASSAGES[0], "word").answer == " Quillon"
    assert lambada.ask(gpt2, PASSAGES[0], "word").params["word"] == "from"


def test_outcomes_equal_the_protocol_on_plain_passes(gpt2):
    model, tokenizer = stock(GPT2)
    spellings = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])

    def is_letters(text):
        return text.isascii() and text.replace("'", "a").isalpha()

    def guess(variants, mode):
        written = []
        while mode == "word" or not written:
            a, b = (
                uncached_logprobs(model, [50256, *tokenizer.encode(v), *written]) for v in variants
            )
            ranked = (a - b / 2).argsort(descending=True).tolist()
            if written and not is_letters(spellings[ranked[0]]):
                break
            if not written:
                ranked = [t for t in ranked if is_letters(spellings[t].removeprefix(" "))]
                ranked = [t for t in ranked if mode == "token" or spellings[t][0] == " "]
            written.append(ranked[0])
        return tokenizer.decode(written)

    program = lambada.FORMULAS["sentence"].program
    questions = [[(lambada.ask(gpt2, p, mode), mode) for mode in lambada.MODES] for p in PASSAGES]
    expected = [
        [guess(program.variants(q.params), m) == q.answer for q, m in qs] for qs in questions
    ]
    conditions = [lambada.Condition(program, mode) for mode in lambada.MODES]
    assert list(lambada.evaluate(gpt2, PASSAGES, conditions)) == expected
    assert {outcome for pair in expected for outcome in pair} == {True, False}


def test_the_lambada_command(cli, gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("boolang.vm.load_backend", lambda name, **options: gpt2.backend)
    data = tmp_path / "passages.jsonl"
    lines = "".join(json.dumps({"text": passage}) + "\r\n\r\n" for passage in PASSAGES)
    data.write_bytes(lines.encode("utf-8-sig"))
    arguments = ["eval", "lambada", "--data", data, "--limit", 2, "--formula", "blank"]
    blank, own = map(
        json.loads, cli(*arguments, "-e", r"\(context)~", "--json").stdout.splitlines()
    )
    assert (blank["formula"], blank["total"], blank["published"]) == ("blank", 2, 0.5863)
    assert (own["correct"], own["published"]) == (blank["correct"], None)
    assert "58.63%" in cli(*arguments).stdout


def test_the_download_is_checked_against_its_hash(tmp_path, monkeypatch):
    pooch = pytest.importorskip("pooch")
    content = b'{"text": "two words"}\n'
    (tmp_path / "data.jsonl").write_bytes(content)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setattr(
            lambada_data, "URL", f"http://127.0.0.1:{server.server_port}/data.jsonl"
        )
        with pytest.raises(boolang.BoolangError, match="SHA-256 is wrong"):
            lambada_data.download()
        monkeypatch.setattr(lambada_data, "SHA256", hashlib.sha256(content).hexdigest())
        assert lambada_data.read_passages(lambada_data.download()) == ["two words"]
        server.shutdown()


@pytest.mark.parametrize(
    "plain, steered, alternative, published",
    [(101, 646, "greater", 9.3e-149), (115, 48, "less", 2.2e-8), (19, 4, "less", 0.00085)]
    + [(61, 36, "less", 0.0048)],
)
def test_binders_counts_give_his_p_values(plain, steered, alternative, published):
    p = statistics.barnard_p((plain, 1000), (steered, 1000), alternative)
    assert float(f"{p:.2g}") == published


def test_only_whole_words_count():
    assert words.holds_word("A four-LEGGED beast", ["leg", "legged"])
    assert not words.holds_word("A legendary bootleg", ["leg", "legged"])


@pytest.mark.parametrize("source", ["a~b", "c"])
def test_fluency_is_the_likelihood_under_the_judges_first_variant(toy, source):
    program, options = boolang.compile(source), {"n": 3, "max_tokens": 6, "seed": 0}
    samples = words.draw_samples(toy, program, boolang.compile("a|z"), **options)
    tokens = [completion.token_ids for completion in toy.generate(program, **options)]
    logprobs = [sample.plain_logprob for sample in sorted(samples, key=lambda sample: sample.index)]
    assert logprobs == pytest.approx(toy.score(boolang.compile("a"), tokens))


def test_every_expression_is_run(cli, toy, monkeypatch):
    monkeypatch.setattr("boolang.vm.load_backend", lambda name, **options: toy.backend)
    flags = ["--words", "a", "-n", 2, "--max-tokens", 1, "--json"]
    lines = cli("eval", "words", "-e", "a", "-e", "a~b", "-e", "c", *flags).stdout.splitlines()
    assert [json.loads(line)["program"] for line in lines] == ["a", "a~b", "c"]


def test_the_words_command(cli, toy, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("boolang.vm.load_backend", lambda name, **options: toy.backend)
    (tmp_path / "a.bool").write_text("a")
    result = cli(
        *["eval", "words", tmp_path / "a.bool", "-e", "a~$b^$", "--words", "a, b,c", "--json"],
        *["-n", 30, "--max-tokens", 20, "--seed", 1],
        *["--save", tmp_path / "samples.jsonl", "--plot", tmp_path / "plot.png"],
    )
    plain, steered = map(json.loads, result.stdout.splitlines())
    saved = map(json.loads, (tmp_path / "samples.jsonl").read_bytes().splitlines())
    texts = [sample["text"] for sample in saved if sample["program"] == steered["program"]]
    assert len(texts) == steered["total"] == 30
    assert steered["count"] == sum(words.holds_word(text, "abc") for text in texts) > 0
    assert plain["p"] is None and 0 < steered["p"] <= 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
