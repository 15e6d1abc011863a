"""Bookmarks: how to build one window of a lane again. They save time; the position alone decides the data."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

_ALWAYS_KEPT = 6


class LaneId(NamedTuple):
    """One of the lanes of a pass."""

    pass_number: int
    number: int
    lanes: int


class SegmentCursor(NamedTuple):
    """Where a lane stands in a segment that it has open."""

    position: int  # of the segment, in the lane's list
    ordinal: int = 0  # of the next row
    progress: int = 0  # the share that has been read, in 65,536ths


class Cursor(NamedTuple):
    """Where a lane stands in one source. Its schedule says what `opened` and the segments' indices mean."""

    epoch: int = 0
    opened: int = 0
    tokens: int = 0  # in this pass, for mixing
    bytes: int = 0
    open: tuple[SegmentCursor, ...] = ()


class Bookmark(NamedTuple):
    """All that is needed to build one window of a lane again, and to check that it came out the same."""

    lane: int
    window: int
    first_block: int
    leftover: int  # tokens carried over from the window before
    checksum: int  # of the window's tokens
    cursors: tuple[Cursor, ...]  # at the window's start; at the start of the one before if that left tokens over


def next_block(slot: int, lane: int, lanes: int) -> int:
    """The lane's first block at or after a slot. Slot g is block g // lanes of lane g % lanes."""
    return (slot - lane + lanes - 1) // lanes


class Bookmarks:
    """Each lane's recent bookmarks, and ever fewer of the older ones, as another rank may lag by any amount."""

    def __init__(self, bookmarks: Iterable[Bookmark] = ()) -> None:
        self.by_lane: dict[int, list[Bookmark]] = {}
        for bookmark in bookmarks:
            self.add(bookmark)

    def __iter__(self) -> Iterator[Bookmark]:
        return chain.from_iterable(self.by_lane.values())

    def add(self, bookmark: Bookmark) -> None:
        by_window = {other.window: other for other in (*self.by_lane.get(bookmark.lane, ()), bookmark)}
        oldest, newest = min(by_window), max(by_window)
        self.by_lane[bookmark.lane] = [
            by_window[window]
            for window in sorted(by_window)
            if window == oldest or newest - window < max(_ALWAYS_KEPT, 2 * (window & -window))
        ]

    def before(self, slot: int, lane: int, lanes: int) -> Bookmark | None:
        return newest_before(reversed(self.by_lane.get(lane, ())), slot, lanes)


def newest_before(newest_first: Iterable[Bookmark], slot: int, lanes: int) -> Bookmark | None:
    """The newest of a lane's bookmarks whose window was in use before the slot."""
    return next((mark for mark in newest_first if mark.first_block < next_block(slot, mark.lane, lanes)), None)
