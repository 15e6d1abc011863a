"""Where a lane stands. A cursor says that for one source, and a bookmark for one window."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec import Struct

from ..corpus.segments import SegmentCursor

_ALWAYS_KEPT = 6
_SAVED = (0, 3, 7)  # of a lane's, from the newest on. Only that is needed to go on; the others speed up `peek`.
_RUN_BYTES = 30  # about what a `RowRun` takes in a state
_MOST_ROW_BYTES = 200_000  # over all lanes, for one of those others


class LaneId(NamedTuple):
    """One of the lanes of a pass."""

    pass_number: int
    number: int
    lanes: int
    tokens_before: int | None = 0  # trained in earlier passes over all ranks, if that is known


class GroupCursor(Struct, frozen=True, omit_defaults=True):
    """Where a lane stands in one group of a source's files. Its schedule says what `opened` and `open` mean."""

    epoch: int = 0
    opened: int = 0
    open: tuple[SegmentCursor, ...] = ()
    origin: int = 0  # the epochs that had been read when the mixing counts began, in 65,536ths


class RowRun(Struct, frozen=True):
    """Rows of one segment that were read, and have not been handed out in full."""

    group: int
    epoch: int
    segment: dict[str, Any]
    phase: int  # whose settings made their tokens
    steps: list[int]  # from each row's ordinal to the next
    spans: list[list[int]]  # what is left of each; empty for a whole row


class Cursor(Struct, frozen=True, omit_defaults=True):
    """Where a lane stands in one source."""

    groups: tuple[GroupCursor, ...] = ()  # one that is missing has not been begun
    backlog: str = ""  # the rows that come before the groups go on, as `Backlog` packs them
    tokens: int | None = None  # these two are what the mixture has counted in this phase; None before it has begun
    bytes: int = 0
    repeated_tokens: int = 0  # at most so many come again, because the lane went back to here
    leftover: tuple[RowRun, ...] = ()  # these two only in a bookmark: the rows of the window's first tokens,
    held: tuple[RowRun, ...] = ()  # and the long rows whose blocks are spread over several windows


class Tally(Struct, frozen=True, omit_defaults=True):
    """How much of one source a lane's blocks hold in its pass, up to some block."""

    tokens: int = 0
    epochs: int = 0  # in 65,536ths


class Bookmark(Struct, frozen=True, omit_defaults=True):
    """All that is needed to build one window of a lane. Bookmarks save time; the position alone decides the data.

    `cursors` are those at the window's start, with the rows that the window before left over. Where such rows are many
    or slow to reach, they are the cursors of that earlier window instead. So reading on from them may repeat text, but
    never loses any.
    """

    lane: int
    window: int  # counted through the pass
    phase: int
    first_block: int
    cursors: tuple[Cursor, ...]
    cursors_block: int  # the first block of the window that the cursors belong to
    leftover: int = 0  # tokens carried over from the window before
    checksum: int | None = None  # of the window's tokens, once it has been built
    blocks: int = 0  # in the window, if that is known
    layout: int | None = None  # a checksum of which tokens lie in which block, if that is known
    before: tuple[Tally, ...] = ()  # these two for each source, at the window's start and at its end
    after: tuple[Tally, ...] = ()
    upgraded_at: int | None = None  # if another release made it: the lane's next block when this one took over
    leftover_sources: tuple[int, ...] = ()  # the source of each row in the cursors' `leftover`, in the window's order

    @property
    def needs_window_before(self) -> bool:
        return bool(self.leftover) and not self.leftover_sources

    @property
    def row_bytes(self) -> int:
        return sum(len(one.backlog) + _RUN_BYTES * len(one.leftover + one.held) for one in self.cursors)

    def tallies_at(self, block: int) -> tuple[Tally, ...]:
        """A window's blocks are shuffled, so each of them holds about the same share of each source."""
        share = min(1.0, (block - self.first_block) / self.blocks) if self.blocks else 1.0
        return tuple(
            Tally(round(a.tokens + (b.tokens - a.tokens) * share), round(a.epochs + (b.epochs - a.epochs) * share))
            for a, b in zip(self.before, self.after, strict=True)
        )


def next_block(slot: int, lane: int, lanes: int) -> int:
    """The lane's first block at or after a slot. Slot g is block g // lanes of lane g % lanes."""
    return (slot - lane + lanes - 1) // lanes


class Bookmarks:
    """Each lane's recent bookmarks, and ever fewer of the older ones, as another rank may lag by any amount."""

    def __init__(self, bookmarks: Iterable[Bookmark]) -> None:
        self.by_lane: dict[int, list[Bookmark]] = {}
        for bookmark in bookmarks:
            self.add(bookmark)

    def __iter__(self) -> Iterator[Bookmark]:
        return chain(*self.by_lane.values())

    def add(self, bookmark: Bookmark) -> None:
        by_window = {other.window: other for other in (*self.by_lane.get(bookmark.lane, ()), bookmark)}
        oldest, newest = min(by_window), max(by_window)
        self.by_lane[bookmark.lane] = [
            by_window[window]
            for window in sorted(by_window)
            if window == oldest or newest - window < max(_ALWAYS_KEPT, 2 * (window & -window))
        ]

    def before(self, slot: int, lane: int, lanes: int) -> Bookmark | None:
        """The newest of a lane's bookmarks whose window was in use before the slot."""
        return next(worth_saving(reversed(self.by_lane.get(lane, ())), slot, lanes), None)

    def to_save(self, slot: int, lanes: int) -> Iterator[Bookmark]:
        for lane in sorted(self.by_lane):
            yield from worth_saving(reversed(self.by_lane[lane]), slot, lanes)


def worth_saving(newest_first: Iterable[Bookmark], slot: int, lanes: int) -> Iterator[Bookmark]:
    """The newest bookmark whose window was in use before the slot, and a few before it."""
    used = (mark for mark in newest_first if mark.first_block < next_block(slot, mark.lane, lanes))
    for age, mark in enumerate(islice(used, _SAVED[-1] + 1)):
        if not age or (age in _SAVED and lanes * mark.row_bytes <= _MOST_ROW_BYTES):
            yield mark
