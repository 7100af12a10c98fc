"""A Pygments lexer for `.bool` files."""

import re

from pygments.lexer import RegexLexer, bygroups, default, using
from pygments.lexers.configs import TOMLLexer
from pygments.token import (
    Comment,
    Error,
    Keyword,
    Name,
    Number,
    Operator,
    Punctuation,
    String,
    Text,
)

from ..common.terms import DEFAULT_DIALECT, DIALECTS, NAME, NUMBER, PARAM, ROLES, special_characters


class BoolangLexer(RegexLexer):
    name = "boolang"
    aliases = ["boolang", "bool"]
    filenames = ["*.bool"]

    tokens = {
        "root": [
            (
                r"(\s*\+\+\+[ \t]*\n)((?s:.*?))(^[ \t]*\+\+\+[ \t]*\n)",
                bygroups(Comment.Preproc, using(TOMLLexer), Comment.Preproc),
                "program",
            ),
            default("program"),
        ],
        "program": [
            (f"[^{re.escape(special_characters())}]+", Text),
            (f"[{re.escape(''.join(DIALECTS[DEFAULT_DIALECT]))}]", Operator),
            (r"[{}]", Punctuation),
            (r"\\#.*", Comment.Single),
            (PARAM, Name.Variable),
            (rf"\\@(?:{'|'.join(ROLES)})\b", Keyword),
            (rf"(\\[:^])(?:({NUMBER})|({PARAM}))", bygroups(Operator, Number, Name.Variable)),
            (r"(\\:)(auto)\b", bygroups(Operator, Keyword.Constant)),
            (
                rf"(\\\[ *model +)({NAME.pattern})( *\])",
                bygroups(Keyword, Name.Class, Keyword),
            ),
            (
                rf"(\\\[ *last +)(?:([0-9]+)|({PARAM}))( *\])",
                bygroups(Keyword, Number, Name.Variable, Keyword),
            ),
            (
                rf"(\\\[ *judge +)({NAME.pattern})( [^\\\]\n]+)(\])",
                bygroups(Keyword, Name.Class, String, Keyword),
            ),
            (rf"\\[{re.escape(''.join(map(special_characters, DIALECTS)))}\n]", String.Escape),
            (r"\\", Error),
        ],
    }
