"""Whether a reply still answers its message: it is about that message, and adds something."""

from collections.abc import Sequence

import numpy as np
import regex

from .encoders import embed
from .splitting import split

_ON_TOPIC = 0.25  # the least cosine between a reply and its message
_ALIKE = 0.6  # a message this near to the reply's own is no distractor
_SAME_QUESTION = 0.8
_STEM = 4  # letters

# Grammar, and the words that lead into a restatement. Yes, no and numbers say something.
_FILLER = regex.compile(
    r"""(?x) an? | the | an[dy] | or | but | so | if | whether | that | this | there | here | it
    | its | some | of | to | in | on | at | for | from | with | about | by | as | how | wh(?:at|y|o)
    | whe(?:n|re) | which | i | me | my | we | our | you | your | am | is | are | was | were | be
    | been | do | does | did | have | has | had | having | can | could | should | would | will
    | s | m | d | re | ve | ll | ask\w* | wonder\w* | want\w* | like | know | question | say\w*
    | said | seems | sounds | see | hear | understand | looking | trying | ok | okay | well"""
)


def answers(messages: Sequence[str], replies: Sequence[str], others: Sequence[str]) -> list[bool]:
    """For each reply, whether it answers its message.

    What is left of it without echoes must be near its message, and nearer than to all but a
    tenth of the `others` that ask something else, and one more.
    """
    # One call fills the cache in full batches.
    embed([*messages, *(sentence for reply in replies for sentence in split(reply))])
    distractors = embed(list(dict.fromkeys(others)))
    return [_answers(*pair, distractors) for pair in zip(messages, replies, strict=True)]


def _answers(message: str, reply: str, distractors: np.ndarray) -> bool:
    (own,), said = embed([message]), _stems(message)

    def is_echo(sentence: str) -> bool:
        asks_back = sentence.endswith("?") and embed([sentence])[0] @ own > _SAME_QUESTION
        return asks_back or _stems(sentence) <= said

    if not (rest := [sentence for sentence in split(reply) if not is_echo(sentence)]):
        return False
    gist = embed(rest).sum(0)
    gist /= np.linalg.norm(gist)
    rivals = distractors[distractors @ own < _ALIKE] @ gist
    return bool(gist @ own >= _ON_TOPIC and (rivals > gist @ own).sum() <= 1 + len(rivals) // 10)


def _stems(text: str) -> set[str]:
    words = regex.findall(r"\p{Han}|[^\W\p{Han}]+", text.lower())
    return {word.removesuffix("s")[:_STEM] for word in words if not _FILLER.fullmatch(word)}
