"""Reading a few segments at a time, in turn."""

from collections import deque

from .schedule import MOST_SEGMENTS_AHEAD, Assignment, Schedule, misfit
from .segments import ALL_READ, OpenSegment, RowChunk, SegmentCursor
from .shards import LaneShard


class Rotation(Schedule):
    """Takes equal chunks from the open segments in turn, and opens the shard's next segment when one ends.

    It needs no sizes and no list of the segments. It is fair when they are many and alike; otherwise the large ones
    are left over at the end. `opened` counts the segments opened so far, and `open` is in the order of their turns.
    """

    def __init__(self, assignment: Assignment, opened: int, open: tuple[SegmentCursor, ...]) -> None:
        self._assignment, self._opened = assignment, opened
        self._shard = LaneShard(assignment)
        if opened > len(self._shard):
            raise misfit()
        self._open = deque(map(self._start, open))
        self._coming: deque[OpenSegment] = deque()

    @property
    def is_finished(self) -> bool:
        return not self._open and self._opened == len(self._shard)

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
