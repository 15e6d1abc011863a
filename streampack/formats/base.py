"""What the readers of files share."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from .._util import limits
from .._util.threads import cached
from ..errors import DamagedFileError
from ..storage.base import File
from ..storage.content import (
    HEAD_BYTES,
    NUL_RUN,
    NUL_RUN_CAUSE,
    Content,
    HeadCounter,
    is_blank,
    is_plain_utf8,
    too_blank,
)
from .fields import decode_utf8
from .options import ReadOptions
from .reader import BadRow, RawRows, Reader, Segment, Stretch


class FileReader(Reader):
    """Reads one file from its start.

    The plan goes by the file's name and size, and may have cut it into more `segments`. The others are then empty.
    """

    def __init__(self, file: File, format: str, options: ReadOptions, segments: int, segment_bytes: int) -> None:
        self.file, self.format, self.options = file, format, options
        self.segments, self.segment_bytes = segments, segment_bytes
        self.label = file.label
        self.limit, self.most_parts = options.max_row_bytes, limits.most_parts(options.max_row_bytes)

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.from_start(Content(self.file)) if number == 0 else iter(())

    def from_start(self, content: Content) -> Iterator[RawRows]:
        """All the rows of the file."""
        raise NotImplementedError

    def survey(self) -> list[int] | None:
        """Look into the file while planning. Gives its segments' weights, if the plan by size does not suit it."""
        return [self.file.size] if self.segments > 1 else None


class RangedReader(FileReader):
    """A reader of text that can start in the middle of a file, if the file's first bytes allow."""

    counts_lines = True

    @cached
    def in_ranges(self) -> bool:
        # A row's side goes by its place, which must then not depend on how the file was planned.
        needs_offsets = self.options.side is not None and self.segment_bytes > 0
        return (self.segments > 1 or needs_offsets) and self.can_enter(self.file.read(0, HEAD_BYTES))

    def can_enter(self, head: bytes) -> bool:
        return is_plain_utf8(self.file, head, self.options.encoding)

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.in_range(*self.range_of(number)) if self.in_ranges else super().batches(number)

    def in_range(self, start: int, end: int) -> Iterator[RawRows]:
        """The rows that belong to these bytes."""
        raise NotImplementedError

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        """As `File.chunks`. A range is too short to show by itself that it lies in too long a run of blank lines."""
        reach = start + limits.BLANK_BYTES + 1
        chunks = self.file.chunks(start, end)
        first = next(chunks, b"")
        if reach <= self.file.size and is_blank(first) and self.file.read(start, reach).isspace():
            raise too_blank(self.label)
        return preceded(first, chunks)

    def survey(self) -> list[int] | None:
        return None if self.segments == 1 or self.in_ranges else super().survey()

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        if not self.in_ranges:
            return super().progress(segment, weight, stretch, ordinal, place)
        return min(1.0, (self.offset_of(place) - self.range_of(segment.number)[0]) / weight)

    def offset_of(self, place: int) -> int:
        """About where in the file reading stands at the row with this place."""
        return place

    def range_of(self, number: int) -> tuple[int, int]:
        if self.segments == 1:
            return 0, self.file.size
        return number * self.segment_bytes, min((number + 1) * self.segment_bytes, self.file.size)


def preceded(first: bytes, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """It lets go of the first as it hands that over, since many ranges wait at once with their first rows."""
    return chain(map(list.pop, [[first]]), chunks)


def in_batches(
    rows: Iterator[tuple[Any, int, float | None, int]], decode: Callable[[Any], list[Any]], content: Content
) -> Iterator[RawRows]:
    """Gathers the rows of a parser. Those before any damage are given before it is raised.

    Each row comes with its place; if it is to end a batch, with the bytes of the content that have been parsed; and
    with its size. Where batches end decides which rows a run from release 0.2 holds out, so that must stay the same.
    """
    items: list[Any] = []
    places: list[int] = []
    sizes: list[int] = []
    head = HeadCounter(content)

    def batch(stored: float) -> RawRows:
        nonlocal items, places, sizes
        made = RawRows(items, decode, places, stored, head=head.count(sizes))
        items, places, sizes = [], [], []
        return made

    try:
        for item, place, parsed, size in rows:
            items.append(item)
            places.append(place)
            sizes.append(size)
            if parsed is not None:
                del item  # only the batch may hold a huge row
                yield batch(content.stored_before(parsed))
    except DamagedFileError:
        yield batch(content.stored_bytes)
        raise
    yield batch(content.stored_bytes)


def sizes_of(rows: list[bytes | BadRow]) -> Iterator[int]:
    return (0 if isinstance(row, BadRow) else len(row) for row in rows)


def decode_text(data: bytes, may_end_file: bool = True) -> str | BadRow:
    """For bytes that are trained on as they stand in the file. Lines must come with their ends."""
    if 0 in data and NUL_RUN in data:
        return BadRow(NUL_RUN_CAUSE, is_cut=may_end_file and data.endswith(NUL_RUN))
    return decode_utf8(data, may_end_file=may_end_file)
