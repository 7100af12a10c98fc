"""Bans while a sample is written: refusing a token, taking a match back, and their limits."""

import itertools
import json
import logging
import re
import zlib
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import boolang
from boolang import LimitError, compile

from ..models import byte_tokenizer, scripted_vm, tiny_model, toy_backend
from ..phrases import PHRASES, REGEXES, Pieces, holds_ban, replying_vm
from .tokenizer_kinds import KINDS, reciting_vm

ASK = compile(">")
SIGH = "She| took| a| deep| breath|.", "She| took| a| deep| breathe|.", "She| sighed|."
either_way = pytest.mark.parametrize("backtrack", [False, True])


def reply(vm, **options):
    (completion,) = vm.generate(ASK, greedy=True, **options)
    assert "".join(vm.stream(ASK, greedy=True, **options)) == completion.text
    return completion.text


def test_a_ban_backtracks_unless_told_to_refuse(caplog):
    vm = replying_vm(*SIGH)
    caplog.set_level(logging.INFO, "boolang.notes")
    assert reply(vm, ban="took a deep breath") == "She sighed."
    assert reply(vm, ban="sighed") == "She took a deep breath."
    assert reply(vm, ban="took a deep breath", backtrack=False) == "She took a deep breathe."
    assert "--backtrack" not in caplog.text and "reads the prompt again" in caplog.text


def test_a_regex_always_backtracks():
    assert (
        reply(replying_vm(*SIGH), ban_regex=r"took a \w+ breath", backtrack=False) == "She sighed."
    )


@either_way
@pytest.mark.parametrize(
    "text, ban",
    [
        ("A| deep| | breath", "deep breath"),
        ("A| deep|\n|breath", "deep breath"),
        ("A| deep|\xa0|breath", "deep breath"),
        ('A|"|red|\\|n|ink|"', "ink"),
        ('A|"|\\u00|69|nk|"', "ink"),
        ("A|の|ink|で", "ink"),
        ("A|大|蛇", "蛇"),
        ("A| b|r|EA|th, so", "breath"),
    ],
)
def test_no_spelling_gets_through(text, ban, backtrack):
    vm = replying_vm(text)
    written = reply(vm, ban=ban, backtrack=backtrack, max_tokens=12)
    assert written.startswith("A") and not written.startswith(reply(vm))


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "metaspace", "OwnTokenizer"])
@either_way
def test_with_each_kind_of_tokenizer(kind, backtrack):
    tokenizer = KINDS[kind]()
    vm = reciting_vm(tokenizer, tokenizer.encode_after("\n", " the cat. a 鬱 the"))
    written = reply(vm, ban=["the cat", "a 鬱"], backtrack=backtrack)
    assert written.endswith("the") and "the cat" not in written and "a 鬱" not in written


def test_a_whole_word_waits_for_what_follows():
    options = {"ban": "cat"}
    assert reply(replying_vm("a| cat|egory", "a| dog"), **options) == "a category"
    for ending, more in [("|.", {}), ("", {}), ("|egory", {"max_tokens": 2})]:
        assert reply(replying_vm(f"a| cat{ending}", "a| dog"), **options, **more) == "a dog"


@either_way
@pytest.mark.parametrize("ending", ["s!", "s|!"])
def test_a_stop_string_ends_a_word(backtrack, ending):
    written = reply(replying_vm(f"a| cat{ending}"), ban="cat", stop="s!", backtrack=backtrack)
    assert not holds_ban(written, ["cat"])


@either_way
def test_the_prompt_is_no_part_of_a_match(backtrack):
    vm = reciting_vm(Pieces([]), b" breath")
    options = {"ban": "deep breath", "ban_regex": "p b", "backtrack": backtrack}
    assert vm.generate(compile("deep breath, deep"), **options)[0].text == " breath"


def test_a_token_is_refused_at_that_position_alone():
    vm = replying_vm("I| took| it", "I| never| took| that")
    assert reply(vm, ban="took it", backtrack=True) == "I never took that"


@either_way
@pytest.mark.parametrize("truncation", [{"min_p": 0.5}, {"top_p": 0.7}, {"top_k": 2}])
def test_the_other_tokens_keep_their_proportions(backtrack, truncation):
    vm = replying_vm("x.", "y.", "z.", weights=[0.5, 0.3, 0.2])
    options = {"temperature": 1, "top_p": 1, "n": 300, "seed": 0, "max_tokens": 1, **truncation}
    counts = Counter(c.text for c in vm.generate(ASK, ban="x", backtrack=backtrack, **options))
    assert counts.keys() == {"y.", "z."}
    # With backtrack, a sample that never drew the banned token is the unbanned one.
    assert backtrack or counts["y."] / 300 == pytest.approx(0.6, abs=0.07)


def test_a_stream_holds_back_only_what_could_be_taken_back():
    vm, steps = replying_vm("She| took| a| walk| home|."), []

    def count(input_ids, scores):
        steps.append(None)
        return scores

    options = {"ban": "took a deep breath", "greedy": True, "logits_processors": [count]}
    seen = [(str(piece), len(steps)) for piece in vm.stream(ASK, backtrack=True, **options)]
    assert seen == [
        ("She", 1),
        (" took", 4),
        (" a", 4),
        (" walk", 4),
        (" home", 5),
        (".", 6),
        ("", 7),
    ]
    steps.clear()
    assert [len(steps) for _ in vm.stream(ASK, backtrack=False, **options)] == [1, 2, 3, 4, 5, 6, 7]


def test_counts_and_logprobs_are_those_of_the_tokens_that_stayed():
    vm = replying_vm(*SIGH, weights=[0.7, 0.1, 0.2])
    options = {"ban": "took a deep breath", "backtrack": True, "greedy": True, "max_tokens": 6}
    pieces = list(vm.stream(ASK, logprobs=1, **options))
    assert pieces == ["She", " sighed", ".", ""]
    assert [piece.token_id for piece in pieces] == vm.generate(ASK, **options)[0].token_ids
    assert [round(2.71828**piece.logprob, 3) for piece in pieces] == [1, 0.2, 1, 1]


def test_an_explanation_shows_what_was_taken_back():
    vm = replying_vm("She| <b>|!", "She| sighed")
    explanation = vm.explain(ASK, ban="<b>!", backtrack=True, greedy=True)
    assert explanation.text == "She sighed"
    taken_back = [record.to_dict()["taken_back"] for record in explanation]
    assert taken_back == [[], [{"text": " <b>!", "ban": "<b>!"}], []]
    assert 'Taken back here: " <b>!" by the ban "<b>!".' in explanation.sentences[1]
    assert "> &lt;b&gt;!</del>" in explanation.to_html() and "<b>!" not in explanation.to_html()


@either_way
@pytest.mark.parametrize(
    "choices, ban, chosen",
    [
        ([" red wine", " water"], "wine", " water"),
        ([" red wine", " red grape", " water"], "red wine", None),
        ([" red", " redder"], "red", " redder"),
        ([" red wine", " red wines"], "wine", " red wines"),
    ],
)
def test_a_ban_never_drives_a_choice_into_a_dead_end(backtrack, choices, ban, chosen):
    vm = replying_vm(" red| wine", " water", " red| wines", " redder")
    written = reply(vm, choices=choices, ban=ban, backtrack=backtrack)
    assert written in ([chosen] if chosen else choices[1:])


@either_way
def test_with_every_choice_banned_the_error_says_so(backtrack):
    with pytest.raises(boolang.BoolangError, match="no token is left"):
        reply(replying_vm(" red| wine"), choices=[" red wine"], ban="wine", backtrack=backtrack)


@either_way
def test_a_schemas_keys_and_markup_are_exempt_and_its_values_are_not(backtrack):
    properties = {"wine": {"type": "string"}, "with": {"enum": ["red meat", "fish"]}}
    schema = {"properties": properties, "required": ["wine", "with"], "additionalProperties": False}
    vm = replying_vm(
        '{"|wine|":| "|a|\\n|wine|",| "|with|":| "|red| meat|"}',
        '{"|wine|":| "|a|\\n|port|",| "|with|":| "|red| meat|"}',
        '{"|wine|":| "|a|\\n|port|",| "|with|":| "|fish|"}',
    )
    written = reply(vm, json_schema=schema, ban=["wine", "meat", ",", '"'], backtrack=backtrack)
    assert json.loads(written) == {"wine": "a\nport", "with": "fish"}


def holding(value):
    return {"properties": {"red": value}, "required": ["red"], "additionalProperties": False}


@either_way
@pytest.mark.parametrize("wrap", [lambda value: value, holding, lambda v: holding(one_item(v))])
@pytest.mark.parametrize(
    "schema, wanted, written",
    [
        ({"oneOf": [{"const": "red"}, {"const": "blue"}]}, "red", "blue"),
        ({"anyOf": [{"const": "red"}, {"type": "null"}]}, "red", None),
        ({"enum": ["dark red", "blue"]}, "dark red", "blue"),
        ({"enum": ["red", "redder"]}, "red", "redder"),
        ({"enum": ["a, b", "c"]}, "a, b", "c"),
        ({"type": "string", "pattern": "^(red|tan)$"}, "red", "tan"),
        ({"type": "boolean"}, True, False),
        ({"const": "a red, b"}, "a red, b", "a red, b"),
        ({"enum": ["red"]}, "red", "red"),
        ({"type": "string", "pattern": "^red$"}, "red", "red"),
        ({"const": True}, True, True),
    ],
)
def test_a_value_is_exempt_only_if_the_schema_leaves_no_other(
    backtrack, wrap, schema, wanted, written
):
    def around(value):
        if (whole := wrap(schema)) is schema:
            return value
        return {"red": value if whole["properties"]["red"] is schema else [value]}

    texts = (json.dumps(around(value)) for value in (wanted, written))
    vm = replying_vm(*("|".join(re.findall(r"\w+|\W+", text)) for text in texts))
    text = reply(vm, json_schema=wrap(schema), ban=["red", "true", ","], backtrack=backtrack)
    assert json.loads(text) == around(written)


def one_item(value):
    return {"type": "array", "items": value, "minItems": 1, "maxItems": 1}


def following_vm(**following):
    """Its next word depends on the last alone, and the first that is listed is likeliest."""
    words = {word: f" {word}" for word in following} | {"start": ">", "comma": ",", "end": "."}
    tokenizer = Pieces([word for word in words.values() if word[1:]])
    ids = {name: tokenizer.encode(word)[0] for name, word in words.items()}
    names = {token: name for name, token in ids.items()}

    def logits(tokens):
        scores = torch.full([tokenizer.size], -30.0)
        scores[256] = -20
        for rank, name in enumerate(following.get(names.get(tokens[-1]), "").split()):
            scores[ids[name]] = -rank
        return scores

    return boolang.VM(boolang.FunctionBackend(logits, tokenizer))


@pytest.mark.parametrize("ban", [{"ban": "sorry"}, {"ban_regex": "sor+y"}])
@pytest.mark.parametrize(
    "following, written",
    [
        ({"really": "sorry comma sad", "comma": "really"}, " really sad."),
        ({"really": "sorry really sad"}, " really sad."),
        ({"really": "sorry very sad", "very": "sorry really"}, " really very"),
        ({"really": "sorry here sad", "here": "really"}, " really here really sad."),
    ],
)
def test_a_ban_never_drives_a_loop(ban, following, written):
    vm = following_vm(start="really", sorry="end", sad="end", **following)
    assert reply(vm, **ban) == written


@pytest.mark.parametrize("max_tokens, limit", [(1, 25), (4, 40)])
def test_going_back_has_a_limit_that_names_the_ban(monkeypatch, max_tokens, limit):
    monkeypatch.setattr("boolang.runtime.backtracking.MAX_BACKTRACKS", 25)
    vm = boolang.VM(boolang.FunctionBackend(lambda _: [0] * 257 + [9] * 50, Pieces(["ab"] * 50)))
    with pytest.raises(LimitError, match=f'the ban "b" .* limit of {limit} times'):
        vm.generate(ASK, ban_regex="b", greedy=True, max_tokens=max_tokens)


def test_a_regex_takes_back_256_characters_at_most():
    def written(length):
        return scripted_vm("<" + "a" * length + ">").generate(compile(""), **options)[0].text

    options = {"ban_regex": "<a*>", "greedy": True, "max_tokens": 400}
    assert not written(254).startswith("<") and written(257).startswith("<")


def test_a_slow_regex_ends_its_own_job():
    vm = scripted_vm("a" * 200 + "!")
    with pytest.raises(LimitError, match="takes too long to search"):
        vm.generate(compile(""), ban_regex=r"(a|aa)+(?=b)\1c", greedy=True, max_tokens=300)
    assert not vm.backend.live


def test_so_do_many_searches_that_are_each_quick_enough(monkeypatch):
    clock = itertools.count(step=0.001)  # so each search takes a millisecond
    monkeypatch.setattr(
        "boolang.common.ban_regexes.time", SimpleNamespace(thread_time=clock.__next__)
    )
    vm, patterns = scripted_vm("a" * 50), [f"b{n}" for n in range(32)]
    assert vm.generate(compile(""), ban_regex=patterns[:4])[0].text == "a" * 50
    with pytest.raises(LimitError, match="takes too long to search"):
        vm.generate(compile(""), ban_regex=patterns)


def test_going_back_reuses_the_cache(monkeypatch):
    backend = boolang.TransformersBackend(tiny_model("llama"), byte_tokenizer())
    vm, program = boolang.VM(backend), compile("{a long prompt~another one} that is read once")
    options = {"seed": 0, "max_tokens": 30, "speculate": False}
    options |= {"ban_regex": "(?s)[a-z]..", "logit_bias": dict.fromkeys(range(97, 123), 2)}
    missing, logits = [], backend.logits

    def noting(rows):
        missing.append(max(len(row.tokens) - backend.cached_length(row.tokens) for row in rows))
        return logits(rows)

    monkeypatch.setattr(backend, "logits", noting)
    (completion,) = vm.generate(program, **options)
    assert len(missing) > len(completion.token_ids) + 10 and max(missing[1:]) <= 1
    uncached = toy_backend(lambda tokens: model(torch.tensor([tokens])).logits[0, -1])
    model = tiny_model("llama")
    assert boolang.VM(uncached).generate(program, **options) == [completion]


WORDS = Pieces([" a", " b", "ab", " ab", "cab", " c", "a b", "b.", ", ", "  "])
USED = [*b"abcA .,\n", *range(256, WORDS.size)]


def babble(tokens):
    """It repeats itself enough for speculation to guess."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(tokens[-2:]).encode()))
    logits = torch.full([WORDS.size], -40.0)
    logits[USED] = 2 * torch.randn(len(USED), generator=generator)
    return logits


class Guessing(boolang.FunctionBackend):
    caches_prefixes = full_precision = True


BABBLER = boolang.VM(Guessing(babble, WORDS))
BANS = st.fixed_dictionaries(
    {
        "ban": st.lists(st.sampled_from(PHRASES), max_size=3),
        "ban_regex": st.lists(st.sampled_from(REGEXES), max_size=2),
        "backtrack": st.booleans(),
    }
).filter(lambda bans: bans["ban"] or bans["ban_regex"])
CHOICES = st.lists(st.sampled_from(["a", "b", "c", "ab", " ", "."]), min_size=1, max_size=5).map(
    "".join
)


@settings(max_examples=60)
@given(BANS, st.integers(0, 999), st.sampled_from([(), "c", [" a", "b."]]), st.integers(1, 14))
def test_no_sample_holds_a_ban_and_one_that_meets_none_is_unchanged(bans, seed, stop, length):
    options = {"seed": seed, "n": 2, "max_tokens": length, "stop": stop}
    samples = BABBLER.generate(ASK, speculate=False, **options, **bans)
    pieces = list(BABBLER.stream(ASK, speculate=True, **options, **bans))
    for index, plain in enumerate(BABBLER.generate(ASK, **options)):
        sample, own = samples[index], [piece for piece in pieces if piece.sample == index]
        assert not holds_ban(sample.text, bans["ban"], bans["ban_regex"])
        assert ("".join(own), [piece.token_id for piece in own]) == (sample.text, sample.token_ids)
        if (bans["backtrack"] or not bans["ban"]) and not stop:
            assert (sample == plain) != holds_ban(plain.text, bans["ban"], bans["ban_regex"])


@settings(max_examples=60)
@given(BANS, st.integers(0, 999), st.lists(CHOICES, min_size=1, max_size=4))
def test_a_choice_that_holds_no_ban_is_always_found(bans, seed, choices):
    free = [choice for choice in choices if not holds_ban(choice, bans["ban"], bans["ban_regex"])]
    assume(free)
    (sample,) = BABBLER.generate(ASK, choices=choices, seed=seed, **bans)
    assert sample.text in free


@either_way
def test_a_regex_constraint_holds_too(backtrack):
    options = {"regex": "([abc]{1,2} ){5}c", "ban": ["a", "b ab"], "n": 8, "seed": 0}
    for sample in BABBLER.generate(ASK, backtrack=backtrack, **options):
        assert re.fullmatch(options["regex"], sample.text)
        assert not holds_ban(sample.text, options["ban"])
