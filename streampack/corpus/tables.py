"""A `datasets.Dataset` as a corpus: its segments are ranges of rows."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from ..errors import DataError
from ..formats.fields import bytes_of, match_name, missing_column, text_of
from ..formats.options import ReadOptions, Side
from ..formats.reader import RawRows, Reader, spans_of
from ..source import Source
from .corpus import MOST_WEIGHED, Corpus, Identity, segment_size
from .held_out import HeldOut

_SAMPLED_ROWS = 32


def rows_of(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class ObjectReader(Reader):
    """Reads rows that are Python objects."""

    def __init__(self, label: str, options: ReadOptions, is_table: bool) -> None:
        self.label, self._text, self._is_table = label, options.text, is_table

    def decode(self, rows: list[Any]) -> list[Any]:
        return [text_of(row, self._text, self._is_table) for row in rows]


class _RowRanges(ObjectReader):
    """Reads a `datasets.Dataset`, `step` rows to a segment."""

    def __init__(self, table: Any, options: ReadOptions) -> None:
        super().__init__("the Dataset", options, is_table=True)
        self.table, self.step = table, 1
        if self.table.format["type"] == "custom":  # a transform, which may make the text from any column
            return
        self.table = self.table.with_format(None)
        if isinstance(text := options.text, str):
            names = self.table.column_names
            name = match_name(text, names) or match_name(text.partition(".")[0], names)
            if name is None:
                raise DataError(f"{self.label}: {missing_column(text, names)}.")
            self.table = self.table.select_columns([name])

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.between(range(number * self.step, min((number + 1) * self.step, len(self.table))))

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return spans_of(stripes, len(self.table))

    def between(self, places: range) -> Iterator[RawRows]:
        for start in places[:: self.step]:
            rows = range(start, min(start + self.step, places.stop))
            yield RawRows(rows_of(self.table[rows.start : rows.stop]), self.decode, rows, rows.stop - places.start)


class TableCorpus(Corpus):
    """Planned and recognised by a few rows' text, since `datasets` may lay out and hash a table differently."""

    def __init__(self, source: Source, options: ReadOptions, buffer_bytes: int) -> None:
        self._reader = reader = _RowRanges(source.data, options)
        self._buffer_bytes = buffer_bytes
        self.label, self.rows = reader.label, len(reader.table)
        if not self.rows:
            raise DataError(f"{self.label} is empty.")
        digest, sizes = xxhash.xxh3_64(), []
        for row in sorted({self.rows * index // _SAMPLED_ROWS for index in range(_SAMPLED_ROWS)}):
            (text,) = reader.decode(rows_of(reader.table[row : row + 1]))
            data = bytes_of(text)
            digest.update(data + b"\0")
            sizes.append(len(data))
        self._digest = digest.hexdigest()
        row_bytes = sum(sizes) // len(sizes) + 64
        reader.step = max(1, segment_size(row_bytes * self.rows, buffer_bytes) // row_bytes)
        count = -(-self.rows // reader.step)
        weights = np.minimum(reader.step, self.rows - np.arange(count) * reader.step) if count <= MOST_WEIGHED else None
        super().__init__(source, options, np.array([count]), weights)

    @property
    def total_weight(self) -> int:
        return super().total_weight if self.is_held_out else self.rows

    def with_options(self, options: ReadOptions) -> Corpus:
        return TableCorpus(self.source, options, self._buffer_bytes)

    def _held_out(self, part: int, side: Side) -> HeldOut:
        return HeldOut(side.share, self.rows, max(1, math.isqrt(int(side.share * self.rows))), offset=0.5)

    def _reader_of_all(self, part: int) -> Reader:
        return self._reader

    def _identify(self) -> Identity:
        return Identity(self._digest, f"a Dataset of {self.rows:,} rows")
