"""Reading a few segments at a time, in turn, from a shard that needs no list of them."""

from collections import deque

import numpy as np

from .._util.arrays import Array
from .._util.randomness import ordering, permute
from ..corpus.segments import ALL_READ, OpenSegment, RowChunk, SegmentCursor
from ..formats.reader import WHOLE, Segment
from .schedule import MOST_SEGMENTS_AHEAD, Assignment, Schedule, misfit

_PAGE = 256
_NEAR = 100  # an edge within 1/_NEAR of a share from a segment's own moves there, to spare a file a second reader


class Rotation(Schedule):
    """Takes equal chunks from the open segments in turn, and opens the shard's next segment when one ends.

    It needs no sizes and no list of the segments. It is fair when they are many and alike; otherwise the large ones
    are left over at the end. `opened` counts the segments opened so far, and `open` is in the order of their turns.
    """

    def __init__(self, assignment: Assignment, opened: int, open: tuple[SegmentCursor, ...]) -> None:
        self._assignment, self._opened = assignment, opened
        self._shard = LaneShard(assignment)
        if opened > len(self._shard) or any(cursor.position >= opened for cursor in open):
            raise misfit()
        self._open = deque(map(self._start, open))
        self._coming: deque[OpenSegment] = deque()

    @property
    def is_finished(self) -> bool:
        return not self._open and self._opened == len(self._shard)

    @property
    def segments(self) -> list[OpenSegment]:
        return [*self._open, *self._coming]

    @property
    def progress(self) -> float:
        unread = sum(max(0, ALL_READ - segment.progress) for segment in self._open) / ALL_READ
        return (self._opened - unread) / max(1, len(self._shard))

    @property
    def place(self) -> tuple[int, tuple[SegmentCursor, ...]]:
        return self._opened, tuple(segment.cursor for segment in self._open)

    def take(self, quota: int) -> RowChunk:
        while len(self._open) < self._assignment.width and self._opened < len(self._shard):
            self._open.append(self._coming.popleft() if self._coming else self._start(SegmentCursor(self._opened)))
            self._opened += 1
        if self._assignment.corpus.remote:
            self._fetch_ahead()
        chunk = RowChunk()
        if self._open:
            segment = self._open.popleft()
            if segment.fill(chunk, quota):
                self._open.append(segment)
        return chunk

    def _start(self, cursor: SegmentCursor) -> OpenSegment:
        return self._assignment.open(self._shard[cursor.position], cursor)

    def _fetch_ahead(self) -> None:
        count = min(MOST_SEGMENTS_AHEAD, max(2, self._assignment.bytes_ahead // self._assignment.corpus.segment_weight))
        for position in range(self._opened + len(self._coming), min(self._opened + count, len(self._shard))):
            self._coming.append(self._start(SegmentCursor(position)))


class LaneShard:
    """The segments are shuffled and laid end to end, and each lane takes an equal stretch of their bytes.

        segments  |  7  | 2 |      5      |  0  | ...
        lanes     |    lane 0    |    lane 1    | ...

    A segment under an edge, 5 here, is shared by rows. So one big file feeds every lane.
    """

    def __init__(self, assignment: Assignment) -> None:
        corpus, key, index, lanes = assignment.corpus, assignment.key, assignment.shard, assignment.lanes
        self._corpus, self._key, self._strides = corpus, key, assignment.strides
        self._order: Array | None = None
        self._page: tuple[int, list[int], list[int]] = (-1, [], [])
        if corpus.weights is None:
            start, end = (corpus.segments * edge // lanes * WHOLE for edge in (index, index + 1))
        else:
            self._order = ordering(key, corpus.segments)
            start, end = stretch_of(np.cumsum(corpus.weights[self._order]), index, lanes)
        self._start, self._end = start, end  # in segments, times WHOLE

    def __len__(self) -> int:
        return -(-self._end // WHOLE) - self._start // WHOLE if self._start < self._end else 0

    def __getitem__(self, index: int) -> Segment:
        position = self._start // WHOLE + index
        page, offset = divmod(position, _PAGE)
        if self._page[0] != page:
            parts, numbers = self._corpus.find(self._shuffled(page))
            self._page = page, parts.tolist(), numbers.tolist()
        low, high = max(0, self._start - position * WHOLE), min(WHOLE, self._end - position * WHOLE)
        return Segment(self._page[1][offset], self._page[2][offset], low, high)

    def _shuffled(self, page: int) -> Array:
        positions = np.arange(page * _PAGE, min((page + 1) * _PAGE, self._corpus.segments))
        if self._order is not None:
            return self._order.take(positions)
        if self._key is None:
            return positions
        (length, at_once), count = self._strides, self._corpus.segments
        if length == 1:
            return permute(self._key, count, positions)
        # The segments of `at_once` strides take turns. Those that fill no such set stay last, from a random place on.
        sets, inside = np.divmod(positions, length * at_once)
        is_in_set = sets < (whole := count // (length * at_once))
        strides = permute(self._key, whole * at_once, (sets * at_once + inside % at_once)[is_in_set])
        positions[is_in_set] = strides * length + (inside // at_once)[is_in_set]
        return (positions + self._key % count) % count


def stretch_of(ends: Array, index: int, lanes: int) -> tuple[int, int]:
    """Where a lane's stretch starts and ends, in segments times WHOLE. `ends` are the segments' summed weights."""
    return _edge(ends, index, lanes), _edge(ends, index + 1, lanes)


def _edge(ends: Array, index: int, lanes: int) -> int:
    if index == lanes:
        return len(ends) * WHOLE
    total = int(ends[-1])
    segment = int(np.searchsorted(ends, total * index // lanes, side="right"))
    start = int(ends[segment - 1]) if segment else 0
    before, after = total * index - start * lanes, int(ends[segment]) * lanes - total * index  # times lanes
    if min(before, after) * _NEAR < total:
        return (segment + (after < before)) * WHOLE
    return segment * WHOLE + before * WHOLE // (before + after)
