"""One lane's rows from one corpus: chunks from several open segments in turn, epoch after epoch."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice

from .._util.randomness import key_of
from .._util.threads import Pool, Prefetcher, report
from ..formats.reader import RawRows, Segment
from ..formats.texts import Texts, texts_of
from ..sources.corpus import Corpus
from .bookmarks import Cursor, LaneId
from .shards import LaneShard
from .spec import OrderConfig

ROW_OVERHEAD = 16  # so that a window of tiny rows is not far larger in memory than one of ordinary ones
_OPEN_FILES = 16  # twice as many for a lone lane, whose batches have no other lanes to draw on
_BATCHES_AHEAD = 4
_MOST_FETCHED_AHEAD, _BYTES_FETCHED_AHEAD = 64, 16 << 20


@dataclass
class RowChunk:
    """Consecutive texts from one part."""

    part: int = 0
    texts: list[str] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    bytes: int = 0
    longest: int = 0
    issues: Counter[str] = field(default_factory=Counter)

    @property
    def weight(self) -> int:
        return self.bytes + ROW_OVERHEAD * len(self.texts)


class _OpenSegment:
    """Where a chunk ends depends on the rows alone, never on how a reader or library batched them."""

    def __init__(self, corpus: Corpus, segment: Segment, index: int, ordinal: int, network: Pool) -> None:
        self.index, self.ordinal = index, ordinal
        self._corpus, self._part = corpus, segment.part
        reader = corpus.reader(segment.part)
        self._activity = f"reading {reader.label}"
        self._batches: Iterator[RawRows] = reader.read(segment, ordinal)
        if corpus.remote:
            # Several at a time: a range's long last row takes further requests, which must not wait their turn.
            batches = self._batches
            self._batches = chain.from_iterable(
                Prefetcher(iter(lambda: list(islice(batches, _BATCHES_AHEAD)), []), network)
            )
        self._held = Texts([], [], [], [])
        self._totals = [0]  # the weight of the held texts before each
        self._at = 0

    def fill(self, chunk: RowChunk, quota: int) -> bool:
        """Add rows until the chunk weighs `quota`. False if the segment ends first."""
        chunk.part = self._part
        while True:
            held, start = self._held, self._at
            end = bisect_left(self._totals, self._totals[start] + quota - chunk.weight, lo=start)
            is_full = end < len(self._totals)
            self._at = end = min(end, len(held.texts))
            if end > start:
                chunk.texts += held.texts[start:end]
                chunk.places += held.places[start:end]
                chunk.bytes += self._totals[end] - self._totals[start] - ROW_OVERHEAD * (end - start)
                chunk.longest = max(chunk.longest, *held.sizes[start:end])
                held.texts[start:end] = [""] * (end - start)  # a huge row must not outlive its window
                self.ordinal = held.ordinals[end - 1] + 1
                if chunk.bytes:
                    self._corpus.saw_text(self._part)
            while held.issues and (not is_full or held.issues[-1].ordinal < self.ordinal):
                issue = held.issues.pop()
                if issue.fault:
                    self._corpus.refuse_or_skip(self._part, issue)
                chunk.issues[issue.kind] += 1
            if is_full:
                return True
            report(self._activity)
            if (batch := next(self._batches, None)) is None:
                return False
            self._held, self._at = texts_of(batch, self._corpus.source.max_row_bytes), 0
            self._held.issues.reverse()
            self._totals = list(accumulate(map(ROW_OVERHEAD.__add__, self._held.sizes), initial=0))
            batch.items = None  # the reader may hold on to its batch


class SourceIterator:
    """Reads one lane's shard of a source, epoch after epoch, and can say at any time where it stands."""

    def __init__(self, corpus: Corpus, order: OrderConfig, key: int, lane: LaneId, cursor: Cursor, network: Pool):
        self._corpus, self._order, self._key, self._network = corpus, order, key, network
        self._lane, self._lanes = lane.number, lane.lanes
        open_files = corpus.source.open_files or max(_OPEN_FILES, 2 * _OPEN_FILES // self._lanes)
        self._width = open_files if order.shuffle else 1
        self.epoch, self._opened, self.tokens, self.bytes = cursor.epoch, cursor.opened, cursor.tokens, cursor.bytes
        self._shard = self._deal()
        self._open = deque(self._start(index, ordinal) for index, ordinal in cursor.open)
        self._coming: deque[_OpenSegment] = deque()

    @property
    def cursor(self) -> Cursor:
        open = tuple((segment.index, segment.ordinal) for segment in self._open)
        return Cursor(self.epoch, self._opened, self.tokens, self.bytes, open)

    @property
    def is_done(self) -> bool:
        return self.epoch == self._order.epochs

    def take(self, quota: int) -> RowChunk:
        """The next turn's rows: about `quota` bytes, or fewer where a segment ends."""
        while len(self._open) < self._width and self._opened < len(self._shard):
            self._open.append(self._coming.popleft() if self._coming else self._start(self._opened, 0))
            self._opened += 1
        if self._corpus.remote:
            self._fetch_ahead()
        chunk = RowChunk()
        if self._open:
            segment = self._open.popleft()
            if segment.fill(chunk, quota):
                self._open.append(segment)
        if not self._open and self._opened == len(self._shard):
            self._corpus.check_not_empty()
            self.epoch, self._opened = self.epoch + 1, 0
            self._shard = self._deal()
        return chunk

    def _deal(self) -> LaneShard:
        key = key_of(self._key, self.epoch) if self._order.shuffle else None
        # Shards rotate, so that a lane whose shard holds no row gets one sooner or later.
        return LaneShard(self._corpus, key, (self._lane + self.epoch) % self._lanes, self._lanes)

    def _start(self, index: int, ordinal: int) -> _OpenSegment:
        return _OpenSegment(self._corpus, self._shard[index], index, ordinal, self._network)

    def _fetch_ahead(self) -> None:
        count = min(_MOST_FETCHED_AHEAD, max(2, _BYTES_FETCHED_AHEAD // self._corpus.segment_weight))
        for index in range(self._opened + len(self._coming), min(self._opened + count, len(self._shard))):
            self._coming.append(self._start(index, 0))
