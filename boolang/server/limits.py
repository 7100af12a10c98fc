"""What one request may cost. Each limit is checked before the work that it guards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..common.errors import ContextError, LimitError
from ..common.limits import MIB
from ..common.options import about_option
from ..common.terms import special_characters
from ..lexer import BOM
from ..syntax.header_text import CLOSING, OPENING

MAX_MARKS = 1000  # braces, operators and backslashes; compiling takes time by these, not by text
MAX_HEADER_CHARACTERS = 2048  # the TOML reader is slow, and it runs where requests are answered
MAX_MESSAGES = 1000
MAX_VARIANT_MESSAGES = 8000  # a message is templated and tokenised once for each variant
MAX_STOPS = 32  # each is searched for at every token
MAX_BANS = 1000
MAX_BAN_REGEXES = 32  # likewise searched for at every token
MAX_JUDGED_TOKENS = 64  # each is a text that the judge reads at every step
MAX_PHRASE_CHARACTERS = 200
MAX_TOOLS = 128  # as at OpenAI
MAX_TOOL_GRAMMAR = MIB  # characters
MAX_TOP_LOGPROBS = 20  # as at OpenAI
MAX_SPARE_CONNECTIONS = 512  # beside the queue's; a process may often open only 1,024 files
MAX_UPLOAD_BYTES = 64 * MIB  # of all unfinished uploads together
HEADER_SECONDS = 10  # for a connection's next request to get as far as its body
STALL_SECONDS = 60  # for a body to arrive, and for a client to read what it is sent
LAST_WORDS_SECONDS = 1  # at the end of a shutdown, for clients to read why their requests ended


def _limit(default: int, about: str) -> Any:
    return field(default=default, metadata={"about": about})


@dataclass(frozen=True)
class Limits:
    """The limits that have flags."""

    max_body_bytes: int = _limit(MIB, "Largest body, and most characters in all variants.")
    max_variants: int = _limit(64, "Most variants in a program.")
    max_prompt_tokens: int = _limit(8192, "Most prompt tokens in a request.")
    max_output_tokens: int = _limit(4096, "Largest max_tokens.")
    max_n: int = _limit(16, "Most samples in a request.")
    max_prompts: int = _limit(32, "Most prompts in a request, with one sample each.")
    max_queue: int = _limit(64, "Most requests running or waiting.")
    max_shutdown_seconds: int = _limit(20, "Time for running requests to finish after SIGTERM.")

    def check_prompt_tokens(self, tokens: int) -> None:
        check(tokens, self.max_prompt_tokens, "prompt tokens", "--max-prompt-tokens", ContextError)

    def check_option(self, name: str, value: Any) -> None:
        if name == "n":
            check(value, self.max_n, "samples", "--max-n")
        elif name == "max_tokens":
            check(value, self.max_output_tokens, "tokens of output", "--max-output-tokens")
        elif name == "judge_top_k":
            check(value, MAX_JUDGED_TOKENS, "tokens for a judge to weigh")
        elif most := {"stop": MAX_STOPS, "ban": MAX_BANS, "ban_regex": MAX_BAN_REGEXES}.get(name):
            check(len(value), most, f"entries in {name}")
            longest = max(map(len, value), default=0)
            check(longest, MAX_PHRASE_CHARACTERS, f"characters in an entry of {name}")

    def check_options(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            with about_option(name):
                self.check_option(name, value)


def check(
    amount: int, limit: int, what: str, flag: str | None = None, kind: type[LimitError] = LimitError
) -> None:
    if amount > limit:
        raise kind(
            f"{amount:,} {what} is more than the server's limit of {limit:,}",
            hint=flag and f"boolang serve {flag} raises the limit",
        )


def check_sources(sources: Sequence[str]) -> None:
    """Refuse source that would be slow to compile."""
    marks = sum(source.count(mark) for source in sources for mark in special_characters())
    check(marks, MAX_MARKS, "braces, operators and backslashes")
    for source in (source.removeprefix(BOM) for source in sources):
        opening = OPENING.match(source)
        if opening and (closing := CLOSING.search(source, opening.end())):
            check(closing.start(), MAX_HEADER_CHARACTERS, "characters of header")
