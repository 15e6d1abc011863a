"""Taking rows from one segment, a chunk at a time."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain, islice

from .._util.threads import Prefetcher, report
from ..formats.reader import RawRows, Segment, Stretch
from ..formats.texts import Texts, texts_of
from ..sources.corpus import Corpus
from .bookmarks import SegmentCursor
from .resources import Resources

ROW_OVERHEAD = 16  # so that a window of tiny rows is not far larger in memory than one of ordinary ones
ALL_READ = 1 << 16  # the unit of a cursor's progress
_BATCHES_AHEAD = 4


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


class OpenSegment:
    """A segment that a lane is reading. Where a chunk ends depends on the rows alone, and not on their batches."""

    _batches: Iterator[RawRows] | None  # None while it is closed
    _held: Texts  # of the last batch
    _at: int  # how many of those have been taken
    _totals: list[int]  # the weight of the held texts before each
    _stretch: Stretch | None

    def __init__(self, corpus: Corpus, segment: Segment, cursor: SegmentCursor, lane: int, resources: Resources):
        self.position, self._ordinal, self.progress = cursor
        self._corpus, self._segment, self._lane, self._resources = corpus, segment, lane, resources
        self._reader, self._weight = corpus.reader(segment.part), corpus.weight_of(segment)
        self._close()

    @property
    def cursor(self) -> SegmentCursor:
        return SegmentCursor(self.position, self._ordinal, self.progress)

    def start(self) -> Iterator[RawRows]:
        """Open the segment if it is closed. A remote one begins to arrive in the background."""
        if self._batches is None:
            self._batches = batches = self._reader.read(self._segment, self._ordinal)
            if self._corpus.remote:
                # Several at a time: a range's long last row takes further requests, which must not wait their turn.
                several = iter(lambda: list(islice(batches, _BATCHES_AHEAD)), [])
                self._batches = chain.from_iterable(Prefetcher(several, self._resources.network))
        return self._batches

    def fill(self, chunk: RowChunk, quota: int) -> bool:
        """Add rows until the chunk weighs `quota`. False if the segment ends first."""
        chunk.part = part = self._segment.part
        if self._reader.is_worth_closing:
            self._resources.note_use(self, self._lane, self._close)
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
                self._ordinal = held.ordinals[end - 1] + 1
                if chunk.bytes:
                    self._corpus.saw_text(part)
            while held.issues and (not is_full or held.issues[-1].ordinal < self._ordinal):
                issue = held.issues.pop()
                if issue.fault:
                    self._corpus.refuse_or_skip(part, issue)
                chunk.issues[issue.kind] += 1
            if is_full:
                row = self._ordinal - 1, chunk.places[-1]
                self.progress = int(ALL_READ * self._reader.progress(self._segment, self._weight, self._stretch, *row))
                return True
            if not self._read_more():
                self._resources.forget(self)
                return False

    def _read_more(self) -> bool:
        report(f"reading {self._reader.label}")
        if (batch := next(self.start(), None)) is None:
            return False
        self._held, self._at, self._stretch = texts_of(batch, self._corpus.source.max_row_bytes), 0, batch.stretch
        self._held.issues.reverse()
        self._totals = list(accumulate(map(ROW_OVERHEAD.__add__, self._held.sizes), initial=0))
        batch.items = None  # the reader may hold on to its batch
        return True

    def _close(self) -> None:
        """Let go of all but the cursor."""
        self._batches, self._held, self._at, self._totals, self._stretch = None, Texts([], [], [], []), 0, [0], None
