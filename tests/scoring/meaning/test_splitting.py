import pytest
from hypothesis import given
from hypothesis import strategies as st

from boolang.scoring.meaning import sentences


@pytest.mark.parametrize(
    "parts",
    [
        [],
        ["Sorry about that.", "Can I help?", "Good!"],
        ["It costs 3.50, e.g. Tea.", "Ask Dr. Lee at a.example.com."],
        ['He said "Stop."', "Wait... what?!", "Cut sho"],
        ["1. Log in.", "We have 12.", "Take one."],
    ],
)
def test_sentences(parts):
    text = " ".join(parts)
    assert [text[start:end] for start, end in sentences(text)] == parts


def test_lines_and_wide_stops_end_sentences_and_bare_marks_are_none():
    text = "Steps:\r\n\n2. Pay\n---\n对不起。你好！\n3."
    assert [text[a:b] for a, b in sentences(text)] == ["Steps:", "2. Pay", "对不起。", "你好！"]


@pytest.mark.parametrize("text", ["word " * 500, "x" * 2000, "a" + "." * 5000 + "b"])
def test_an_endless_sentence_comes_in_pieces(text):
    assert all(end - start <= 400 for start, end in sentences(text))


@given(st.text() | st.text('aB1 .!\n"。'))
def test_spans_are_in_order_and_hold_every_letter(text):
    spans = sentences(text)
    edges = [edge for span in spans for edge in span]
    assert edges == sorted(edges)
    kept = "".join(text[start:end] for start, end in spans)
    assert [*filter(str.isalpha, kept)] == [*filter(str.isalpha, text)]
