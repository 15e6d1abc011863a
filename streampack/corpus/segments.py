"""Taking rows from one segment, a chunk at a time."""

import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, compress
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from .._util.randomness import key_of
from .._util.threads import report
from ..errors import BadRowError, ChangedDataError, DataError, warn_once
from ..formats.filters import Filter
from ..formats.reader import RawRows, Segment, Stretch
from ..formats.rows import Convert
from ..formats.texts import Texts, texts_of
from .assistants import Decoded
from .corpus import Corpus
from .resources import Resources

ROW_OVERHEAD = 16  # so that a window of tiny rows is not far larger in memory than one of ordinary ones
ALL_READ = 1 << 16  # the unit of a cursor's progress
_NO_TEXTS = Texts([], [], [], [])


class SegmentCursor(Struct, frozen=True, omit_defaults=True):
    """Where a lane stands in a segment that it has open."""

    position: int  # of the segment, in the lane's list
    ordinal: int = 0  # of the next row
    progress: int = 0  # the share that has been read, in 65,536ths
    stop: int | None = None  # the ordinal before which this reading ends, if that is not the segment's end
    gap: tuple[int, int] | None = None  # the ordinals that its track has passed over, and reads last


class Origin(NamedTuple):
    """One reading of a segment of a source."""

    group: int
    epoch: int
    segment: Segment


class RowChunk(Struct):
    """Texts from one segment."""

    part: int = 0  # numbered through all the sources of the run
    source: int = 0  # the index of its source
    texts: list[Any] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    ordinals: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    bytes: int = 0
    issues: defaultdict[str, int] = field(default_factory=partial(defaultdict, int))
    damaged_file: str | None = None  # if damage has ended the segment
    may_repeat: bool = False  # whether the rows may have been read before, in a file that this one replaces
    processor: Any = None  # None for plain text
    filter: Filter | None = None  # that its rows have passed
    key: int = 0  # of the processor's random choices for this part, in this epoch
    origin: Origin | None = None
    phase: int = 0  # whose settings make its tokens
    first_row: int = 0  # a lane numbers the rows that it takes

    of_rows: ClassVar[tuple[str, ...]] = ("texts", "places", "ordinals", "sizes")  # the lists with an entry for each

    @property
    def weight(self) -> int:
        return self.bytes + ROW_OVERHEAD * len(self.texts)

    def keep(self, is_kept: list[bool]) -> None:
        for name in self.of_rows:
            setattr(self, name, list(compress(getattr(self, name), is_kept)))
        self.bytes = sum(self.sizes)

    def without_texts(self) -> "RowChunk":
        return replace(self, texts=[None] * len(self.texts))

    def row(self, index: int) -> "RowChunk":
        """One row, which keeps none of the others alive."""
        one: dict[str, Any] = {name: [getattr(self, name)[index]] for name in ("texts", "places", "ordinals", "sizes")}
        return replace(self, first_row=self.first_row + index, **one)


class GoneError(Exception):
    """A window of an earlier phase cannot be built again, because it read from a part that is gone."""

    def __init__(self, part: int) -> None:
        self.part = part


class Reading(NamedTuple):
    """The circumstances in which a lane reads a corpus."""

    corpus: Corpus
    lane: int
    resources: Resources
    group: int  # of its source
    epoch: int
    first_part: int  # the number that its first part has in the run
    removed: frozenset[int]  # parts that count as empty
    gone: frozenset[int]  # parts that must not be touched
    processor: Any
    key: int  # of the processor's random choices in this epoch

    def label(self, chunk: RowChunk, segment: Segment) -> None:
        """Note in a chunk where its rows come from."""
        chunk.part, chunk.processor = self.first_part + segment.part, self.processor
        chunk.filter = self.corpus.options.filter
        chunk.key, chunk.origin = self.key_of(segment), Origin(self.group, self.epoch, segment)

    def key_of(self, segment: Segment) -> int:
        return key_of(self.key, self.first_part + segment.part) if self.processor else 0


class OpenSegment:
    """A segment that a lane is reading. Where a chunk ends depends on the rows alone, and not on their batches."""

    _batches: Iterator[Decoded] | None  # None while it is closed
    _held: Texts  # of the last batch
    _at: int  # how many of those have been taken
    _totals: list[int]  # the weight of the held texts before each
    _stretch: Stretch | None

    def __init__(self, reading: Reading, segment: Segment, cursor: SegmentCursor) -> None:
        self.position, self._ordinal, self.progress = cursor.position, cursor.ordinal, cursor.progress
        self._stop = cursor.stop
        self._reading, self._corpus, self._segment = reading, reading.corpus, segment
        self._part = reading.first_part + segment.part
        self._reader, self._weight = self._corpus.reader(segment.part), self._corpus.weight_of(segment)
        self.close()
        if self._part not in reading.removed and self._part not in reading.gone:
            self._open()

    @property
    def cursor(self) -> SegmentCursor:
        return SegmentCursor(self.position, self._ordinal, self.progress, self._stop)

    @property
    def slice(self) -> "_Slice":
        return self._reading, self._segment, self._stop

    def fill(self, chunk: RowChunk, quota: int) -> bool:
        """Add rows until the chunk weighs `quota`. False if the segment ends first."""
        self._reading.label(chunk, self._segment)
        if self._part in self._reading.removed:
            return False
        if self._part in self._reading.gone:
            raise GoneError(self._part)
        if self._reader.is_worth_closing:
            self._reading.resources.note_use(self, self._reading.lane)
        try:
            if self._fill(chunk, quota):
                return True
        except BadRowError:
            raise
        except DataError as error:
            if not self._corpus.passes_over(error):
                raise self._corpus.with_way_on(self._segment.part, error) from error.__cause__
            chunk.damaged_file = self._reader.label
            warn_once(f"skipping the rest of a damaged file. {error}", topic=f"damage in {self._reader.label}")
        return False

    def pass_to(self, depth: int) -> tuple[int, int]:
        """Go on at the row in which this share of the segment ends. Gives the ordinals that were passed over.

        Which row that is may differ between decompressors, so only the ordinals may be relied on later.
        """
        start = self._ordinal
        if self._part in self._reading.removed or self._part in self._reading.gone or depth <= self.progress:
            return start, start
        self.close()
        try:
            for batch in (batches := self._raw_batches()):
                self._corpus.report_reading(self._reader.label)
                rows = list(zip(batch.ordinals, batch.places, strict=True))
                passed = bisect_right(rows, depth, key=partial(self._progress_after, batch.stretch))
                self._ordinal = rows[passed - 1][0] + 1 if passed else self._ordinal
                if passed < len(rows):
                    self._open(chain([batch.select(list(range(passed, len(rows))))], batches))
                    break
        except DataError as error:
            if not self._corpus.passes_over(error):  # else `fill` meets it again, and counts it
                raise self._corpus.with_way_on(self._segment.part, error) from error.__cause__
        self.progress = depth
        return start, self._ordinal

    def _progress_after(self, stretch: Stretch | None, row: tuple[int, int]) -> int:
        return int(ALL_READ * self._reader.progress(self._segment, self._weight, stretch, *row))

    def _raw_batches(self) -> Iterator[RawRows]:
        """A remote segment begins to arrive in the background."""
        if self._stop is not None and self._ordinal >= self._stop:
            return iter(())
        where, network = (self._segment, self._ordinal), self._reading.resources.network
        batches = self._reader.read_ahead(*where, network) if self._corpus.remote else self._reader.read(*where)
        return batches if self._stop is None else _before(self._stop, batches)

    def _open(self, batches: Iterator[RawRows] | None = None) -> Iterator[Decoded]:
        if self._batches is None:
            corpus, resources, processor = self._corpus, self._reading.resources, self._reading.processor
            batches, convert = batches or self._raw_batches(), processor.convert if processor else None
            key = self._reading.key_of(self._segment)
            runs_python = bool(convert or callable(corpus.options.text))
            if runs_python and resources.assistants:
                self._batches = resources.assistants.ahead(batches, corpus, convert, key)
            else:
                self._batches = map(
                    partial(_decoded, corpus, convert, key, resources if runs_python else None), batches
                )
        return self._batches

    def _fill(self, chunk: RowChunk, quota: int) -> bool:
        part = self._segment.part
        while True:
            held, start = self._held, self._at
            end = bisect_left(self._totals, self._totals[start] + quota - chunk.weight, lo=start)
            is_full = end < len(self._totals)
            self._at = end = min(end, len(held.texts))
            if end > start:
                chunk.texts += held.texts[start:end]
                chunk.places += held.places[start:end]
                chunk.ordinals += held.ordinals[start:end]
                chunk.sizes += held.sizes[start:end]
                chunk.bytes += self._totals[end] - self._totals[start] - ROW_OVERHEAD * (end - start)
                held.texts[start:end] = [""] * (end - start)  # a huge row must not outlive its window
                self._ordinal = held.ordinals[end - 1] + 1
                if chunk.bytes:
                    self._corpus.saw_text(part)
            while held.issues and (not is_full or held.issues[-1].ordinal < self._ordinal):
                issue = held.issues.pop()
                if issue.fault:
                    self._corpus.refuse_or_skip(part, issue)
                chunk.issues[issue.kind] += 1
            if count := bisect_left(held.filtered, self._ordinal) if is_full else len(held.filtered):
                chunk.issues["filtered_rows"] += count
                del held.filtered[:count]
            if is_full:
                self.progress = self._progress_after(self._stretch, (self._ordinal - 1, chunk.places[-1]))
                return True
            if not self._read_more():
                return False

    def _read_more(self) -> bool:
        self._corpus.report_reading(self._reader.label)
        if (decoded := next(self._batches or self._open(), None)) is None:
            return False
        (self._held, self._stretch), self._at = decoded, 0
        self._corpus.noted(self._held).issues.reverse()
        self._totals = list(accumulate(map(ROW_OVERHEAD.__add__, self._held.sizes), initial=0))
        return True

    def close(self) -> None:
        """Let go of all but the cursor."""
        self._batches, self._held, self._at, self._totals, self._stretch = None, _NO_TEXTS, 0, [0], None


Opener = Callable[[Segment, SegmentCursor], OpenSegment]
_Row = tuple[Any, int, int]  # the text, its place and its size
_Slice = tuple[Reading, Segment, int | None]  # with the cursor's `stop`


class ReadCache:
    """What one lane has open or in memory of one source. It outlasts a phase, and never changes what is read.

    Without it, each step of a weight schedule would have to skip through every compressed file again.
    """

    def __init__(self) -> None:
        self._kept: dict[_Slice, OpenSegment] = {}
        self._rows: dict[tuple[Origin | None, Any, Filter | None], dict[int, _Row | None]] = {}  # then by ordinal

    def open(self, reading: Reading, segment: Segment, cursor: SegmentCursor) -> OpenSegment:
        found = self._kept.pop((reading, segment, cursor.stop), None) if self._kept else None
        return found if found and found.cursor == cursor else OpenSegment(reading, segment, cursor)

    def keep_segments(self, segments: Iterable[OpenSegment]) -> None:
        """They stay open for the next phase."""
        self._kept |= {segment.slice: segment for segment in segments}

    def drop_segments(self, is_outdated: Callable[[Reading], bool]) -> None:
        self._kept = {key: segment for key, segment in self._kept.items() if not is_outdated(key[0])}

    def keep_row(self, chunk: RowChunk, index: int) -> None:
        rows = self._rows.setdefault((chunk.origin, chunk.processor, chunk.filter), {})
        rows[chunk.ordinals[index]] = chunk.texts[index], chunk.places[index], chunk.sizes[index]

    def forget_rows(self) -> None:
        self._rows = {}

    def add_row(self, chunk: RowChunk, reading: Reading, segment: Segment, ordinal: int, wanted: Iterable[int]) -> bool:
        """Add a row that was read before. If it must be read again, so are the other `wanted` rows of its segment.

        False if the filter has changed since, and now leaves it out.
        """
        if not chunk.texts:
            reading.label(chunk, segment)
        rows = self._rows.setdefault((chunk.origin, chunk.processor, chunk.filter), {})
        if ordinal not in rows:
            self._read_again(reading, segment, missing := set(wanted) - rows.keys())
            rows |= dict.fromkeys(missing - rows.keys() if chunk.filter else ())
        if ordinal not in rows:
            raise ChangedDataError(
                f"The data changed since this state was saved: {reading.corpus.reader(segment.part).label} lacks a "
                "row that had been read ahead. Restore it. Or pass allow_changes='files', and leave the file out with "
                "Source(exclude=...), or rename it to have it read anew."
            )
        if (row := rows.pop(ordinal)) is None:
            chunk.issues["filtered_rows"] += 1
            return False
        text, place, size = row
        chunk.texts.append(text)
        chunk.places.append(place)
        chunk.ordinals.append(ordinal)
        chunk.sizes.append(size)
        chunk.bytes += size
        return True

    def _read_again(self, reading: Reading, segment: Segment, wanted: set[int]) -> None:
        if segment.number >= max(1, reading.corpus.counts[segment.part]):
            raise ChangedDataError("This state names rows beyond the end of a file. Use an earlier checkpoint.")
        rows, last = OpenSegment(reading, segment, SegmentCursor(0, min(wanted))), max(wanted)
        has_more = True
        while has_more and rows.cursor.ordinal <= last:
            # No row weighs less than this, so little is read beyond the last one.
            has_more = rows.fill(chunk := RowChunk(), ROW_OVERHEAD * min(last + 1 - rows.cursor.ordinal, 1 << 12))
            for index, ordinal in enumerate(chunk.ordinals):
                if ordinal in wanted:
                    self.keep_row(chunk, index)


def _before(stop: int, batches: Iterator[RawRows]) -> Iterator[RawRows]:
    for batch in batches:
        is_last = batch.ordinals[-1] + 1 >= stop
        if count := bisect_left(batch.ordinals, stop):
            yield batch.select(list(range(count))) if is_last else batch
        if is_last:
            return


def _decoded(corpus: Corpus, convert: Convert | None, key: int, timed: Resources | None, batch: RawRows) -> Decoded:
    began = time.perf_counter()
    if timed:
        report(f"running a function or a processor on {corpus.label}, which PackedLoader(processes=2) may speed up")
    texts = texts_of(batch, corpus.limits, convert, key, keeps_long=True)
    batch.items = None  # the reader may hold on to its batch
    if timed:
        timed.function_seconds += time.perf_counter() - began
    return texts, batch.stretch
