"""Where to cut a text that is longer than the model's context."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

SMALLEST_WINDOW = 8  # tokens
_MARGIN_SHARE = 8  # an eighth of a window, at each cut end, is context and is not predicted


def windows(
    places: Sequence[int], length: int, room: int, most: int
) -> Iterator[tuple[slice, slice]]:
    """The tokens that each window shows, and which of the sorted places it predicts.

    Every place is predicted once, and no window predicts more than `most`.
    """
    margin = room // _MARGIN_SHARE
    first = 0
    while first < len(places):
        start = max(0, min(places[first] - margin, length - room))
        end = min(start + room, length)
        last = min(bisect_left(places, end if end == length else end - margin), first + most)
        yield slice(start, end), slice(first, last)
        first = last
