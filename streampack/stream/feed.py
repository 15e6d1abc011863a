"""One lane's rows from one corpus: slices from several open segments in turn, epoch after epoch."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice

from ..randomness import key_of
from ..sources.corpus import Corpus
from ..sources.reader import Batch, Segment
from ..sources.texts import Texts, texts_of
from ..threads import Ahead, Pool, report
from .bookmarks import Cursor
from .definition import Order
from .shares import Share

ROW_OVERHEAD = 16  # so that a window of tiny rows is not far larger in memory than one of ordinary ones
_OPEN_FILES = 16  # twice as many for a lone lane, whose batches have no other lanes to draw on
_BATCHES_AHEAD = 4
_MOST_FETCHED_AHEAD, _BYTES_FETCHED_AHEAD = 64, 16 << 20


@dataclass
class Slice:
    """Consecutive texts from one part."""

    part: int = 0
    texts: list[str] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    bytes: int = 0
    longest: int = 0
    remarks: Counter[str] = field(default_factory=Counter)

    @property
    def weight(self) -> int:
        return self.bytes + ROW_OVERHEAD * len(self.texts)


class _OpenSegment:
    """Where a slice ends depends on the rows alone, never on how a reader or library batched them."""

    def __init__(self, corpus: Corpus, segment: Segment, index: int, ordinal: int, network: Pool) -> None:
        self.index, self.ordinal = index, ordinal
        self._corpus, self._part = corpus, segment.part
        reader = corpus.reader(segment.part)
        self._activity = f"reading {reader.label}"
        self._batches: Iterator[Batch] = reader.read(segment, ordinal)
        if corpus.remote:
            # Several at a time: a range's long last row takes further requests, which must not wait their turn.
            batches = self._batches
            self._batches = chain.from_iterable(Ahead(iter(lambda: list(islice(batches, _BATCHES_AHEAD)), []), network))
        self._held = Texts([], [], [], [])
        self._totals = [0]  # the weight of the held texts before each
        self._at = 0

    def fill(self, slice: Slice, quota: int) -> bool:
        """Add rows until the slice weighs `quota`. False if the segment ends first."""
        slice.part = self._part
        while True:
            held, start = self._held, self._at
            end = bisect_left(self._totals, self._totals[start] + quota - slice.weight, lo=start)
            is_full = end < len(self._totals)
            self._at = end = min(end, len(held.texts))
            if end > start:
                slice.texts += held.texts[start:end]
                slice.places += held.places[start:end]
                slice.bytes += self._totals[end] - self._totals[start] - ROW_OVERHEAD * (end - start)
                slice.longest = max(slice.longest, *held.sizes[start:end])
                held.texts[start:end] = [""] * (end - start)  # a huge row must not outlive its window
                self.ordinal = held.ordinals[end - 1] + 1
                if slice.bytes:
                    self._corpus.saw_text(self._part)
            while held.remarks and (not is_full or held.remarks[-1].ordinal < self.ordinal):
                remark = held.remarks.pop()
                if remark.fault:
                    self._corpus.refuse_or_skip(self._part, remark)
                slice.remarks[remark.kind] += 1
            if is_full:
                return True
            report(self._activity)
            if (batch := next(self._batches, None)) is None:
                return False
            self._held, self._at = texts_of(batch, self._corpus.source.max_row_bytes), 0
            self._held.remarks.reverse()
            self._totals = list(accumulate(map(ROW_OVERHEAD.__add__, self._held.sizes), initial=0))
            batch.items = None  # the reader may hold on to its batch


class Feed:
    def __init__(self, corpus: Corpus, order: Order, key: int, lane: tuple[int, int], cursor: Cursor, network: Pool):
        self._corpus, self._order, self._key, self._network = corpus, order, key, network
        self._lane, self._lanes = lane
        open_files = corpus.source.open_files or max(_OPEN_FILES, 2 * _OPEN_FILES // self._lanes)
        self._width = open_files if order.shuffle else 1
        self.epoch, self._opened, self.tokens, self.bytes = cursor.epoch, cursor.opened, cursor.tokens, cursor.bytes
        self._share = self._deal()
        self._open = deque(self._start(index, ordinal) for index, ordinal in cursor.open)
        self._coming: deque[_OpenSegment] = deque()

    @property
    def cursor(self) -> Cursor:
        open = tuple((segment.index, segment.ordinal) for segment in self._open)
        return Cursor(self.epoch, self._opened, self.tokens, self.bytes, open)

    @property
    def is_done(self) -> bool:
        return self.epoch == self._order.epochs

    def take(self, quota: int) -> Slice:
        """The next turn's rows: about `quota` bytes, or fewer where a segment ends."""
        while len(self._open) < self._width and self._opened < len(self._share):
            self._open.append(self._coming.popleft() if self._coming else self._start(self._opened, 0))
            self._opened += 1
        if self._corpus.remote:
            self._fetch_ahead()
        slice = Slice()
        if self._open:
            segment = self._open.popleft()
            if segment.fill(slice, quota):
                self._open.append(segment)
        if not self._open and self._opened == len(self._share):
            self._corpus.check_not_empty()
            self.epoch, self._opened = self.epoch + 1, 0
            self._share = self._deal()
        return slice

    def _deal(self) -> Share:
        key = key_of(self._key, self.epoch) if self._order.shuffle else None
        # Shares rotate, so that a lane whose share holds no row gets one sooner or later.
        return Share(self._corpus, key, (self._lane + self.epoch) % self._lanes, self._lanes)

    def _start(self, index: int, ordinal: int) -> _OpenSegment:
        return _OpenSegment(self._corpus, self._share[index], index, ordinal, self._network)

    def _fetch_ahead(self) -> None:
        count = min(_MOST_FETCHED_AHEAD, max(2, _BYTES_FETCHED_AHEAD // self._corpus.segment_weight))
        for index in range(self._opened + len(self._coming), min(self._opened + count, len(self._share))):
            self._coming.append(self._start(index, 0))
