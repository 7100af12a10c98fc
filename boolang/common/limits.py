"""The size limits. Each is checked before the memory that it guards is spent."""

from .errors import LimitError, OptionError, Span

MIB = 1 << 20

MAX_VARIANTS = 4096  # each one is a row of logits at every step; `max_variants` raises it
MAX_NESTING = 200  # expansion copies each variant's pieces once a level
MAX_SOURCE_BYTES = 8 * MIB  # more text than any model's context holds
MAX_TEXT_BYTES = 256 * MIB  # all variants together, parameters filled in
MAX_BYTECODE_BYTES = 7 * MAX_TEXT_BYTES  # JSON spells a byte of text in at most six
MAX_BYTECODE_MARKS = 5_000_000  # JSON's , [ and {: each is an object in memory once it is read
MAX_HEADER_MARKS = 50_000  # TOML's = . , [ and {, likewise. Quoted text is cheap, and not counted.
MAX_DIGITS = 4300  # of a whole number; Python will not write a longer one
MAX_MODELS = 8  # names of models and judges in one program, since all are in memory together
MAX_LAST = 1_000_000_000  # the N of \[last N]; more than any model's context
MAX_CONSTRAINT_BYTES = MIB  # a larger grammar takes seconds to compile
MAX_REGEX_MATCH = 256  # characters that one regex ban can take back, and a stream must hold
MAX_REGEX_SIZE = 10_000  # characters of a regex ban, also with its counts written out
MAX_REGEX_SECONDS = 0.25  # for one search, since some patterns take exponential time
MAX_BACKTRACKS = 1000  # of one sample, or ten for each token asked for if that is more
MAX_WEIGHT = 1_000_000  # past this, float32 cannot tell w / (1 + w) from 1
LONGEST_TOKEN = 256  # characters; text that cannot fit even so is refused without tokenising it

_LARGEST_INTEGER = 10**MAX_DIGITS - 1


def has_too_many_digits(value: object) -> bool:
    return isinstance(value, int) and abs(value) > _LARGEST_INTEGER


def byte_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def check_source_size(size: int, name: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise LimitError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES // MIB} MiB")


def check_variant_count(count: int, limit: int, span: Span | None = None) -> None:
    if limit < 1:
        raise OptionError(f"max-variants must be 1 or more, not {limit}")
    if count > limit:
        raise LimitError(
            f"the program has more variants than the limit of {limit:,}",
            span,
            "groups side by side multiply: use fewer, or raise --max-variants",
        )


def check_model_count(count: int, span: Span | None = None) -> None:
    if count > MAX_MODELS:
        message = f"the program names more models and judges than the limit of {MAX_MODELS}"
        raise LimitError(message, span)


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise LimitError(
            f"the variants' text comes to {size // MIB:,} MiB, "
            f"more than the limit of {MAX_TEXT_BYTES // MIB} MiB",
            hint="each variant repeats the text around its groups: shorten it, or use fewer groups",
        )
