"""What every reader does: turn a segment into batches of rows, the same rows however it is batched."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

from .._util.threads import Pool, prefetch
from .long_text import abridged
from .stories import Stories

WHOLE = 1 << 32
_GOLDEN = 0x9E3779B9
_ROWS_AT_ONCE = 16
_BATCHES_AHEAD = 4  # a range's long last row takes further requests, which must not wait their turn


class Segment(NamedTuple):
    """A run of rows that can be opened by itself, and the share [low, high) of WHOLE that one lane reads of it."""

    part: int  # the file, or the shard of a dataset
    number: int
    low: int = 0
    high: int = WHOLE
    key: int | None = None  # shuffles its pieces, if its format lets them be read in any order
    turn: float = 0.0  # the share of those shuffled pieces that is moved from the front to the back
    sharers: int = 0  # if it is to be shared by stretches, as `formats.mapped` describes: among about how many

    def stripe(self, ordinals: Sequence[int]) -> list[int]:
        """Which of these rows lie in the share. Golden-ratio steps spread any share evenly over the rows."""
        low, high = self.low, self.high
        return [index for index, ordinal in enumerate(ordinals) if low <= ordinal * _GOLDEN % WHOLE < high]


@dataclass(frozen=True)
class BadRow:
    """Stands in for a row that cannot be read. The cause ends with the remedy, where there is one."""

    cause: str
    error: BaseException | None = field(default=None, compare=False)
    lacks_column: bool = False
    is_cut: bool = False  # whether the file breaks off in it, so that any number of rows may be missing


class Salvage(NamedTuple):
    """A text without its bad lines."""

    text: str
    faults: list[BadRow]


# A blank line between rows: neither trained on nor counted. Unlike an `object()`, it is the same in every process.
NOT_A_ROW = ...


class _Mark(Enum):
    """Stands in for a row."""

    FILTERED = "left out by the source's filter"


FILTERED = _Mark.FILTERED


def too_long(limit: int) -> BadRow:
    return BadRow(f"the row is longer than {limit:,} bytes. If it is meant to be, raise Source(max_row_bytes=...)")


def too_many(most: int, parts: str) -> BadRow:
    return BadRow(f"the row has more than {most:,} {parts}. If it is meant to, raise Source(max_row_bytes=...)")


class Stretch(NamedTuple):
    """Some rows of a segment, and how much of the segment's weight has been read before and after them."""

    ordinals: range
    before: float
    after: float


@dataclass
class RawRows:
    """Rows as they were read. Decoding comes later, so that rows for other lanes cost little."""

    items: Any  # a list, or Arrow data
    decode: Callable[[Any], list[Any]]  # for each item: a text, None, BadRow, Salvage, NOT_A_ROW or FILTERED
    places: Sequence[int]  # what `Reader.locate` turns into rows of the file
    stored: float  # how much of the segment's weight has been read, up to and with this batch
    ordinals: Sequence[int] = ()  # each row's number within the segment
    stretch: Stretch | None = None  # that these rows lie in
    head: int = 0  # how many of them lie in the file's `Head`
    stories: Stories | None = None  # the markers that may part each of them further
    opens_file: bool = False  # whether they are the first of an archive's member

    def select(self, indices: list[int]) -> "RawRows":
        is_run = bool(indices) and indices == list(range(indices[0], indices[0] + len(indices)))
        return replace(
            self,
            items=self.items[indices[0] : indices[-1] + 1] if is_run else take(self.items, indices),  # a view, in Arrow
            places=[self.places[index] for index in indices],
            ordinals=[self.ordinals[index] for index in indices],
            head=bisect_left(indices, self.head),
        )


def take(items: Any, indices: list[int]) -> Any:
    if not isinstance(items, list):
        try:
            return items.take(indices)
        except NotImplementedError:  # pyarrow cannot do that for runs, or for views inside another type
            items = items.to_pylist()
    return [items[index] for index in indices]


class Reader(ABC):
    """Reads one part of a corpus."""

    label: str
    counts_lines = False  # messages count lines from 1, as editors do, and rows from 0, as tables do
    is_worth_closing = False  # whether an open segment holds much memory, and can be opened again cheaply

    @property
    def in_ranges(self) -> bool:
        """Whether its segments are ranges of bytes. Where their batches end then depends on the storage."""
        return False

    @abstractmethod
    def batches(self, number: int) -> Iterator[RawRows]:
        """All the rows of one segment."""

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        """The lane's share of a segment, from the row with the ordinal `skip` on."""
        yield from share_of(self.batches(segment.number), segment, skip)

    def first_rows(self, segments: int = 1) -> Iterator[Any]:
        """For a sample. They are decoded a few at a time, so that a function of the user's sees few of them."""
        for batch in (batch for number in range(segments) for batch in self.batches(number)):
            batch.ordinals = batch.places
            for start in range(0, len(batch.places), _ROWS_AT_ONCE):
                some = batch.select(list(range(len(batch.places))[start : start + _ROWS_AT_ONCE]))
                yield from map(abridged, some.decode(some.items))
            if isinstance(batch.items, list) and batch.items and isinstance(batch.items[-1], BadRow):
                return  # it is too long, and its end may be a terabyte away

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        """As `read`, for remote storage: the rows begin to arrive at once, in the background."""
        return prefetch(self.read(segment, skip), network, _BATCHES_AHEAD)

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        """The share of a segment that is behind us after one of its rows.

        It sets the pace at which files are read, so it is part of the order. It must depend on the file's bytes
        alone, and never on where the file is stored.
        """
        assert stretch is not None
        share = (ordinal + 1 - stretch.ordinals.start) / len(stretch.ordinals)
        return (stretch.before + (stretch.after - stretch.before) * share) / weight

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        """The places of the rows between each two shares of the part. None if it can only be read from its start."""
        return None

    def between(self, places: range) -> Iterator[RawRows]:
        """The rows of one of those spans, and perhaps a few beside them."""
        raise NotImplementedError

    def locate(self, place: int) -> tuple[int, int]:
        """The row of a place, counted from 0, and the characters of that row that come before it."""
        return place, 0

    def label_of(self, place: int) -> str:
        """The file that a place lies in."""
        return self.label

    def describe(self, place: int, quickly: bool = False) -> str:
        """The file and row, for a message. `quickly` forbids reading the file to count its lines."""
        row = self.locate(place)[0]
        return f"{self.label}, line {row + 1}" if self.counts_lines else f"{self.label}, row {row}"


class Wrapper(Reader):
    """Makes other rows of those that another reader gives. Places keep their meaning."""

    def __init__(self, inner: Reader) -> None:
        self._inner, self.label, self.is_worth_closing = inner, inner.label, inner.is_worth_closing

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.read(Segment(0, number))

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        return self._inner.progress(segment, weight, stretch, ordinal, place)

    def locate(self, place: int) -> tuple[int, int]:
        return self._inner.locate(place)

    def label_of(self, place: int) -> str:
        return self._inner.label_of(place)

    def describe(self, place: int, quickly: bool = False) -> str:
        return self._inner.describe(place, quickly)


def share_of(batches: Iterator[RawRows], segment: Segment, skip: int) -> Iterator[RawRows]:
    """Numbers all the rows of a segment, and gives the lane's from the ordinal `skip` on."""
    end, stored = 0, 0.0
    for batch in batches:
        start, end = end, end + len(batch.places)
        batch.ordinals = range(start, end)
        if end == start:
            continue
        batch.stretch, stored = batch.stretch or Stretch(batch.ordinals, stored, batch.stored), batch.stored
        if end <= skip:
            continue
        if start < skip:
            batch = batch.select(list(range(skip - start, end - start)))
        if segment.high - segment.low == WHOLE:
            yield batch
        elif indices := segment.stripe(batch.ordinals):
            yield (batch := batch.select(indices))  # so that only the caller holds the rows


def spans_of(stripes: list[tuple[float, float]], size: float) -> list[range]:
    return [range(math.ceil(start * size), math.ceil(end * size)) for start, end in stripes]
