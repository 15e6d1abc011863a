"""Reading so that every part of an epoch is a fair sample of the corpus."""

import heapq
from collections import deque
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.randomness import key_of, spread
from ..corpus.corpus import Corpus, Stratum
from ..corpus.segments import ALL_READ, OpenSegment, RowChunk, SegmentCursor
from ..formats.reader import WHOLE, Segment
from .rotation import stretch_of
from .schedule import MOST_SEGMENTS_AHEAD, Assignment, Schedule, Strides, misfit

_WHOLE_LANES = 8  # a sequential file that feeds at least so many lanes gets them to itself


class _Route(NamedTuple):
    """What one track reads."""

    pieces: Array  # rows of a segment's number, the lane's share of it as `low` and `high`, and that share's weight
    key: int  # these two are those of each `Segment`
    turn: float


class Tracks(Schedule):
    """Splits a lane's segments into *tracks*, and reads all the tracks at once, each at its own pace.

    Every lane gets an equal share of each stratum. Its segments of one stratum are cut, in the order of their
    names, into a few tracks. A track reads its segments one after another, in a shuffled order. The next chunk comes
    from the track that has read the smallest part of its bytes, so all of them end together:

        time      0 ------------------------------ the end of the epoch
        track 0   |  a3  |  a0  |  a2  |  a1  |    small files a0 to a7, perhaps on two topics
        track 1   |  a6  |  a5  |  a7  |  a4  |
        track 2   |            B0             |    a large file, read faster

    At any time, each run of names and each kind of file therefore gives its true share of the text. `opened` is the
    width that the tracks were cut for, and `open` has an entry for each track.
    """

    def __init__(self, assignment: Assignment, opened: int, open: tuple[SegmentCursor, ...]) -> None:
        self._width = opened or assignment.width
        routes = _routes(assignment, self._width)
        if opened and len(open) != len(routes):
            raise misfit()
        self._tracks = [
            _Track(assignment, route, cursor or SegmentCursor(0), tracks=len(routes))
            for route, cursor in zip_longest(routes, open)
        ]
        self._due = sorted((track.progress, index) for index, track in enumerate(self._tracks) if track.open)

    @property
    def is_finished(self) -> bool:
        return not self._due

    @property
    def progress(self) -> float:
        unread = sum(max(0.0, 1 - progress) * self._tracks[index].weight for progress, index in self._due)
        return 1 - unread / max(1, sum(track.weight for track in self._tracks))

    @property
    def place(self) -> tuple[int, tuple[SegmentCursor, ...]]:
        return self._width, tuple(track.cursor for track in self._tracks)

    def take(self, quota: int) -> RowChunk:
        chunk = RowChunk()
        if self._due:
            _, index = heapq.heappop(self._due)
            track = self._tracks[index]
            track.fill(chunk, quota)
            if track.open:
                heapq.heappush(self._due, (track.progress, index))
        return chunk


class _Track:
    """Segments that are read one after another."""

    def __init__(self, assignment: Assignment, route: _Route, cursor: SegmentCursor, tracks: int) -> None:
        pieces, key, turn = route
        self._assignment, self._pieces, self._shuffle = assignment, pieces, (key, turn)
        self._edges = np.append(0, np.cumsum(pieces[:, 3]))
        self.weight = int(self._edges[-1])
        self._bytes_ahead, self._most_ahead = assignment.bytes_ahead // tracks, -(-MOST_SEGMENTS_AHEAD // tracks)
        self.open = deque([self._start(cursor)] if cursor.position < len(pieces) else [])  # and those fetched ahead

    @property
    def cursor(self) -> SegmentCursor:
        return self.open[0].cursor if self.open else SegmentCursor(len(self._pieces))

    @property
    def progress(self) -> float:
        return self._weight_read() / self.weight

    def fill(self, chunk: RowChunk, quota: int) -> None:
        if self._assignment.corpus.remote:
            self._fetch_ahead()
        if not self.open[0].fill(chunk, quota):
            following = self.open.popleft().position + 1
            if not self.open and following < len(self._pieces):
                self.open.append(self._start(SegmentCursor(following)))

    def _weight_read(self) -> float:
        segment = self.open[0]
        start, end = self._edges[segment.position : segment.position + 2].tolist()
        return float(start + (end - start) * segment.progress / ALL_READ)

    def _start(self, cursor: SegmentCursor) -> OpenSegment:
        number, low, high, _ = self._pieces[cursor.position].tolist()
        parts, numbers = self._assignment.corpus.find(np.array([number]))
        return self._assignment.open(Segment(int(parts[0]), int(numbers[0]), low, high, *self._shuffle), cursor)

    def _fetch_ahead(self) -> None:
        horizon = self._weight_read() + self._bytes_ahead
        while len(self.open) <= self._most_ahead and (position := self.open[-1].position + 1) < len(self._pieces):
            if self._edges[position] > horizon:
                break
            self.open.append(self._start(SegmentCursor(position)))


def _routes(assignment: Assignment, width: int) -> list[_Route]:
    """At most `width` tracks, shared out among the strata by weight."""
    keys = [key_of(assignment.key or 0, number) for number in range(len(assignment.corpus.strata))]
    strides = [_strides_in(stratum, assignment.strides) for stratum in assignment.corpus.strata]
    dealt = deal(assignment.corpus, assignment.key or 0, assignment.shard, assignment.lanes, assignment.strides)
    if len(dealt) > width:
        dealt = [np.concatenate(dealt)]
    counts, weights = [min(1, len(pieces)) for pieces in dealt], [int(pieces[:, 3].sum()) for pieces in dealt]
    while sum(counts) < width and (wanting := [at for at, pieces in enumerate(dealt) if counts[at] < len(pieces)]):
        counts[max(wanting, key=lambda at: weights[at] / counts[at])] += 1
    return [
        route
        for share in zip(dealt, counts, keys, strides, strict=False)
        if share[1]
        for route in _cut(assignment, *share)
    ]


def _cut(assignment: Assignment, pieces: Array, count: int, key: int, strides: Strides) -> list[_Route]:
    """Up to `count` tracks of about equal weight, each a run of these pieces."""
    ends = np.cumsum(pieces[:, 3])
    owners = np.arange(count) if count == len(pieces) else (2 * ends - pieces[:, 3]) * count // (2 * ends[-1])
    runs = np.split(pieces, np.flatnonzero(np.diff(owners)) + 1)
    routes = []
    for index, run in enumerate(runs):
        # All tracks take one order, each from another point of it. If the files are all sorted alike inside, the
        # tracks are then always at different depths.
        turn = (index / len(runs) + assignment.shard / assignment.lanes) % 1
        order = np.roll(strides.shuffled(partial(spread, key_of(key, "track")), len(run)), -int(turn * len(run)))
        routes.append(_Route(run[order], key_of(key, "inside"), turn))
    return routes


def deal(corpus: Corpus, key: int, shard: int, lanes: int, strides: Strides) -> list[Array]:
    """A shard's pieces of each stratum, as in `_Route`."""
    return [
        _deal(corpus, stratum, key_of(key, number), shard, lanes, _strides_in(stratum, strides))
        for number, stratum in enumerate(corpus.strata)
    ]


def _strides_in(stratum: Stratum, strides: Strides) -> Strides:
    return Strides(1, 1) if stratum.is_sequential else strides


def _deal(corpus: Corpus, stratum: Stratum, key: int, shard: int, lanes: int, strides: Strides) -> Array:
    """The pieces come in the order of their names. Neighbours in that order go to different lanes."""
    assert corpus.weights is not None
    segments = stratum.segments[strides.shuffled(partial(spread, key), len(stratum.segments))]
    weights = corpus.weights[segments]
    ends = _in_whole_lanes(weights, lanes) if stratum.is_sequential else np.cumsum(weights)
    start, end = stretch_of(ends, shard, lanes)
    ours = np.arange(start // WHOLE, -(-end // WHOLE) if start < end else 0)
    low, high = np.maximum(0, start - ours * WHOLE), np.minimum(WHOLE, end - ours * WHOLE)
    shares = np.maximum(1, weights[ours] * ((high - low) / WHOLE)).astype(np.int64)
    pieces: Array = np.column_stack([segments[ours], low, high, shares])[np.argsort(segments[ours])]
    return pieces


def _in_whole_lanes(weights: Array, lanes: int) -> Array:
    """Summed weights, with the edge between two files that each feed many lanes moved to the nearest edge of a lane.

    A lane across that edge would have to unpack both files, which is twice the work of its neighbours.
    """
    total, ends = int(weights.sum()), np.cumsum(weights) * lanes
    is_large = weights * lanes >= _WHOLE_LANES * total
    moved: Array = np.where(is_large & np.append(is_large[1:], False), (ends + total // 2) // total * total, ends)
    return moved
