"""Which part of a corpus is read when. The stream's own schedule is run over segments that read nothing."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from .._util.arrays import Array, starts_of
from ..blocks.source_iterator import SourceIterator
from ..blocks.spec import LanePhase, StreamSpec
from ..corpus.corpus import Corpus
from ..corpus.resources import Resources
from ..corpus.segments import ALL_READ, ReadCache, Reading, RowChunk, SegmentCursor
from ..formats.reader import WHOLE, Segment
from ..order.bookmarks import Cursor, LaneId

PARTS = 5
_MOST_SEGMENTS, _MOST_LANES = 1 << 13, 32  # that are followed
_CHUNKS, _LEAST_CHUNKS = 1 << 13, 1 << 10  # in all the lanes, and in each
_GOLDEN = 0.6180339887


class ReadingOrder(NamedTuple):
    """For each stretch of an epoch, the share that comes from each of `PARTS` equal parts."""

    of_corpus: Array  # the parts of the corpus, in the order of its files
    of_files: Array  # the parts of each file, from its beginning to its end


def distance(shares: Array) -> float:
    """The most of any stretch that would have to come from another part for all the stretches to be alike."""
    return float(np.abs(shares - shares.mean(axis=0)).sum(axis=1).max() / 2)


def reading_order(spec: StreamSpec, number: int, ranks: int, stretches: int) -> ReadingOrder:
    """Of one source, in its first epoch. Of a large corpus, it follows a sample of the segments."""
    corpus = spec.sources[number].corpus
    lanes = max(ranks, -(-corpus.segments // _MOST_SEGMENTS))
    followed = min(lanes, _MOST_LANES, max(1, _MOST_SEGMENTS * lanes // corpus.segments))
    cache = _DryCache(corpus, 1 / (lanes * max(_LEAST_CHUNKS, _CHUNKS // followed)))
    tables = np.zeros((2, stretches, PARTS))
    for lane in (LaneId(0, at * lanes // followed, lanes) for at in range(followed)):
        if chunks := list(_chunks(spec, number, lane, cache)):
            sizes, *places = np.array(chunks).T
            times = (np.cumsum(sizes) - sizes / 2) / sizes.sum() * stretches
            for table, place in zip(tables, places, strict=True):
                np.add.at(table, (times.astype(int), np.minimum(PARTS - 1, place * PARTS).astype(int)), sizes)
    return ReadingOrder(*tables / np.maximum(tables.sum(axis=2, keepdims=True), 1e-300))


def _chunks(spec: StreamSpec, number: int, lane: LaneId, cache: "_DryCache") -> Iterator[tuple[float, float, float]]:
    phases = spec.phases(0)
    first = next(at for at, phase in enumerate(phases) if phase.weights[number])
    with closing(Resources(threads=1)) as resources:
        rows = SourceIterator(LanePhase(lane, (spec,), phases, first, resources, frozenset()), number, Cursor(), cache)
        while not (rows.is_done or rows.take(spec.order.buffer_bytes)[1]):
            pass
    yield from cache.chunks
    cache.chunks.clear()


class _DryCache(ReadCache):
    """Opens segments that only note what would be read. Sizes and places are shares of the whole corpus."""

    def __init__(self, corpus: Corpus, chunk_size: float) -> None:
        super().__init__()
        self.corpus, self.chunk_size = corpus, chunk_size
        self.chunks: list[tuple[float, float, float]] = []  # the size, the place in the corpus, and that in the file
        self._firsts, self._kinds = starts_of(corpus.counts).tolist(), corpus.kinds()
        self._edges = None if corpus.weights is None else np.append(0, np.cumsum(corpus.weights) / corpus.weights.sum())

    def open(self, reading: Reading, segment: Segment, cursor: SegmentCursor) -> Any:
        first, count = self._firsts[segment.part], int(self.corpus.counts[segment.part])
        indices = [first + segment.number, first + segment.number + 1, first, first + count]
        edges = [at / self.corpus.segments for at in indices] if self._edges is None else self._edges[indices].tolist()
        is_shuffled = segment.key is not None and self._kinds[segment.part] == "parquet"  # by its row groups
        if segment.sharers:  # as if the share were one stretch
            edges[:2] = (edges[0] + (edges[1] - edges[0]) * edge / WHOLE for edge in (segment.low, segment.high))
        return _DrySegment(
            self, cursor, 1 if segment.sharers else (segment.high - segment.low) / WHOLE, is_shuffled, edges
        )


class _DrySegment:
    """What a schedule uses of an `OpenSegment`. It has `ALL_READ` rows of one size."""

    def __init__(
        self, cache: _DryCache, cursor: SegmentCursor, share: float, is_shuffled: bool, edges: list[float]
    ) -> None:
        self.position, self.progress = cursor.position, cursor.ordinal
        self._cache, self._is_shuffled, self._edges = cache, is_shuffled, edges
        self._row_size = (edges[1] - edges[0]) * share / ALL_READ
        self._stop = ALL_READ if cursor.stop is None else cursor.stop

    def pass_to(self, depth: int) -> tuple[int, int]:
        start, self.progress = self.progress, max(self.progress, depth)
        return start, self.progress

    def fill(self, chunk: RowChunk, quota: int) -> bool:
        if self._row_size <= 0 or self.progress >= self._stop:
            return False
        start, end, file_start, file_end = self._edges
        rows = min(self._stop - self.progress, math.ceil(self._cache.chunk_size / self._row_size))
        # A chunk that takes much of its segment stands for all of that, so it is put anywhere in it.
        anywhere = len(self._cache.chunks) * _GOLDEN % 1
        place = start + (end - start) * (
            anywhere if self._is_shuffled else (self.progress + rows * anywhere) / ALL_READ
        )
        self._cache.chunks.append((rows * self._row_size, place, (place - file_start) / (file_end - file_start)))
        self.progress += rows
        return self.progress < self._stop
