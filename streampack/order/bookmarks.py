"""Bookmarks: how to build one window of a lane again. They save time; the position alone decides the data."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

_ALWAYS_KEPT = 6
_SAVED = (0, 1, 3, 5, 7)  # of a lane's, from the newest on. Only that is needed to go on; the others speed up `peek`.


class LaneId(NamedTuple):
    """One of the lanes of a pass."""

    pass_number: int
    number: int
    lanes: int
    tokens_before: int | None = 0  # trained in earlier passes over all ranks, if that is known


class SegmentCursor(NamedTuple):
    """Where a lane stands in a segment that it has open."""

    position: int  # of the segment, in the lane's list
    ordinal: int = 0  # of the next row
    progress: int = 0  # the share that has been read, in 65,536ths


class GroupCursor(NamedTuple):
    """Where a lane stands in one group of a source's files. Its schedule says what `opened` and `open` mean."""

    epoch: int = 0
    opened: int = 0
    open: tuple[SegmentCursor, ...] = ()
    origin: int = 0  # the epochs that had been read when the mixing counts began, in 65,536ths


class Cursor(NamedTuple):
    """Where a lane stands in one source."""

    groups: tuple[GroupCursor, ...] = ()  # one that is missing has not been begun
    stage: int = -1  # of the weight schedule, in which these counts were made; -1 asks for new ones
    tokens: int = 0
    bytes: int = 0


class Tally(NamedTuple):
    """How much of one source a lane's blocks hold in its pass, up to some block."""

    tokens: int = 0
    epochs: int = 0  # in 65,536ths


class Bookmark(NamedTuple):
    """All that is needed to build one window of a lane again, and to check that it came out the same.

    `cursors` are those at the window's start, or at the start of the one before if that left tokens over. For a window
    that holds text handed over at a change, they are from before that text was read. So reading on from them may
    repeat text, but never loses any.
    """

    lane: int
    window: int  # counted in its phase
    first_block: int
    leftover: int  # tokens carried over from the window before
    checksum: int  # of the window's tokens
    cursors: tuple[Cursor, ...]
    cursors_block: int  # the first block of the window that the cursors belong to
    phase: int = 0
    before: tuple[Tally, ...] = ()  # these two for each source, at the window's start and at its end
    after: tuple[Tally, ...] = ()
    blocks: int = 0  # in the window, if that is known

    def tallies_at(self, block: int) -> tuple[Tally, ...]:
        """A window's blocks are shuffled, so each of them holds about the same share of each source."""
        share = min(1.0, (block - self.first_block) / self.blocks) if self.blocks else 1.0
        pairs = zip(self.before, self.after, strict=True)
        return tuple(Tally(*(round(a + (b - a) * share) for a, b in zip(*pair, strict=True))) for pair in pairs)

    @property
    def needs_handover(self) -> bool:
        """Whether the window can only be built from the last one of the phase before."""
        return self.phase > 0 and self.window - bool(self.leftover) == 0


def next_block(slot: int, lane: int, lanes: int) -> int:
    """The lane's first block at or after a slot. Slot g is block g // lanes of lane g % lanes."""
    return (slot - lane + lanes - 1) // lanes


class Bookmarks:
    """Each lane's recent bookmarks, and ever fewer of the older ones, as another rank may lag by any amount."""

    def __init__(self, bookmarks: Iterable[Bookmark], phase: int) -> None:
        self._phase = phase
        self.by_lane: dict[int, list[Bookmark]] = {}
        self.earlier: dict[int, list[Bookmark]] = {}  # by lane, of the phases before this one
        for bookmark in bookmarks:
            self.add(bookmark)

    def __iter__(self) -> Iterator[Bookmark]:
        return chain(*self.earlier.values(), *self.by_lane.values())

    def add(self, bookmark: Bookmark) -> None:
        if bookmark.phase < self._phase:
            if bookmark not in (earlier := self.earlier.setdefault(bookmark.lane, [])):
                earlier.append(bookmark)
            return
        by_window = {other.window: other for other in (*self.by_lane.get(bookmark.lane, ()), bookmark)}
        oldest, newest = min(by_window), max(by_window)
        self.by_lane[bookmark.lane] = [
            by_window[window]
            for window in sorted(by_window)
            if window == oldest or newest - window < max(_ALWAYS_KEPT, 2 * (window & -window))
        ]

    def before(self, slot: int, lane: int, lanes: int) -> Bookmark | None:
        return newest_before(reversed(self.by_lane.get(lane, ())), slot, lanes)

    def to_save(self, slot: int, lanes: int, kept_phases: int) -> Iterator[Bookmark]:
        """Each lane's bookmarks up to the slot, and those of earlier phases that it needs or that are to be kept."""
        for lane in sorted({*self.by_lane, *self.earlier}):
            bookmark = self.before(slot, lane, lanes)
            needs_all = bookmark is None or bookmark.needs_handover
            yield from (mark for mark in self.earlier.get(lane, ()) if needs_all or mark.phase < kept_phases)
            yield from worth_saving(reversed(self.by_lane.get(lane, ())), slot, lanes)


def newest_before(newest_first: Iterable[Bookmark], slot: int, lanes: int) -> Bookmark | None:
    """The newest of a lane's bookmarks whose window was in use before the slot."""
    return next(worth_saving(newest_first, slot, lanes), None)


def worth_saving(newest_first: Iterable[Bookmark], slot: int, lanes: int) -> Iterator[Bookmark]:
    """That one, and a few before it."""
    used = (mark for mark in newest_first if mark.first_block < next_block(slot, mark.lane, lanes))
    return (mark for age, mark in enumerate(islice(used, _SAVED[-1] + 1)) if age in _SAVED)
