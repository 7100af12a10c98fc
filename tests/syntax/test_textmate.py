"""The editor's grammar against the lexer."""

import json
import re

import pytest

from boolang.common.errors import Source
from boolang.lexer import tokenize
from boolang.syntax.header_text import read_header

from ..paths import EXAMPLES

FOLDER = EXAMPLES.parent / "editors" / "vscode"
(ENTRY,) = json.loads((FOLDER / "package.json").read_text())["contributes"]["grammars"]
GRAMMAR = json.loads((FOLDER / ENTRY["path"]).read_text())
SCOPES = {
    "PARAM": "variable.parameter",
    "ROLE": "keyword.control",
    "DIRECTIVE": "keyword.other",
    "WEIGHT": "constant.numeric",
    **dict.fromkeys(["OPEN", "CLOSE"], "punctuation.section"),
    **dict.fromkeys(["OR", "AND", "NOT"], "keyword.operator"),
}
SAMPLES = [path.read_text() for path in sorted(EXAMPLES.parent.glob("[eb]*/**/*.bool"))]


def scopes(text):
    """Each character's innermost scope, by TextMate's rules: a line at a time, the first match."""
    found, stack = [], [GRAMMAR | {"name": ""}]
    for line in text.splitlines(keepends=True):
        place = 0
        while place < len(line):
            top = stack[-1]
            rules = [(top["end"], None)] if "end" in top else []
            rules += [
                (rule.get("match") or rule["begin"], rule) for rule in top.get("patterns", ())
            ]
            tried = [(re.compile(each, re.M).search(line, place), rule) for each, rule in rules]
            match, rule = min(
                (pair for pair in tried if pair[0]),
                key=lambda p: p[0].start(),
                default=(None, None),
            )
            start, end = match.span() if match else (len(line), len(line))
            found += [top["name"]] * (start - place) + [(rule or top).get("name", "")] * (
                end - start
            )
            if match and (rule is None or "begin" in rule):
                stack = [*stack, rule] if rule else stack[:-1]
            place = end
    return found


@pytest.mark.parametrize(
    "text", [*SAMPLES, "\n+++\nstop = '|'\n+++\n\\\\(a)\\|\\#~\n+++\n&b\\:auto"]
)
def test_the_grammar_marks_what_the_lexer_does(text):
    source = Source(text, "")
    header, start = read_header(source)
    found = scopes(text)
    expected = [""] * len(text)
    for token in tokenize(source, start, "boolang", 1000):
        written = text[token.span.start : token.span.end].rstrip()
        expected[token.span.start : token.span.start + len(written)] = [
            SCOPES.get(token.type, "")
        ] * len(written)
    kinds = [".".join(scope.split(".")[:2]) for scope in found]
    assert [kind if kind in SCOPES.values() else "" for kind in kinds[start:]] == expected[start:]
    assert not any("invalid" in scope or "header" in scope for scope in found[start:])
    assert not any("prompt" in scope for scope in found[:start])
    assert ENTRY["scopeName"] == GRAMMAR["scopeName"] and len(SAMPLES) > 40
