"""A constraint as a grammar for llguidance. It needs no model, so a bad one is refused at once."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .ban_regexes import compile_regex
from .errors import LimitError, OptionError
from .json_grammar import json_rule
from .limits import MAX_CONSTRAINT_BYTES, MIB, byte_size
from .options import CONSTRAINTS, Options, about_option, flag_name

_ASCII_CLASSES = "dw"  # \d and \w, as in JavaScript and JSON Schema


def grammar_of(options: Options) -> str | None:
    """The options' constraint in Lark's notation, checked, or None if they have none."""
    name = next((name for name in CONSTRAINTS if getattr(options, name) not in (None, ())), None)
    if name is None:
        return None
    with about_option(name):
        return checked_grammar(_as_lark(options), name)


def _as_lark(options: Options) -> str:
    if options.choices:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in options.choices)
        return f"start: CHOICE\nCHOICE: {' | '.join(literals)}"
    if options.regex is not None:
        from llguidance import regex_to_lark

        _check_text(options.regex, "regex")
        pattern = f"/{regex_to_lark(options.regex, _ASCII_CLASSES)}/" if options.regex else '""'
        return f"start: {pattern}"
    return f"start: {json_rule(options.json_schema or {})}"


def check_without_model(options: Options) -> None:
    """Refuse a bad constraint or a bad regex ban."""
    grammar_of(options)
    with about_option("ban_regex"):
        for pattern in options.ban_regex:
            compile_regex(pattern)


def forced_texts(schema: Any) -> list[str]:
    """The markup and the keys in JSON of this schema, which the model does not word."""
    texts, unread = ['{"": [,]}'], [schema]
    while unread:
        part = unread.pop()
        if isinstance(part, Mapping):
            constants = [part.get("const"), *_items(part.get("enum"))]
            names = [*_items(part.get("properties")), *_items(part.get("required"))]
            names += [key for each in constants if isinstance(each, Mapping) for key in each]
            texts += [name for name in names if isinstance(name, str)]
        unread += (
            part.values() if isinstance(part, Mapping) else part if isinstance(part, list) else ()
        )
    return texts


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Mapping | list) else []


def checked_grammar(lark: str, option: str) -> str:
    from llguidance import LLMatcher

    _check_text(lark, option)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(whole_grammar(lark))
    if is_error:
        raise refusal(option, messages[0])
    return lark


def whole_grammar(lark: str, after_space: bool = False) -> str:
    """`after_space` is for a tokenizer that will drop the first token's leading space."""
    # Left alone, llguidance would allow only one way of splitting a fixed text into tokens.
    lead = '" " ' * after_space
    outer = f'%llguidance {{"no_forcing": true}}\nstart: {lead}@constraint'
    return json.dumps(
        {"grammars": [{"lark_grammar": outer}, {"name": "constraint", "lark_grammar": lark}]}
    )


def refusal(option: str, complaint: str) -> OptionError:
    """llguidance's complaint, less its pointers into a grammar that the user never wrote."""
    cause = re.split(r"\n\s*\d+ \|", complaint)[0]
    cause = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: ", "", cause)
    return OptionError(f"{flag_name(option)} cannot be used: {cause.strip()[:500]}")


def _check_text(text: str, option: str) -> None:
    if byte_size(text) > MAX_CONSTRAINT_BYTES:
        limit = f"{MAX_CONSTRAINT_BYTES // MIB} MiB"
        raise LimitError(f"{flag_name(option)} is larger than the limit of {limit}")
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"{flag_name(option)} is not UTF-8 text")
