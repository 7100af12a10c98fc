"""Holds a sample to its bans: refuses tokens, takes matches back, and delays what may yet go."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import regex

from ..common.ban_regexes import RegexBudget
from ..common.bans import UNSPACED_SCRIPTS, Match, Scan, matcher_for
from ..common.display import excerpt
from ..common.errors import LimitError, notes
from ..common.limits import MAX_BACKTRACKS
from ..explanation import TakenBack
from .exemptions import Exemptions
from .policy import NoTokenLeft
from .prompt import Prompt
from .transcript import Transcript

if TYPE_CHECKING:
    from .constraints import Constraint

_BACKTRACKS_A_TOKEN = 10
_LONGEST_LOOP = 500  # characters in which a repetition is looked for
_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]|[^\W{UNSPACED_SCRIPTS}]+")
_NO_TEXT = b"\xff<end>"  # so that a text which may not end here may still go on


class Bans:
    """What the samples of a job share."""

    def __init__(self, prompt: Prompt) -> None:
        options, self.model = prompt.options, prompt.model
        self.matcher = matcher_for(options.ban, options.ban_regex)
        self.backtracks = options.backtrack
        self.has_regexes = bool(options.ban_regex)
        self.limit = max(MAX_BACKTRACKS, _BACKTRACKS_A_TOKEN * options.max_tokens)
        self.budget = RegexBudget()
        last_line = "" if prompt.starts_reply else prompt.preceding_text.rpartition("\n")[2]
        self.start = Scan(in_string=last_line.replace('\\"', "").count('"') % 2 == 1)
        self.exemptions = Exemptions(prompt.request, self.matcher)


@dataclass
class Checkpoint:
    """A sample as it was before one of its tokens."""

    position: int
    transcript: Transcript
    constraint: "Constraint | None"
    scan: Scan
    is_free: bool
    """Whether the constraint, if any, leaves the wording to the model."""
    first_unsafe: int
    """From this position on, tokens could still be taken back."""
    repeating: Sequence[int] = ()
    """Earlier positions that a ban sent the sample back to, since which it has said nothing new."""
    bans_met: set[str] = field(default_factory=set)
    """Those with a match that began here."""
    refused: set[int] = field(default_factory=set)
    taken_back: list[TakenBack] = field(default_factory=list)
    may_retry: bool = False
    """Whether a refused token may have another way on, now that its first is a known dead end."""


class Backtracker:
    """One sample's. `here` is the position that is being drawn."""

    def __init__(self, bans: Bans, transcript: Transcript, constraint: "Constraint | None") -> None:
        self._bans = bans
        is_free = not constraint or constraint.is_free
        self.here = Checkpoint(
            0, transcript.copy(), constraint and constraint.copy(), bans.start, is_free, 0
        )
        self.safe = 0
        """How many tokens will stay."""
        self._checkpoints: dict[int, Checkpoint] = {}  # of the tokens after those
        self._offsets: list[int] = []  # in the scan, of each token
        self._character_starts: list[int] = []  # the token in which its first character began
        self._is_free: list[bool] = []
        self._tokens: list[int] = []
        # Texts from which every way on is banned. As texts, they hold for every split into tokens.
        self._dead_ends: list[bytes] = []
        self._dead_next: tuple[bytes, ...] = ()
        self._count, self._last_ban = 0, ""

    @property
    def is_refusing(self) -> bool:
        return bool(self.here.refused or self._dead_next) or not self._bans.backtracks

    def forbids(self, token: int, ahead: bool = False) -> bool:
        """With `ahead`, also a token that would be drawn and then taken back at once."""
        bans, here = self._bans, self.here
        if token in here.refused:
            return True
        if self._dead_next and self._bytes(token).startswith(self._dead_next):
            return True
        if (bans.backtracks and not ahead) or not here.is_free:
            return False
        # A token's spelling is cached, and decoding it in context is not.
        spelling = bans.model.spell(token)
        is_whole = not here.transcript.is_inside_character and "\ufffd" not in spelling
        if is_whole and not bans.matcher.completes(here.scan, spelling):
            return False
        for match in bans.matcher.completed_by(here.scan, here.transcript.peek(token)):
            if (
                match.ban not in bans.exemptions.in_forced_text
            ):  # or `push` decides, once more is known
                self._last_ban = match.ban
                return True
        return False

    def push(
        self,
        token: int,
        transcript: Transcript,
        constraint: "Constraint | None",
        *,
        is_last: bool,
        has_many_choices: bool,
    ) -> bool:
        """Read the token that was appended. Returns False if `here` has gone back instead."""
        before = self.here
        self._record(token)
        scan, matches = self._read(transcript, is_last)
        is_free = not constraint or constraint.is_free
        if is_free and not self._bans.backtracks:  # a constraint may know that the word goes on
            matches += [match for match in scan.unfinished_words if match.end > before.scan.length]
        for match in matches:
            if not self._is_exempt(match, transcript.written, scan.length, is_free):
                self._take_back(match, transcript)
                return False

        position = before.position + 1
        starts = [start for _, start in scan.partial if self._bans.backtracks]
        starts += [start for start in scan.regex_starts if start < scan.length]
        unsafe = [self._token_at(start) for start in starts]
        if scan.escape or transcript.is_inside_character:
            unsafe += [before.position] * (self._bans.backtracks or self._bans.has_regexes)
        is_answer = transcript.written or transcript.is_inside_character
        if is_answer and (transcript.is_holding or not (is_free and has_many_choices)):
            unsafe.append(before.position)  # a stop string or a dead end may still undo it
        repeating = self._repeating(transcript.written)
        unsafe += repeating
        # Going back to a token revives the matches that had begun before it.
        first = min((self._checkpoint(each).first_unsafe for each in unsafe), default=position)
        self.here = Checkpoint(
            position,
            transcript.copy(),
            constraint and constraint.copy(),
            scan,
            is_free,
            first,
            repeating,
        )
        self._update_dead_next()
        for stale in range(self.safe, position if is_last else first):
            del self._checkpoints[stale]
        self.safe = max(self.safe, position if is_last else first)
        return True

    def leave_dead_end(self, error: NoTokenLeft) -> None:
        """No token is left here, so the one before is refused."""
        here = self.here
        if here.may_retry:
            here.refused, here.may_retry = set(), False
            return
        if here.position == self.safe:
            raise error
        self._dead_ends.append(self._written_bytes())
        self._go_back(here.position - 1, here.transcript)

    def _record(self, token: int) -> None:
        here = self._checkpoints[self.here.position] = self.here
        is_inside = bool(here.scan.escape) or here.transcript.is_inside_character
        is_continued = is_inside and self._offsets[-1] == here.scan.length
        start = here.position - is_inside
        self._character_starts.append(self._character_starts[-1] if is_continued else start)
        self._offsets.append(here.scan.length)
        self._is_free.append(here.is_free)
        self._tokens.append(token)

    def _read(self, transcript: Transcript, is_last: bool) -> tuple[Scan, list[Match]]:
        bans = self._bans
        old, text = self.here.transcript.written, transcript.written
        if len(text) < len(old):  # a stop string has cut it, and so may have ended a word
            scan, matches = bans.matcher.read(bans.start, text, True, bans.budget)
            return scan, [m for m in matches if self._token_at(m.end - 1) >= self.safe]
        return bans.matcher.read(self.here.scan, text[len(old) :], is_last, bans.budget)

    def _token_at(self, offset: int) -> int:
        """The position of the token in which this character begins."""
        position = bisect_right(self._offsets, offset) - 1
        return self._character_starts[position] if self._offsets[position] == offset else position

    def _checkpoint(self, position: int) -> Checkpoint:
        return self._checkpoints[max(position, self.safe)]

    def _is_exempt(self, match: Match, text: str, length: int, is_free: bool) -> bool:
        """`text` ends at the offset `length`, and `is_free` is for what may follow it."""
        exemptions = self._bans.exemptions
        if not exemptions.has_structure:
            return False
        start, end = (len(text) - (length - offset) for offset in match[:2])
        last = bisect_right(self._offsets, match.end - 1) - 1
        around = [*self._is_free[last : last + 2], is_free][:2]
        if exemptions.is_structure(match, text, start, around):
            return True
        # A value is exempt only where the constraint leaves no other.
        start = exemptions.place(text[:start]).start
        for held in reversed(self._checkpoints.values()):
            if held.constraint and len(said := held.transcript.written) <= start:
                ends_word = text[end - 1].isalnum() and not text[end : end + 1].isalnum()
                return held.constraint.forces(text[len(said) : start], text[start:end], ends_word)
        return False

    def _take_back(self, match: Match, transcript: Transcript) -> None:
        self._last_ban = match.ban
        is_whole = self._bans.backtracks or match.is_regex
        target = self._checkpoint(self._token_at(match.start if is_whole else match.end - 1))
        if not target.is_free:
            self._dead_ends.append(self._written_bytes())
            target.may_retry = True
        elif is_whole:
            target.bans_met.add(match.ban)
            target = self._start_of_loop(match.ban, target) or target
        self._go_back(target.position, transcript)

    def _start_of_loop(self, ban: str, target: Checkpoint) -> Checkpoint | None:
        """Where the sample last met this ban, if it has only repeated itself from there to here.

        With "sorry" banned, "I'm really" goes on ", really", and meets it again for ever.
        """
        for earlier in map(self._checkpoint, target.repeating):
            said, text = earlier.transcript.written, target.transcript.written
            if ban in earlier.bans_met and _repeats(said, text, is_whole=True):
                return earlier
        return None

    def _repeating(self, text: str) -> list[int]:
        here = self.here
        earlier = map(self._checkpoint, [*here.repeating, *[here.position] * bool(here.bans_met)])
        return [each.position for each in earlier if _repeats(each.transcript.written, text)]

    def _go_back(self, position: int, transcript: Transcript) -> None:
        self._count += 1
        if self._count > self._bans.limit:
            raise LimitError(
                f"the ban {excerpt(self._last_ban)} has sent one sample back more than the limit "
                f"of {self._bans.limit:,} times",
                hint="loosen the ban, or ask for something that does not need those words",
            )
        if not self._bans.model.backend.caches_prefixes:
            notes.info("this model keeps no prefixes, so going back reads the prompt again")
        later = {self.here.position: self.here}
        later |= {at: self._checkpoints.pop(at) for at in range(position, len(self._tokens))}
        self.here = here = later.pop(position)
        here.taken_back += [each for at in sorted(later) for each in later[at].taken_back]
        text = transcript.written[len(here.transcript.written) :]
        here.taken_back.append(TakenBack(text, self._last_ban))
        here.refused.add(self._tokens[position])
        for records in (self._tokens, self._offsets, self._character_starts, self._is_free):
            del records[position:]
        self._update_dead_next()

    def _bytes(self, token: int) -> bytes:
        return self._bans.model.token_bytes[token] or _NO_TEXT

    def _written_bytes(self) -> bytes:
        return b"".join(map(self._bytes, self._tokens))

    def _update_dead_next(self) -> None:
        if self._dead_ends:
            written = self._written_bytes()
            ahead = (text for text in self._dead_ends if text.startswith(written))
            self._dead_next = tuple(text[len(written) :] for text in ahead if text != written)


def _repeats(said: str, text: str, is_whole: bool = False) -> bool:
    """Whether the words that the text adds to what was said have come lately, in that order.

    Unless the text `is_whole`, its last word may yet grow.
    """
    old, new = (
        "".join(f" {word}" for word in _WORD.findall(part.casefold()))
        for part in (said[-_LONGEST_LOOP:], text[len(said) :])
    )
    return len(text) - len(said) <= _LONGEST_LOOP and new + " " * is_whole in old + " "
