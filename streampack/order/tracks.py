"""Reading so that every part of an epoch is a fair sample of the corpus."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from math import fsum
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from .._util.arrays import Array
from .._util.randomness import key_of, spread
from ..corpus.corpus import Corpus, Stratum
from ..corpus.files import FileCorpus
from ..corpus.segments import ALL_READ, OpenSegment, RowChunk, SegmentCursor
from ..formats.mapped import periods
from ..formats.reader import WHOLE, Segment
from .laps import in_laps
from .rotation import stretch_of
from .schedule import MOST_SEGMENTS_AHEAD, Assignment, Schedule, Strides, misfit

_WHOLE_LANES = 8  # a sequential file that feeds at least so many lanes gets them to itself
_PASSED_FOR_READ = 16  # beyond what it may pass over at its start, a lane passes over so many bytes for each it reads
_MAPPED_LANES, _MAPPED_FILES = 4, 8  # see `_sharers`
_DEPTHS, _LEAST_SLICE = 32, 1 << 10  # files are sliced until all lanes together have so many, of so many bytes


class _Route(NamedTuple):
    """What one track reads."""

    pieces: Array  # rows of a segment's number, the lane's share of it as `low` and `high`, that share's weight,
    # and the `sharers` of a `Segment`
    key: int  # these two are those of each `Segment`
    turn: float
    # The rest is for a first piece that is a sequential file, in 65,536ths of it.
    lead: int | None = None  # if the track may enter it below the top: it reads this much from the top,
    depth: int = 0  # goes on from here,
    end: int = ALL_READ  # and stops where the next track began, if that has another slice of the file
    gap: int = 0  # how much it has left to read at last, after its other pieces


class Tracks(Schedule):
    """Splits a lane's segments into *tracks*, and reads all the tracks at once, each at its own pace.

    Every lane gets an equal share of each stratum. Its segments of one stratum are cut, in the order of their
    names, into a few tracks. A track reads its segments one after another, in the order of `laps`. The next chunk
    comes from the track that has read the smallest part of its bytes, so all of them end together:

        time      0 ------------------------------ the end of the epoch
        track 0   |  a3  |  a0  |  a2  |  a1  |    small files a0 to a7, perhaps on two topics
        track 1   |  a6  |  a5  |  a7  |  a4  |
        track 2   |            B0             |    a large file, read faster

    At any time, each run of names and each kind of file therefore gives its true share of the text. `opened` is the
    width that the tracks were cut for, and `open` has an entry for each track.

    Sequential files may be sorted inside. If their `Drift` says so, each track enters its first file at another depth,
    and reads last what it has passed over. Where there are tracks to spare, each gets a *slice* of a file:

        track 0   |      a0, from the top      |             a1             |
        track 1   | a2, 2nd half |             a3             | a2, 1st half|
        track 2   |                  B0, from 25% to 75%                    |
        track 3   |       B0, from 75% on      |        B0, up to 25%       |

    Passing over rows takes time, so beyond a bound a track first reads a little from the top. Rows keep their ordinals,
    and a cursor has those at which its track cut the file. So no row is lost or repeated, wherever the cuts fall.
    """

    def __init__(self, assignment: Assignment, opened: int, open: tuple[SegmentCursor, ...]) -> None:
        self._width = opened or assignment.width
        routes = _routes(assignment, self._width)
        if opened and len(open) != len(routes):
            raise misfit()
        # At how many it reads sequential files.
        self.depths = sum(route.lead is not None or bool(route.pieces[0, 4]) for route in routes)
        start = partial(_Track, assignment, len(routes))
        self._tracks = list(map(start, routes, open)) if opened else _begun(start, routes)
        self._delays = _delays(assignment, np.array([track.weight for track in self._tracks]))
        self._due = sorted(self._turn_of(index) for index, track in enumerate(self._tracks) if track.open)

    @property
    def is_finished(self) -> bool:
        return not self._due

    @property
    def segments(self) -> list[OpenSegment]:
        return [segment for track in self._tracks for segment in track.open]

    @property
    def progress(self) -> float:
        unread = sum(max(0.0, 1 - progress) * self._tracks[index].weight for _, index, progress in self._due)
        return 1 - unread / max(1, sum(track.weight for track in self._tracks))

    @property
    def place(self) -> tuple[int, tuple[SegmentCursor, ...]]:
        return self._width, tuple(track.cursor for track in self._tracks)

    def take(self, quota: int) -> RowChunk:
        chunk = RowChunk()
        if self._due:
            _, index, _ = heapq.heappop(self._due)
            track = self._tracks[index]
            track.fill(chunk, quota)
            if track.open:
                heapq.heappush(self._due, self._turn_of(index))
        return chunk

    def _turn_of(self, index: int) -> tuple[float, int, float]:
        """With its progress, since a source of several groups sums that up before each chunk."""
        progress = self._tracks[index].progress
        return progress + self._delays[index], index, progress


class _Track:
    """Segments that are read one after another. If it has a gap, its first one comes again as its last."""

    def __init__(self, assignment: Assignment, tracks: int, route: _Route, cursor: SegmentCursor) -> None:
        self._assignment, self._route, self.gap = assignment, route, cursor.gap
        self._pieces = pieces = np.vstack([route.pieces, route.pieces[:1]]) if route.gap else route.pieces
        self._places = np.column_stack(assignment.corpus.find(pieces[:, 0]))  # each one's part, and its number there
        weights = pieces[:, 3].astype(float)
        weights[0] *= (route.end - route.depth + (route.lead or 0)) / ALL_READ
        weights[len(route.pieces) :] *= route.gap / ALL_READ
        self._edges = np.append(0, np.cumsum(weights))
        self.weight = float(self._edges[-1])
        self._bytes_ahead, self._most_ahead = assignment.bytes_ahead // tracks, -(-MOST_SEGMENTS_AHEAD // tracks)
        self.open = deque([self._start(cursor)] if cursor.position < len(pieces) else [])  # and those fetched ahead

    @property
    def cursor(self) -> SegmentCursor:
        return replace(self.open[0].cursor, gap=self.gap) if self.open else SegmentCursor(len(self._pieces))

    @property
    def progress(self) -> float:
        return self._weight_read() / self.weight

    def fill(self, chunk: RowChunk, quota: int) -> None:
        if self._assignment.corpus.remote:
            self._fetch_ahead()
        segment, route = self.open[0], self._route
        if route.lead and self.gap is None and segment.progress >= route.lead:
            self.gap = segment.pass_to(route.depth)
        if not segment.fill(chunk, quota):
            self.gap = (0, 0) if route.gap and self.gap is None else self.gap  # the file ended within the lead
            following = self.open.popleft().position + 1
            if not self.open and following < len(self._pieces):
                self.open.append(self._start(self._top_of(following)))

    def _weight_read(self) -> float:
        position, progress, route = self.open[0].position, self.open[0].progress, self._route
        if position == len(route.pieces):
            progress -= route.lead or 0
        elif position == 0 and (self.gap or not route.lead):
            progress -= route.depth - (route.lead or 0)
        return float(self._edges.item(position) + self._pieces.item(position, 3) * max(0, progress) / ALL_READ)

    def _top_of(self, position: int) -> SegmentCursor:
        if position < len(self._route.pieces):
            return SegmentCursor(position)
        assert self.gap is not None
        return SegmentCursor(position, self.gap[0], stop=self.gap[1])

    def _start(self, cursor: SegmentCursor) -> OpenSegment:
        _, low, high, _, sharers = self._pieces[cursor.position].tolist()
        part, number = self._places[cursor.position].tolist()
        segment = Segment(part, number, low, high, self._route.key, self._route.turn, sharers)
        return self._assignment.open(segment, replace(cursor, gap=None))

    def _fetch_ahead(self) -> None:
        horizon = self._weight_read() + self._bytes_ahead
        while len(self.open) <= self._most_ahead and (position := self.open[-1].position + 1) < len(self._pieces):
            if self._edges[position] > horizon or (position == len(self._route.pieces) and self.gap is None):
                break
            self.open.append(self._start(self._top_of(position)))


def _delays(assignment: Assignment, weights: Array) -> list[float]:
    """For each track, a part of the progress that it makes with one chunk. It takes its turns so much later.

    Tracks that keep step would come sorted by name, or by the length of their rows. A window that ends within such a
    round would be skewed.
    """
    if assignment.is_of_old_pass or not len(weights):
        return [0.0] * len(weights)
    parts = np.argsort(spread(key_of(assignment.key or 0, "delays", assignment.shard), len(weights))) / len(weights)
    delays: list[float] = (parts * np.minimum(1, assignment.chunk_share * fsum(weights) / weights)).tolist()
    return delays


def _begun(start: Callable[[_Route, SegmentCursor], _Track], routes: list[_Route]) -> list[_Track]:
    """The tracks at the start of an epoch. A file's slices are begun from the last on, as each ends at the next."""
    tracks: list[_Track] = []
    passed = 0, 0
    for route in reversed(routes):
        tracks.append(track := start(route, SegmentCursor(0, stop=passed[1] if route.end < ALL_READ else None)))
        if route.end == ALL_READ:
            last_slice = track
        if route.lead == 0:
            last_slice.gap = passed = track.open[0].pass_to(route.depth)  # what the first slice passes over stays
    return tracks[::-1]


def unpacking(assignment: Assignment, members: Callable[[int], int]) -> tuple[float, float]:
    """The stored bytes of sequential files that a lane goes through in an epoch, and those that it uses.

    `members` says about how many a segment has. A map is counted as made by one rank for all.
    """
    corpus, passed, used = assignment.corpus, 0.0, 0.0
    assert corpus.weights is not None
    for route in _routes(assignment, assignment.width):
        for at, (number, low, high, _, sharers) in enumerate(route.pieces.tolist()):
            size, share = int(corpus.weights[number] * corpus.is_sequential[number]), (high - low) / WHOLE
            lead, end = route.lead or 0, route.end
            if sharers:
                count = members(number)
                passed += size * (2 * share + (low / WHOLE if count == 1 else periods(count, sharers) / 2 / count))
            else:
                passed += size * (1 if at else (end + lead + (lead + route.gap) * bool(route.gap)) / ALL_READ)
            used += size * share * (1 if at else (end - route.depth + lead + route.gap) / ALL_READ)
    return passed, used


def _routes(assignment: Assignment, width: int) -> list[_Route]:
    """At most `width` tracks, shared out among the strata by weight."""
    keys = [key_of(assignment.key or 0, number) for number in range(len(assignment.corpus.strata))]
    strides = [_strides_in(stratum, assignment.strides) for stratum in assignment.corpus.strata]
    dealt = deal(assignment.corpus, assignment.key or 0, assignment.shard, assignment.lanes, assignment.strides)
    pairs = zip(assignment.corpus.strata, dealt, strict=True)
    dealt = [np.column_stack([pieces, _sharers(assignment, stratum, pieces[:, 0])]) for stratum, pieces in pairs]
    if len(dealt) > width:
        dealt = [np.concatenate(dealt)]
    counts, weights = [min(1, len(pieces)) for pieces in dealt], [int(pieces[:, 3].sum()) for pieces in dealt]
    slices = _most_slices(assignment, dealt)
    counts = _shared_out(width, counts, weights, [int(most.sum()) for most in slices])
    routes: list[_Route] = []
    for pieces, count, key, own, most in zip(dealt, counts, keys, strides, slices, strict=False):
        cut, each = _cut(assignment, pieces, min(count, len(pieces)), key, own) if count else [], None
        if count > len(pieces):
            each = _shared_out(count, [1] * len(pieces), pieces[:, 3].tolist(), most.tolist())
        routes += _at_depths(assignment, cut, each or [1] * len(cut))
    return _with_leads(assignment, routes)


def _shared_out(total: int, counts: list[int], weights: list[int], most: list[int]) -> list[int]:
    """The counts, raised by weight until their sum is `total`."""
    while sum(counts) < total and (wanting := [at for at, count in enumerate(counts) if count < most[at]]):
        counts[max(wanting, key=lambda at: weights[at] / counts[at])] += 1
    return counts


def _sharers(assignment: Assignment, stratum: Stratum, segments: Array) -> Array:
    """For each file that is to be shared by a map, among about how many tracks; else 0. All lanes find the same.

    A map pays where many lanes would each unpack the whole file. A sorted file gets one only if it has the members for
    shares that are alike. Its slices are then free, so it gets one unless a lane has enough files to need none.
    """
    corpus, drift = assignment.corpus, assignment.drift
    if not drift.largest_mapped:
        return np.zeros_like(segments)
    assert isinstance(corpus, FileCorpus) and corpus.weights is not None
    sizes = corpus.weights[segments]
    lanes = sizes * assignment.lanes / stratum.weight
    pays = lanes * _MAPPED_FILES >= 1 if drift.has_members else (lanes >= _MAPPED_LANES) & (not drift.is_sorted)
    is_mapped = pays & corpus.can_be_mapped[segments] & (sizes <= drift.largest_mapped * np.minimum(1, lanes))
    slices = _DEPTHS * drift.has_members * sizes / stratum.weight
    return np.asarray(is_mapped * np.ceil(np.maximum(lanes, slices)), np.int64)


def _sizes_to_enter(assignment: Assignment, pieces: Array) -> Array:
    """The size of each piece's file if that is to be entered by passing over its top, and else 0."""
    corpus, largest = assignment.corpus, assignment.drift.largest
    assert corpus.weights is not None
    sizes = corpus.weights[pieces[:, 0]]
    if not largest:
        return np.zeros_like(sizes)
    return np.asarray(sizes * (corpus.is_sequential[pieces[:, 0]] & (sizes <= largest) & (pieces[:, 4] == 0)))


def _most_slices(assignment: Assignment, dealt: list[Array]) -> list[Array]:
    """Of each piece. On average, a slice begins in the middle of its file."""
    sizes = [_sizes_to_enter(assignment, pieces) for pieces in dealt]
    affordable = 2 * assignment.drift.at_start // max(1, sum(int(own.sum()) for own in sizes))
    found = []
    for pieces, own in zip(dealt, sizes, strict=True):
        wanted = -(-_DEPTHS // (assignment.lanes * max(1, len(pieces))))
        most = np.where(pieces[:, 4], wanted * assignment.drift.has_members, min(wanted, affordable) * (own > 0))
        found.append(np.maximum(1, np.minimum(most, pieces[:, 3] // _LEAST_SLICE)))
    return found


def _at_depths(assignment: Assignment, routes: list[_Route], slices: list[int]) -> Iterator[_Route]:
    """The tracks of a stratum, at depths that are evenly spaced over all of them and all the lanes."""
    shift = _spaced(assignment.lanes)[assignment.shard]
    for index, (route, count) in enumerate(zip(routes, slices, strict=True)):
        if not _sizes_to_enter(assignment, route.pieces[:1])[0]:
            yield from _in_shares(route, count) if count > 1 else [route]
            continue
        first = (_spaced(len(routes))[index] + shift / len(routes)) / count
        depths = [int((first + number / count) * ALL_READ) for number in range(count)]
        for depth, end in pairwise([*depths, ALL_READ]):
            yield route._replace(lead=0, depth=depth, end=end, gap=depths[0] * (end == ALL_READ))


def _in_shares(route: _Route, count: int) -> Iterator[_Route]:
    """With a map, a slice is just a smaller share."""
    ((number, low, high, weight, sharers),) = route.pieces.tolist()
    for edges in pairwise(low + (high - low) * at // count for at in range(count + 1)):
        yield route._replace(pieces=np.array([[number, *edges, weight // count, sharers]]))


@cache
def _spaced(count: int) -> list[float]:
    """0, 1 / count, 2 / count and so on, in an order in which any few neighbours are far apart."""
    return [rank / count for rank in np.argsort(spread(0, count)).tolist()]


def _with_leads(assignment: Assignment, routes: list[_Route]) -> list[_Route]:
    """The tracks that a lane cannot afford to enter at its start wait for their turn, and read from the top so far."""
    sizes = [int(_sizes_to_enter(assignment, route.pieces[:1])[0]) for route in routes]
    owed, pace = -assignment.drift.at_start * ALL_READ, _PASSED_FOR_READ * sum(sizes)
    for at, route in enumerate(routes):
        owed += sizes[at] * route.depth
        if owed > 0 and route.gap and route.gap == route.depth:  # slices are afforded, or there would be none
            lead = min(-(-owed // pace), route.depth)
            routes[at] = route._replace(lead=lead, gap=route.depth - lead)
    return routes


def _cut(assignment: Assignment, pieces: Array, count: int, key: int, strides: Strides) -> list[_Route]:
    """Up to `count` tracks of about equal weight, each a run of these pieces."""
    ends = np.cumsum(pieces[:, 3])
    owners = np.arange(count) if count == len(pieces) else (2 * ends - pieces[:, 3]) * count // (2 * ends[-1])
    runs = np.split(pieces, np.flatnonzero(np.diff(owners)) + 1)
    turns = [(index / len(runs) + assignment.shard / assignment.lanes) % 1 for index in range(len(runs))]
    if assignment.is_of_old_pass:  # its cursors count in this order, in which tracks can fall into step with the files
        shuffled = cache(partial(strides.shuffled, partial(spread, key_of(key, "track"))))
        orders = [np.roll(shuffled(len(run)), -int(turn * len(run))) for run, turn in zip(runs, turns, strict=True)]
    else:
        orders = in_laps(assignment, [run[:, 0] for run in runs], key_of(key, "track"), strides)
    inside = key_of(key, "inside")
    return [_Route(run[order], inside, turn) for run, order, turn in zip(runs, orders, turns, strict=True)]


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
