"""Parquet."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate, islice, pairwise, repeat
from math import inf
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa
import pyarrow.parquet as pq

from .._util import limits
from .._util.randomness import spread
from .._util.threads import Pool, cached, prefetch
from ..errors import DamagedFileError
from ..storage.base import File, RandomAccess
from ..storage.content import check_expansion
from .arrow import BATCH_BYTES, POOL, explained
from .base import FileReader
from .columns import FilterColumns, TextColumn, unpacked_bytes
from .fields import check_columns
from .filters import Condition
from .long_text import LONG_BYTES
from .reader import FILTERED, WHOLE, RawRows, Segment, Stretch, spans_of, too_long

_MOST_BATCH_ROWS, _SKIPPED_ROWS = 2048, 16_384
_MOST_BATCH_BYTES, _DOUBTFUL_BYTES = 256 << 20, 16 << 20
_BUFFER_BYTES = 128 << 10
_BLOCK_BYTES = 2 << 20
_MOST_READ_AHEAD, _MOST_HELD = 64 << 20, 1 << 20  # of a row group, and of the rows that a filter keeps of it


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
        self.network = network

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


class _Layout:
    """What a file's footer says."""

    def __init__(self, file: File) -> None:
        with explained(file, "Parquet"):
            self.footer = pq.read_metadata(RandomAccess(file))
            check_columns(file.label, self.footer.num_columns)
            # Unlike the footer's own schema, this one has the extension types.
            self.schema = pq.ParquetFile(RandomAccess(file), metadata=self.footer).schema_arrow
        groups = [self.footer.row_group(group) for group in range(self.footer.num_row_groups)]
        for number, group in enumerate(groups):
            if group.num_rows > limits.ROW_GROUP_ROWS or group.total_byte_size > limits.ROW_GROUP_BYTES:
                raise DamagedFileError(
                    f"{file.label}: its row group {number} has {group.num_rows:,} rows in {group.total_byte_size:,} "
                    f"bytes, and one may have {limits.ROW_GROUP_ROWS:,} in {limits.ROW_GROUP_BYTES:,}. Write the file "
                    "again with smaller ones, by a lower row_group_size=."
                )
        self.edges = list(accumulate((group.num_rows for group in groups), initial=0))
        total = max(1, sum(group.total_byte_size for group in groups))
        self.weights = [max(1, file.size * group.total_byte_size // total) for group in groups]


_layouts: WeakValueDictionary[File, _Layout] = WeakValueDictionary()  # so that the values of `by` share them


class ParquetReader(FileReader):
    """A segment is one row group of a file that was surveyed, and otherwise the whole file."""

    is_worth_closing = True

    @cached
    def _layout(self) -> _Layout:
        return _layouts.get(self.file) or _layouts.setdefault(self.file, _Layout(self.file))

    @property
    def _footer(self) -> Any:
        return self._layout.footer

    @property
    def _edges(self) -> list[int]:
        return self._layout.edges

    @cached
    def _column(self) -> TextColumn:
        return TextColumn(self.label, self._layout.schema, self.options.text)

    @cached
    def _judged(self) -> FilterColumns | None:
        return FilterColumns(self.label, self._layout.schema, self.options.filter) if self.options.filter else None

    @cached
    def _first_paths(self) -> list[str]:
        """The columns that are read first: the filter's, or else the text."""
        columns = self._judged.columns.values() if self._judged else [self._column]
        return list(dict.fromkeys(".".join(column.path) for column in columns))

    def survey(self) -> list[int] | None:
        self._column, self._judged  # noqa: B018 - a missing column is reported before the job starts
        return self._layout.weights or None

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.read(Segment(0, number))

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        return self._read(segment, skip, None)

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        """Only the bytes come in the background. Arrow keeps memory for each thread that has ever decoded for it."""
        return self._read(segment, skip, _FetchedAhead(self.file, self._first_bytes(segment, skip), network))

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
        for items, decode in self._decodable(group, fetched):
            places = range(max(row, wanted.start), min(row + len(items), wanted.stop))
            stored += self._layout.weights[group] * len(items) / (self._edges[group + 1] - self._edges[group])
            rows = RawRows(items[places.start - row : places.stop - row], decode, places, stored) if places else None
            row += len(items)
            del items  # or a huge row would outlive its use
            if rows:
                yield rows
            if row >= wanted.stop:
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

    def _chunks(self, group: int, paths: list[str]) -> list[Any]:
        """The descriptions of the row group's columns under these paths. "" is the whole row."""
        description, starts = self._footer.row_group(group), tuple(f"{path}." * bool(path) for path in paths)
        chunks = [description.column(index) for index in range(description.num_columns)]
        return [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(starts)]

    def _largest_column(self, group: int, paths: list[str]) -> range:
        """The bytes of the file that hold the largest of those."""
        chunk = max(self._chunks(group, paths), key=lambda chunk: chunk.total_compressed_size)
        start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
        return range(start, start + chunk.total_compressed_size)

    def _first_bytes(self, segment: Segment, skip: int) -> Iterator[range]:
        """What each row group is sure to need."""
        for group, _ in self._runs(segment, skip):
            if self._may_keep(group):
                yield self._largest_column(group, self._first_paths)

    def _may_keep(self, group: int) -> bool:
        """Whether the row group's statistics leave the filter any chance."""
        if not (self.options.filter and self._judged):
            return True
        known = {chunk.path_in_schema: chunk.statistics for chunk in self._chunks(group, self._first_paths)}
        columns = self._judged.columns

        def may_match(condition: Condition) -> bool:
            column = condition.column
            if column.is_length or not columns[column].is_plain or (found := known.get(column.path)) is None:
                return True
            if found.has_null_count and found.null_count == self._edges[group + 1] - self._edges[group]:
                return False
            with suppress(ValueError, OverflowError):  # a string that was cut short may end inside a character
                return not found.has_min_max or condition.may_match(found.min, found.max)
            return True

        return self.options.filter.may_keep(may_match)

    def _decodable(self, group: int, fetched: _FetchedAhead | None) -> Iterator[tuple[Any, Any]]:
        """The `items` and the `decode` of each batch of a row group."""
        column, paths = self._column, [".".join(self._column.path)]
        if not self._may_keep(group):
            for start in range(self._edges[group], end := self._edges[group + 1], _SKIPPED_ROWS):
                yield [FILTERED] * min(_SKIPPED_ROWS, end - start), list
            return
        rows = self._batch_rows(group, paths, fetched)
        if self._judged is None:
            texts = map(column.of, self._record_batches(group, paths, rows, fetched))
            yield from map(lambda items: (items, column.decode), texts)  # noqa: C417 - a loop would hold a huge row
            return
        # If few rows are kept, they take less memory than an open reader. A mixture may have a hundred of those.
        judged, ahead, held = self._judged_batches(group, paths, rows, fetched), deque[Any](), 0
        size = self._footer.row_group(group).total_byte_size
        row_bytes = size // (self._edges[group + 1] - self._edges[group])
        for items, decode in judged if size <= _MOST_READ_AHEAD else ():
            ahead.append((items, decode))
            if (held := held + 8 * len(items) + row_bytes * (len(items) - items.count(FILTERED))) > _MOST_HELD:
                break
        while ahead:
            yield ahead.popleft()
        yield from judged

    def _judged_batches(self, group: int, paths: list[str], rows: int, fetched: _FetchedAhead | None) -> Iterator[Any]:
        """The filter's columns come first, and the text is read only as far as a kept row needs it."""
        assert self._judged is not None
        texts, read = self._text_batches(group, paths, rows, fetched), 0
        for number, batch in enumerate(self._record_batches(group, self._first_paths, rows, fetched)):
            if None not in (verdicts := self._judged.verdicts(batch)):
                yield verdicts, list
                continue
            if paths[0] not in self._first_paths:
                batch, read = next(islice(texts, number - read, None)), number + 1
            assert len(batch) == len(verdicts)
            yield self._column.kept(self._column.of(batch), verdicts)

    def _text_batches(self, group: int, paths: list[str], rows: int, other: _FetchedAhead | None) -> Iterator[Any]:
        fetched = other and _FetchedAhead(self.file, iter([self._largest_column(group, paths)]), other.network)
        if fetched:
            fetched.wait()
        yield from self._record_batches(group, paths, rows, fetched)

    def _batch_rows(self, group: int, paths: list[str], fetched: _FetchedAhead | None) -> int:
        wanted = self._chunks(group, paths)
        size = sum(chunk.total_uncompressed_size for chunk in wanted)
        if (row_bytes := max(1, size // self._footer.row_group(group).num_rows)) > self.limit + 1024:
            raise DamagedFileError(
                f"{self.describe(self._edges[group])} or one after it: {too_long(self.limit).cause}."
            )
        self._check_expansion(group, size)
        # A dictionary hides how long its rows are once unpacked, so go by fewer at a time.
        shared = [chunk for chunk in wanted if chunk.has_dictionary_page]
        rows = max(1, min(BATCH_BYTES // row_bytes, 256 if shared else _MOST_BATCH_ROWS))
        if rows * size > _MOST_BATCH_BYTES and shared:  # at worst, each row has all of the dictionary in it
            if fetched and not self._judged:
                fetched.move_to(self._largest_column(group, paths))
            read = fetched.read if fetched else self.file.read
            largest = max(shared, key=lambda chunk: chunk.total_uncompressed_size)
            start = largest.dictionary_page_offset or largest.data_page_offset
            rows = max(1, min(rows, _MOST_BATCH_BYTES // max(1, _page_bytes(read(start, start + 8)))))
        return rows

    def _check_expansion(self, group: int, unpacked: int) -> None:
        if unpacked > limits.FREE_BYTES:
            stored = sum(chunk.total_compressed_size for chunk in self._chunks(group, [""]))
            check_expansion(f"{self.label}, row group {group}", stored, unpacked, "write smaller row groups")

    def _record_batches(self, group: int, paths: list[str], rows: int, fetched: _FetchedAhead | None) -> Iterator[Any]:
        """Once rows turn out to repeat long values, the row group is measured, so that a refusal comes early."""
        if fetched:
            fetched.move_to(self._largest_column(group, paths))
        left: float = 4 * self._footer.row_group(group).total_byte_size + _DOUBTFUL_BYTES

        def checked(batch: Any) -> Any:
            nonlocal left
            if (left := left - batch.get_total_buffer_size()) < 0:
                left, few = inf, max(1, rows * _DOUBTFUL_BYTES // max(_DOUBTFUL_BYTES, batch.get_total_buffer_size()))
                for total in accumulate(map(unpacked_bytes, self._from_arrow(group, paths, few, None))):
                    self._check_expansion(group, total)
            return batch

        yield from map(checked, self._from_arrow(group, paths, rows, fetched))  # a loop would keep a huge row alive

    def _from_arrow(self, group: int, paths: list[str], rows: int, fetched: _FetchedAhead | None) -> Iterator[Any]:
        with explained(self.file, "Parquet"):
            # Buffered and not pre-buffered: otherwise pyarrow loads the row group's whole column.
            file = pq.ParquetFile(
                RandomAccess(self.file, _releasing(fetched.read if fetched else self.file.read)),
                metadata=self._footer,
                buffer_size=self.file.storage.largest_read if len(self._chunks(group, paths)) > 1 else _BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            batches = file.iter_batches(rows, [group], paths if all(paths) else None, use_threads=False)
            left = self._edges[group + 1] - self._edges[group]

            def next_of(batches: Any) -> Any:
                nonlocal left
                batch = next(batches)
                if not (left := left - len(batch)) and batch.nbytes > LONG_BYTES:
                    batches.close()  # its pages hold a huge row twice more
                    pa.default_memory_pool().release_unused()
                    batch = pa.RecordBatch.from_arrays(list(map(_moved, batch.columns)), schema=batch.schema)
                    pa.default_memory_pool().release_unused()
                return batch

            yield from map(next_of, repeat(batches))


def _moved(column: Any) -> Any:
    return pa.concat_arrays([column], POOL) if column.type in (pa.string(), pa.large_string()) else column


def _releasing(read: Callable[[int, int], bytes]) -> Callable[[int, int], bytes]:
    """By the read after a huge page, pyarrow has freed that page, but its pool would keep the memory."""
    was_long = False

    def releasing(start: int, end: int) -> bytes:
        nonlocal was_long
        if was_long:
            pa.default_memory_pool().release_unused()
        was_long = end - start > LONG_BYTES
        return read(start, end)

    return releasing


def _page_bytes(header: bytes) -> int:
    """Once unpacked. pyarrow does not tell it. It is the second field of the header, a zigzag varint of Thrift's."""
    number = 0
    for place, byte in enumerate(header[3:]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            break
    return number >> 1
