"""The matcher of bans, against a plain statement of the rules."""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from boolang import LimitError, OptionError
from boolang.common.ban_regexes import RegexBudget, compile_regex
from boolang.common.bans import Matcher, Scan
from boolang.experiments.words import holds_word

from .phrases import PHRASES, REGEXES, holds_ban


@pytest.mark.parametrize(
    "ban, text, found",
    [
        ("took a deep breath", "She TOOK a deep breath.", "TOOK a deep breath"),
        ("took a deep breath", "took a deep breathe", None),
        ("deep breath", "a deep  breath", "deep  breath"),
        ("deep breath", "a deep\r\n\tbreath", "deep\r\n\tbreath"),
        ("deep breath", "a deep\xa0breath", "deep\xa0breath"),
        ("deep \n breath ", "a deep breath", "deep breath"),
        ("cat", "category bobcat", None),
        ("cat", "a_cat's", "cat"),
        ("apolog*", "unapologetic Apologies", "Apolog"),
        ("don't", "I don’t", "don’t"),
        ("don´t", "I don`t", "don`t"),
        ("café", "cafe\u0301!", "cafe\u0301"),
        ("cafe", "cafe\u0301!", None),
        ("ink", "これのinkです", "ink"),
        ("ink", "ink를", "ink"),
        ("蛇", "大蛇だ", "蛇"),
        ("कम", "कमी", None),
        ("ink", r'{"a": "red\nink"}', "ink"),
        ("ink", r'{"a": "\u0069nk"}', r"\u0069nk"),
        ("red ink", r'{"a": "red\n\tink"}', r"red\n\tink"),
        ("🐍", r'"a \ud83d\udc0d"', r"\ud83d\udc0d"),
        ("nink", r'{"a": "red\nink"}', None),
        ("ink", r'{"a": "red\\nink"}', None),
        ("new", r"C:\new", "new"),
    ],
)
def test_what_a_phrase_matches(ban, text, found):
    match = Matcher([ban, "other"]).search(text)
    assert (match and text[match.start : match.end]) == found
    assert holds_word(text, [ban]) == bool(found)


PARTS = st.lists(st.sampled_from([*"abc  A.,\n", "ab", "cab", "\xa0"]), max_size=14)


def read_in_parts(matcher, parts):
    scan, found, budget = Scan(), [], RegexBudget()
    for index, part in enumerate([*parts, ""]):
        scan, matches = matcher.read(scan, part, index == len(parts), budget)
        found += matches
    return found


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PHRASES), max_size=3), PARTS)
def test_phrases_match_as_the_rules_say_however_the_text_is_split(phrases, parts):
    matcher, text = Matcher(phrases), "".join(parts)
    assert bool(matcher.search(text)) == holds_ban(text, phrases)
    assert sorted(read_in_parts(matcher, parts)) == matcher.find_all(text)


@pytest.mark.parametrize("pattern", REGEXES)
@settings(max_examples=40)
@given(PARTS)
@example(["a", "b", "\n", "a"])
@example(["a", "b", "c", "a", "b"])
def test_a_regex_matches_as_in_python_however_the_text_is_split(pattern, parts):
    found = read_in_parts(Matcher([], [pattern]), parts)
    assert bool(found) == bool(re.search(pattern, "".join(parts)))


@given(st.lists(st.sampled_from(["ab", " ", "\n", "\t", '"', "\\", "é", "🐍", "n"])))
def test_json_holds_the_bans_that_its_string_does(parts):
    text, bans = "".join(parts), ["ab", "ab ab", "é", "🐍n"]
    expected = [match.ban for match in Matcher(bans).find_all(text.replace('"', "."))]
    assert [match.ban for match in read_in_parts(Matcher(bans), json.dumps(text))] == expected


def test_a_match_that_could_grow_is_certain_at_once():
    _, (match,) = Matcher([], ["sorry.*"]).read(Scan(), "so sorry", False, RegexBudget())
    assert match[:2] == (3, 8)


@pytest.mark.parametrize(
    "pattern, error, words",
    [
        ("(", OptionError, "is not valid"),
        ("a*", OptionError, "matches an empty text"),
        ("(a(?1)?b)", OptionError, "calls itself"),
        ("(?r)ab", OptionError, "searches backwards"),
        ("((a{1000}){1000}){1000}", LimitError, "counts written out"),
        ("(" * 16 + "a" + ")+" * 16, LimitError, "counts written out"),
        ("(a{200})(?i){200}", LimitError, "counts written out"),
        ("[" * 30_000, LimitError, "longer than the limit of 10,000"),
        ("[" * 10_000, OptionError, "not valid"),
        ("(a{200}[](]){200}", LimitError, "counts written out"),
        ("(a{200}(?#()){200}", OptionError, "has a comment"),
        ("(?ix)(a{200}#(\n){200}", OptionError, "the flag x"),
        ("(a{200}[[:alpha:](]){200}", OptionError, "POSIX class"),
        ("(" * 2000 + "a" + ")" * 2000, OptionError, "is not valid"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_pattern_that_cannot_serve_is_refused(pattern, error, words):
    with pytest.raises(error, match=words):
        compile_regex(pattern)
