import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boolang
from boolang.bytecode.listing import format_combine
from boolang.compiler import compile_source
from boolang.parser import build_parser

from . import trees
from .models import SEVEN

pytestmark = pytest.mark.filterwarnings("ignore::boolang.BoolangWarning")


def ops(program):
    return "; ".join(format_combine(combine) for combine in program.combines)


def test_the_listing():
    assert boolang.compile(SEVEN).disassemble().splitlines() == [
        "variants",
        '  0: "Hello. We welcome you to"',
        '  1: "Greetings. We welcome you to"',
        '  2: "Hello. I welcome you to"',
        '  3: "Greetings. I welcome you to"',
        '  4: "Hello. They welcome you to"',
        '  5: "Greetings. They welcome you to"',
        '  6: "Welcome to"',
        "ops",
        "  0: 0 |= 1",
        "  1: 2 |= 3",
        "  2: 4 |= 5",
        "  3: 2 ~= 4",
        "  4: 0 &= 2",
        "  5: 0 |= 6",
    ]


@pytest.mark.parametrize(
    "source, variants, expected",
    [
        ("", "", ""),
        ("{}", "", ""),
        ("a|b|c", "a,b,c", "0 |= 1; 0 |= 2"),
        ("a~b~c", "a,b,c", "1 |= 2; 0 ~= 1"),
        ("a&b~c|d", "a,b,c,d", "1 ~= 2; 0 &= 1; 0 |= 3"),
        ("a|b|{c&d}", "a,b,c,d", "0 |= 1; 2 &= 3; 0 |= 2"),
        (
            "{a|b}{c&d}{e~f}",
            "ace,bce,ade,bde,acf,bcf,adf,bdf",
            "0 |= 1; 2 |= 3; 4 |= 5; 6 |= 7; 0 &= 2; 4 &= 6; 0 ~= 4",
        ),
        ("snake{~ with legs}", "snake,snake with legs", "0 ~= 1"),
        ("text~", "text,", "0 ~= 1"),
        ("and/or [...] (x) # ^ $\n", "and/or [...] (x) # ^ $\n", ""),
        (r"\{\}\|\&\~\\", "{}|&~\\", ""),
        ("a\\# gone {\nb\\\nc\\\r\nd", "abcd", ""),
        (r"a\:2|b", "a,b", "0 |= 1  (weights 2 and 1)"),
        (r"a|b\:2&c", "a,b,c", "1 &= 2  (weights 2 and 1); 0 |= 1"),
        (r"a~b\:1.5|c", "a,b,c", "0 ~= 1  (weight 1.5); 0 |= 2"),
        (r"{a~b}\:.5|c", "a,b,c", "0 ~= 1; 0 |= 2  (weights 0.5 and 1)"),
        (r"a~\:\(w)", "a,", r"0 ~= 1  (weight \(w))"),
        (r"a~b\:2~c", "a,b,c", "1 |= 2  (negatives, weights 2 and 1); 0 ~= 1"),
        ("\n\\@system  a\n\n{\\@user\nb}", "\\@system  a\n\\@user b", ""),
    ],
)
def test_variants_and_ops(source, variants, expected):
    program = boolang.compile(source)
    assert program.variants() == variants.split(",")
    assert ops(program) == expected


@pytest.mark.parametrize(
    "source, expected",
    [
        ("a~b~c", "0 ~= 1; 0 ~= 2"),
        ("a|b^c", "0 |= 1; 0 ^= 2"),
        ("a^b/c&d", "1 /= 2; 1 &= 3; 0 ^= 1"),
        (r"and\/or \^", ""),
    ],
)
def test_the_promptarray_dialect(source, expected):
    assert ops(boolang.compile(source, dialect="promptarray")) == expected


@pytest.mark.parametrize(
    "source, place, message, hint",
    [
        ("one\ntwo {a|b", (2, 5), "never closed", r"\{"),
        ("a}", (1, 2), "closes nothing", r"\}"),
        (r"C:\temp", (1, 3), r"unknown escape \t", "\\\\"),
        (r"a\^", (1, 2), "exponent must be a number", "\\\\"),
        ("a\\", (1, 2), "stray backslash", "\\\\"),
        (r"\(two words)", (1, 1), "parameter", r"\(name)"),
        (r"\@User hi", (1, 1), "unknown role", r"\@user"),
        (r"a~b\:-1", (1, 4), "0 or more", r"\:1.5"),
        (r"a\:2~b", (1, 2), "left side of ~", r"a~b\:2"),
        (r"a\:2", (1, 2), "no operator", r"a\:2|b"),
        (r"{a\:2}|b", (1, 3), "no operator", r"a\:2|b"),
        (r"a~b\:2 more", (1, 7), "must end its operand", "close the group"),
        (r"a\:2 |b", (1, 5), "must end its operand", "remove the space"),
        ("+++\nseed = 1\n", (1, 1), "never closed", "+++"),
        ("+++\nseed = \n+++\n", (2, 8), "line 2", "key = value"),
        ("+++\nseed = 1\nsed = 1\n+++\n", (3, 1), "unknown header key", "seed"),
        ("+++\ntrust-remote-code = true\n+++\n", (2, 1), "unknown header key", ""),
        ("+++\nset-file = 'a=b'\n+++\n", (2, 1), "unknown header key", ""),
        ("+++\ntop-p = 2\n+++\n", (2, 1), "top-p must be", ""),
        ("+++\ndialect = 'promptarray'\n+++\na|b\\:2", (4, 4), "no weights", "boolang dialect"),
    ],
)
def test_errors_give_the_place_and_the_mend(source, place, message, hint):
    with pytest.raises(boolang.CompileError) as caught:
        boolang.compile(source)
    error = caught.value
    assert (error.span.line, error.span.column) == place
    assert message in error.message
    assert hint in (error.hint or "")


def test_the_caret_stands_under_the_fault():
    with pytest.raises(boolang.CompileError) as caught:
        boolang.compile("first\n蛇\t\x1b {x\nlast")
    assert str(caught.value).splitlines()[:3] == [
        "<source>:2:5: this { is never closed",
        "  蛇 \\x1b {x",
        "          ^",
    ]


def test_text_before_the_first_role_is_refused():
    with pytest.raises(boolang.CompileError, match="variant 1 has text before"):
        boolang.compile(r"{|title}\@user hi")


@pytest.mark.parametrize(
    "source, message",
    [
        ("{a|b}" * 13, "4,096"),
        ("{a|b}" * 2000, "4,096"),
        ("|" * 1_000_000, "4,096"),
        ("{" * 201 + "}" * 201, "200"),
        ("é" * (4 << 20) + "x", "8 MiB"),
        ("x" * 70_000 + "{a|b}" * 12, "256 MiB"),
        (r"a~b\:1e999", "1,000,000"),
    ],
    ids=range(7),
)
def test_limits(source, message):
    with pytest.raises(boolang.LimitError, match=message):
        boolang.compile(source)


def test_programs_at_the_limits_compile():
    assert len(boolang.compile("{a|b}" * 13, max_variants=8192).loads) == 8192
    assert len(boolang.compile("|".join(map(str, range(4096)))).loads) == 4096
    assert len(boolang.compile("{a|b&c~d" * 200 + "}" * 200).loads) == 601


def test_filled_parameters_count_towards_the_text_limit():
    with pytest.raises(boolang.LimitError, match="256 MiB"):
        boolang.compile(r"\(x)" + "{a|b}" * 12).variants({"x": "x" * 70_000})


@pytest.mark.parametrize(
    "source, expected",
    [
        ("salt & pepper", [(6, "this & cuts the whole prompt in two")]),
        ("x {a~a}", [(5, "both sides of this ~ are the same")]),
        ("{a|b}&{a|b}", [(6, "both sides of this & are the same")]),
        (r"{salt & pepper}, salt \& pepper|a~", []),
        (r"{a\:2|b}~{a|b}", []),
        (SEVEN, []),
    ],
)
def test_warnings(source, expected):
    found = compile_source(source).warnings
    assert [(warning.span.column, warning.message) for warning in found] == expected


def test_compile_issues_its_warnings():
    with pytest.warns(boolang.BoolangWarning, match="cuts the whole prompt"):
        boolang.compile("salt & pepper")


def test_parameters():
    program = boolang.compile("+++\n[params]\nc = 3\n+++\n" + r"\(a) \(b) \(c)~\:\(w)")
    assert program.parameters == ("a", "b", "c", "w")
    assert program.variants({"a": "{x|y}", "b": r"\(a)"}) == [r"{x|y} \(a) 3", ""]
    with pytest.raises(boolang.OptionError, match="parameters a and b"):
        program.variants()


FRAGMENTS = [*"{}|&~^/\\[]a \n", r"\(x)", r"\:2", r"\:\(w)", r"\@user", r"\#", "+++\n", "n=2\n"]
FRAGMENTS += [r"\^1", r"\:auto", r"\[model m]", r"\[last 8]", r"\[last \(n)]", r"&\[judge j L]"]


@given(
    st.text()
    | st.text("+\n\r \ufeff\\{}|&~^/#@(:a")
    | st.lists(st.sampled_from(FRAGMENTS)).map("".join),
    st.sampled_from(["boolang", "promptarray"]),
)
def test_escaping_round_trips(text, dialect):
    assert boolang.compile(boolang.escape(text, dialect), dialect).loads == ((text,) * bool(text),)


@pytest.mark.parametrize("text", ["+++\nseed = 1\n+++\nx", "line\n", "\ufeffx"])
def test_escaped_text_survives_a_file(text, tmp_path):
    (tmp_path / "a.bool").write_text(boolang.escape(text) + "\n", encoding="utf-8")
    assert boolang.load(tmp_path / "a.bool").variants() == [text]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_people_save_them(newline, encoding, tmp_path):
    source = "\n+++ \nMax_Tokens = 5\n+++\né {a|b}\nc\n\\# a note\n\n"
    (tmp_path / "a.bool").write_text(source, encoding=encoding, newline=newline)
    assert boolang.load(tmp_path / "a.bool") == boolang.compile(
        "+++\nmax-tokens=5\n+++\né {a|b}\nc"
    )


def test_blanks_after_a_files_last_weight_are_dropped(tmp_path):
    (tmp_path / "a.bool").write_text("a ~b\\:2 \n \t\n", encoding="utf-8")
    assert boolang.load(tmp_path / "a.bool") == boolang.compile(r"a ~b\:2")


OPERANDS = st.sampled_from(["", "a", "b c", "a{x|y}", "{p~q}b{r&s}", r"\(name)"])
BINDING = {"boolang": ["|", "&", "~"], "promptarray": ["|^", "&/", "~"]}


@pytest.mark.parametrize("dialect", BINDING)
@given(data=st.data())
def test_precedence_agrees_with_the_fully_braced_form(dialect, data):
    levels = BINDING[dialect]
    operators = data.draw(st.text("".join(levels), min_size=1, max_size=7))
    operands = [data.draw(OPERANDS) for _ in range(len(operators) + 1)]
    flat = "".join(map("".join, zip(operands, [*operators, ""], strict=True)))
    explicit = trees.braced(operands, operators, levels)
    assert boolang.compile(flat, dialect) == boolang.compile(explicit, dialect)


@given(st.lists(st.sampled_from("|&"), min_size=1, max_size=5), st.data())
def test_a_weight_belongs_to_the_tightest_operator(operators, data):
    operands = [f"v{index}" for index in range(len(operators) + 1)]
    operands[data.draw(st.integers(0, len(operators)))] += r"\:2"
    flat = "".join(map("".join, zip(operands, [*operators, ""], strict=True)))
    explicit = trees.braced(operands, "".join(operators), BINDING["boolang"])
    assert boolang.compile(flat) == boolang.compile(explicit)


@given(trees.trees())
def test_variant_counts_and_op_order(tree):
    program = boolang.compile(trees.source(tree))
    assert len(program.variants()) == trees.count(tree) == len(program.combines) + 1
    live = set(range(len(program.loads)))
    for combine in program.combines:
        assert combine.left < combine.right and {combine.left, combine.right} <= live
        live.remove(combine.right)
    assert live == {0}


@given(st.text() | st.lists(st.sampled_from([*FRAGMENTS, "\ud800"])).map("".join))
def test_any_source_works_or_raises_our_error(source):
    try:
        program = boolang.compile(source)
    except boolang.BoolangError as error:
        assert str(error)
    else:
        assert boolang.loads(program.dumps()) == program
        assert len(program.variants({"x": "y"})) == len(program.loads)


def test_the_grammar_has_no_conflicts():
    log = Mock()
    build_parser(debug=True, debuglog=Mock(), errorlog=log)
    assert not log.warning.called


def test_threads_compile_independently():
    sources = [f"{{a{i}|b}}" * 3 + "{x}" * 300 for i in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(boolang.compile, sources)) == list(map(boolang.compile, sources))


def test_the_front_end_needs_neither_torch_nor_docstrings():
    script = (
        "import sys; from boolang.cli import main\n"
        "for arguments in ['--help'], ['disasm', '-e', 'a|b'], ['compile', '-e', 'a']:\n"
        "    main(arguments, standalone_mode=False)\n"
        "print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-OO", "-c", script], text=True)
    assert "0 |= 1" in output and output.endswith("[]\n")


def test_highlighting():
    from pygments.lexers import get_lexer_for_filename
    from pygments.token import Token

    source = "+++\nseed = 1\n+++\n\\@user {a~\\(b)\\:2}\\& \\# note\n"
    source += r"{~\[model m]\^0.8}{~\[last \(n)]\:auto}&\[judge j 5 stars]" + "\n"
    tokens = list(get_lexer_for_filename("prompt.bool").get_tokens(source))
    assert "".join(text for _, text in tokens) == source
    assert {
        (Token.Keyword, r"\@user"),
        (Token.Operator, "~"),
        (Token.Name.Variable, r"\(b)"),
        (Token.Literal.Number, "2"),
        (Token.Literal.String.Escape, r"\&"),
        (Token.Comment.Single, r"\# note"),
        (Token.Name.Class, "m"),
        (Token.Literal.Number, "0.8"),
        (Token.Name.Variable, r"\(n)"),
        (Token.Keyword.Constant, "auto"),
        (Token.Literal.String, " 5 stars"),
    } <= set(tokens)
    assert Token.Error not in dict(tokens)


def test_a_header_key_nested_without_end_is_refused_at_once():
    with pytest.raises(boolang.LimitError, match="nested deeper"):
        boolang.compile("+++\n" + "a." * 1_000_000 + "a = 1\n+++\ntext")
