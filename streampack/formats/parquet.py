"""Parquet."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from .._util.randomness import spread
from .._util.threads import Pool, cached, prefetch
from ..errors import DamagedFileError
from ..storage.base import File, RandomAccess
from .arrow import BATCH_BYTES, explained
from .base import FileReader
from .columns import TextColumn
from .reader import WHOLE, RawRows, Segment, Stretch, spans_of, too_long

_MOST_BATCH_ROWS = 2048
_BUFFER_BYTES = 128 << 10
_BLOCK_BYTES = 2 << 20


class _Block(NamedTuple):
    """What one request brought."""

    span: range  # that it is a part of
    start: int
    data: bytes


class _FetchedAhead:
    """Fetches spans of a file's bytes in the order given, one block ahead of a reader that goes through them."""

    def __init__(self, file: File, spans: Iterator[range], network: Pool) -> None:
        self._left: deque[range] = deque(maxlen=1)  # the span that the reader has last left
        self._file, self._blocks = file, prefetch(_blocks(file, spans, self._left), network)
        self._block: _Block | None = None

    def wait(self) -> None:
        """For the first block."""
        self._block = next(self._blocks, None)

    def move_to(self, span: range) -> None:
        """Go on to a later span. What is left of the present one is fetched no further."""
        while self._block and self._block.span != span:
            self._left.append(self._block.span)
            self._block = next(self._blocks, None)

    def read(self, start: int, end: int) -> bytes:
        """Bytes outside the present span, or before its present block, are fetched now."""
        data = b""
        while (block := self._block) and start < end and block.start <= start < block.span.stop:
            if more := block.data[start - block.start : end - block.start]:
                data, start = data + more, start + len(more)
            else:
                self._block = next(self._blocks, None)
        return data + self._file.read(start, end)


def _blocks(file: File, spans: Iterator[range], left: deque[range]) -> Iterator[_Block]:
    for span in spans:
        for start in span[::_BLOCK_BYTES]:
            if span not in left:
                yield _Block(span, start, file.read(start, min(start + _BLOCK_BYTES, span.stop)))


class ParquetReader(FileReader):
    """A segment is one row group of a file that was surveyed, and otherwise the whole file."""

    is_worth_closing = True

    @cached
    def _footer(self) -> Any:
        with explained(self.file, "Parquet"):
            return pq.read_metadata(RandomAccess(self.file))

    @cached
    def _column(self) -> TextColumn:
        with explained(self.file, "Parquet"):  # unlike the footer's own schema, this one has the extension types
            schema = pq.ParquetFile(RandomAccess(self.file), metadata=self._footer).schema_arrow
        return TextColumn(self.label, schema, self.options.text)

    @cached
    def _edges(self) -> list[int]:
        groups = range(self._footer.num_row_groups)
        return list(accumulate((self._footer.row_group(group).num_rows for group in groups), initial=0))

    @cached
    def _weights(self) -> list[int]:
        sizes = [self._footer.row_group(group).total_byte_size for group in range(self._footer.num_row_groups)]
        total = max(1, sum(sizes))
        return [max(1, self.file.size * size // total) for size in sizes]

    def survey(self) -> list[int] | None:
        self._column  # noqa: B018 - a missing column is reported before the job starts
        return self._weights or None

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.read(Segment(0, number))

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        return self._read(segment, skip, None)

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        """Only the bytes come in the background. Arrow keeps memory for each thread that has ever decoded for it."""
        return self._read(segment, skip, _FetchedAhead(self.file, self._text_bytes(segment, skip), network))

    def _read(self, segment: Segment, skip: int, fetched: _FetchedAhead | None) -> Iterator[RawRows]:
        """The footer tells the rows, so a share is one run of them, and other row groups are never fetched."""
        if fetched:
            fetched.wait()  # for the footer too, which comes first
        stored, ordinal = 0.0, max(skip, self._share(segment).start)
        for group, wanted in self._runs(segment, skip):
            for batch in self._rows(group, wanted, fetched, stored):
                first, stored = ordinal + batch.places[0] - wanted.start, batch.stored
                batch.ordinals = range(first, first + len(batch.places))
                yield batch
            ordinal += len(wanted)

    def _rows(self, group: int, wanted: range, fetched: _FetchedAhead | None, stored: float) -> Iterator[RawRows]:
        row = self._edges[group]
        for batch in self._record_batches(group, fetched):
            places = range(max(row, wanted.start), min(row + len(batch), wanted.stop))
            stored += self._weights[group] * len(batch) / (self._edges[group + 1] - self._edges[group])
            if places:
                items = self._column.of(batch.slice(places.start - row, len(places)))
                yield RawRows(items, self._column.decode, places, stored)
            if (row := row + len(batch)) >= wanted.stop:
                break

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        """Each is moved back to the start of its row group, which is where reading has to begin."""
        spans = [range(0)]
        for span in spans_of(stripes, self._edges[-1]):
            start = max(self._edges[bisect_right(self._edges, span.start) - 1], spans[-1].stop)
            spans.append(range(start, start + len(span)))
        return spans[1:]

    def between(self, places: range) -> Iterator[RawRows]:
        for group, (start, end) in enumerate(pairwise(self._edges)):
            if max(start, places.start) < min(end, places.stop):
                yield from self._rows(group, places, None, 0)

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        share = self._share(segment)
        return (ordinal + 1 - share.start) / len(share)

    def _groups(self, segment: Segment) -> range:
        return range(len(self._edges) - 1) if self.segments == 1 else range(segment.number, segment.number + 1)

    def _share(self, segment: Segment) -> range:
        """The ordinals of the lane's rows."""
        groups = self._groups(segment)
        rows = self._edges[groups.stop] - self._edges[groups.start]
        return range(rows * segment.low // WHOLE, rows * segment.high // WHOLE)

    def _runs(self, segment: Segment, skip: int) -> list[tuple[int, range]]:
        """The row groups that the lane has yet to visit, in order, each with the rows that it takes from it."""
        groups, share = self._groups(segment), self._share(segment)
        order = range(len(groups)) if segment.key is None else spread(segment.key, len(groups)).tolist()
        runs, passed = [], 0
        for group in (groups[index] for index in order):
            rows = range(self._edges[group], self._edges[group + 1])
            if wanted := rows[max(0, share.start - passed) : max(0, share.stop - passed)]:
                runs.append((group, wanted))
            passed += len(rows)
        first, left, skip = int(segment.turn * len(runs)), [], skip - share.start
        for group, wanted in runs[first:] + runs[:first]:
            if skip < len(wanted):
                left.append((group, wanted[max(0, skip) :]))
            skip -= len(wanted)
        return left

    def _chunks(self, group: int) -> list[Any]:
        """The descriptions of the row group's columns that hold the text."""
        description, path = self._footer.row_group(group), ".".join(self._column.path)
        chunks = [description.column(index) for index in range(description.num_columns)]
        return [chunk for chunk in chunks if not path or f"{chunk.path_in_schema}.".startswith(f"{path}.")]

    def _largest_column(self, group: int) -> range:
        """The bytes of the file that hold the largest of those."""
        chunk = max(self._chunks(group), key=lambda chunk: chunk.total_compressed_size)
        start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
        return range(start, start + chunk.total_compressed_size)

    def _text_bytes(self, segment: Segment, skip: int) -> Iterator[range]:
        for group, _ in self._runs(segment, skip):
            yield self._largest_column(group)

    def _record_batches(self, group: int, fetched: _FetchedAhead | None) -> Iterator[Any]:
        description, path, wanted = self._footer.row_group(group), ".".join(self._column.path), self._chunks(group)
        if fetched:
            fetched.move_to(self._largest_column(group))
        row_bytes = max(1, sum(chunk.total_uncompressed_size for chunk in wanted) // description.num_rows)
        if row_bytes > self.limit + 1024:
            raise DamagedFileError(
                f"{self.describe(self._edges[group])} or one after it: {too_long(self.limit).cause}."
            )
        with explained(self.file, "Parquet"):
            # Buffered and not pre-buffered: otherwise pyarrow loads the row group's whole column.
            file = pq.ParquetFile(
                RandomAccess(self.file, fetched.read if fetched else None),
                metadata=self._footer,
                buffer_size=self.file.storage.largest_read if len(wanted) > 1 else _BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # A dictionary hides how long its rows are once unpacked, so go by fewer at a time.
            most = 256 if any(chunk.has_dictionary_page for chunk in wanted) else _MOST_BATCH_ROWS
            batch_rows = max(1, min(BATCH_BYTES // row_bytes, most))
            yield from file.iter_batches(batch_rows, [group], [path] if path else None, use_threads=False)
