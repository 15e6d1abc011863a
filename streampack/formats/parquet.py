"""Parquet."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import pyarrow.parquet as pq

from .._util.threads import cached
from ..errors import DataError
from .base import FileReader
from .reader import WHOLE, RawRows, Segment, too_long
from .tables import BATCH_BYTES, RandomAccess, TextColumn, explained

_MOST_BATCH_ROWS = 2048


class ParquetReader(FileReader):
    """A segment is one row group of a file that was surveyed, and otherwise the whole file."""

    @cached
    def _footer(self) -> Any:
        with explained(self.file, "Parquet"):
            return pq.read_metadata(RandomAccess(self.file))

    @cached
    def _column(self) -> TextColumn:
        return TextColumn(self.label, self._footer.schema.to_arrow_schema(), self.options.text)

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
        """The footer tells the rows, so a share is one run of them, and other row groups are never fetched."""
        edges = self._edges
        groups = range(len(edges) - 1) if self.segments == 1 else range(segment.number, segment.number + 1)
        first, rows = edges[groups.start], edges[groups.stop] - edges[groups.start]
        start, end = first + max(skip, rows * segment.low // WHOLE), first + rows * segment.high // WHOLE
        stored = 0.0
        for group in groups:
            row = edges[group]
            if max(row, start) >= min(edges[group + 1], end):
                continue
            for batch in self._record_batches(group):
                low, high = max(row, start), min(row + len(batch), end)
                stored += self._weights[group] * len(batch) / (edges[group + 1] - edges[group])
                if low < high:
                    items = self._column.of(batch.slice(low - row, high - low))
                    yield RawRows(
                        items, self._column.decode, range(low, high), stored, range(low - first, high - first)
                    )
                row += len(batch)
                if row >= end:
                    return

    def _record_batches(self, group: int) -> Iterator[Any]:
        description, path = self._footer.row_group(group), ".".join(self._column.path)
        chunks = [description.column(index) for index in range(description.num_columns)]
        wanted = [chunk for chunk in chunks if not path or f"{chunk.path_in_schema}.".startswith(f"{path}.")]
        row_bytes = max(1, sum(chunk.total_uncompressed_size for chunk in wanted) // description.num_rows)
        if row_bytes > self.limit + 1024:
            raise DataError(f"{self.describe(self._edges[group])} or one after it: {too_long(self.limit).cause}.")
        with explained(self.file, "Parquet"):
            # Buffered and not pre-buffered: otherwise pyarrow loads the row group's whole column.
            file = pq.ParquetFile(
                RandomAccess(self.file),
                metadata=self._footer,
                buffer_size=self.file.storage.largest_read,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            # A dictionary hides how long its rows are once unpacked, so go by fewer at a time.
            most = 256 if any(chunk.has_dictionary_page for chunk in wanted) else _MOST_BATCH_ROWS
            batch_rows = max(1, min(BATCH_BYTES // row_bytes, most))
            yield from file.iter_batches(batch_rows, [group], [path] if path else None, use_threads=False)
