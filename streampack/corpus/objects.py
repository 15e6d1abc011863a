"""Corpora of Python objects: a `datasets.Dataset` or `IterableDataset`, or a function that returns an iterable."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from .._util.threads import cached, pause, reading_alone, watched
from ..errors import DataError, StreamPackError, warn_once
from ..formats.fields import bytes_of, match_name, missing_column, missing_filter_column, text_of
from ..formats.filters import decode_kept
from ..formats.options import ReadOptions, Side
from ..formats.reader import RawRows, Reader, spans_of
from ..source import Source
from ..storage.base import UNKNOWN_SIZE
from .corpus import MOST_WEIGHED, SMALLEST_SEGMENT, Corpus, Identity, segment_size
from .held_out import HeldOut, portion_of

_SAMPLED_ROWS = 32
_BATCH_ROWS, _BATCH_CHARACTERS = 64, 256 << 10
_ROW_BY_ROW = {  # steps after which a dataset's shards, read one by one, give the rows of the whole
    "ExamplesIterable",
    "ArrowExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
}
_SPANNING_OPTIONS = ("with_indices", "drop_last_batch")


def is_from_datasets(data: Any, class_name: str) -> bool:
    return "datasets" in sys.modules and isinstance(data, getattr(sys.modules["datasets"], class_name))


def _rows_of(columns: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


class _ObjectReader(Reader):
    """Reads rows that are Python objects."""

    def __init__(self, label: str, options: ReadOptions, is_table: bool) -> None:
        self.label, self._text, self._filter, self._is_table = label, options.text, options.filter, is_table

    def decode(self, rows: list[Any]) -> list[Any]:
        return decode_kept(self.texts, rows, self._filter.of_rows(rows)) if self._filter else self.texts(rows)

    def texts(self, rows: list[Any]) -> list[Any]:
        """Whatever the filter says."""
        return [text_of(row, self._text, self._is_table) for row in rows]


class _RowRanges(_ObjectReader):
    """Reads a `datasets.Dataset`, `step` rows to a segment."""

    def __init__(self, table: Any, options: ReadOptions) -> None:
        super().__init__("the Dataset", options, is_table=True)
        self.table, self.step = table, 1
        if self.table.format["type"] == "custom":  # a transform, which may make the text from any column
            return
        self.table = self.table.with_format(None)
        names, judged = self.table.column_names, []
        for path in (column.path for column in (options.filter.columns if options.filter else ())):
            judged.append(path if path in names else path.partition(".")[0])
            if judged[-1] not in names:
                raise DataError(f"{self.label}: {missing_filter_column(path, names)}.")
        if isinstance(text := options.text, str):
            name = match_name(text, names) or match_name(text.partition(".")[0], names)
            if name is None:
                raise DataError(f"{self.label}: {missing_column(text, names)}.")
            self.table = self.table.select_columns(list(dict.fromkeys([name, *judged])))

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.between(range(number * self.step, min((number + 1) * self.step, len(self.table))))

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return spans_of(stripes, len(self.table))

    def between(self, places: range) -> Iterator[RawRows]:
        for start in places[:: self.step]:
            rows = range(start, min(start + self.step, places.stop))
            yield RawRows(_rows_of(self.table[rows.start : rows.stop]), self.decode, rows, rows.stop - places.start)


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
            (text,) = reader.texts(_rows_of(reader.table[row : row + 1]))
            data = bytes_of(text)
            digest.update(data + b"\0")
            sizes.append(len(data))
        self._digest = digest.hexdigest()
        self._row_bytes = row_bytes = sum(sizes) // len(sizes) + 64
        size = segment_size(row_bytes * self.rows, buffer_bytes)
        reader.step, self.in_long_ranges = max(1, size // row_bytes), float(size > SMALLEST_SEGMENT)
        count = -(-self.rows // reader.step)
        weights = np.minimum(reader.step, self.rows - np.arange(count) * reader.step) if count <= MOST_WEIGHED else None
        super().__init__(source, options, np.array([count]), weights)

    @property
    def total_weight(self) -> int:
        return super().total_weight if self.is_held_out else self.rows

    def likely_text_bytes(self) -> float:
        return self._row_bytes * self.total_weight

    def with_options(self, options: ReadOptions) -> Corpus:
        return TableCorpus(self.source, options, self._buffer_bytes)

    def _held_out(self, part: int, side: Side) -> HeldOut:
        share = (portion := portion_of(side)).share
        return HeldOut(share, self.rows, max(1, math.isqrt(int(share * self.rows))), offset=0.5).within(portion)

    def _reader_of_all(self, part: int) -> Reader:
        return self._reader

    def _identify(self) -> Identity:
        return Identity(self._digest, f"a Dataset of {self.rows:,} rows")


class _Rows(_ObjectReader):
    """Reads one shard of an iterable, and checks that it starts with the same row each time."""

    def __init__(self, label: str, data: Any, options: ReadOptions, part: int, parts: int) -> None:
        super().__init__(label if parts == 1 else f"{label}, shard {part}", options, is_table=not callable(data))
        self._data, self._part, self._parts = data, part, parts
        self.first_text: str | None = None

    def _rows(self) -> Iterator[Any]:
        data = self._data() if callable(self._data) else self._data
        if isinstance(data, str | bytes | Mapping):
            raise TypeError(f"it returned {type(data).__name__}, not an iterable of rows")
        if not is_from_datasets(data, "IterableDataset"):
            yield from data
            return
        shard = data.shard(self._parts, self._part) if self._parts > 1 else data
        for columns in shard.with_format(None).iter(_BATCH_ROWS):
            yield from _rows_of(columns)

    def read_first_text(self) -> str:
        return next((self._digest(batch) for batch in self.batches(0, batch_rows=1)), "")

    def _digest(self, batch: RawRows) -> str:
        (text,) = self.texts(batch.items[:1])
        return xxhash.xxh3_64_hexdigest(bytes_of(text))

    def batches(self, number: int, batch_rows: int = _BATCH_ROWS) -> Iterator[RawRows]:
        is_first = True
        for batch in reading_alone(self._unchecked_batches(batch_rows)):
            if is_first and self.first_text is not None and self.first_text != (batch.items and self._digest(batch)):
                raise DataError(
                    f"{self.label} began with another row than before. It must give the same rows in the same "
                    "order every time, or rows would be lost and repeated: start afresh on each call, and leave "
                    "shuffling to streampack."
                )
            is_first = False
            if batch.items:
                yield batch

    def _unchecked_batches(self, batch_rows: int) -> Iterator[RawRows]:
        rows: list[Any] = []
        count = size = 0
        try:
            for row in self._rows():
                pause(0)
                rows.append(dict(row) if isinstance(row, dict) else row)  # a generator may reuse its dict
                values = row.values() if isinstance(row, dict) else [row]
                size += sum(len(value) for value in values if isinstance(value, str | bytes))
                if len(rows) == batch_rows or size >= _BATCH_CHARACTERS:
                    yield RawRows(rows, self.decode, range(count, count + len(rows)), 0)
                    rows, count, size = [], count + len(rows), 0
        except StreamPackError:
            raise
        except Exception as error:
            raise DataError(f"{self.describe(count + len(rows))}: reading it raised {error!r}.") from error
        yield RawRows(rows, self.decode, range(count, count + len(rows)), 0)


class IterableCorpus(Corpus):
    """One segment a shard where that is known to be safe, and otherwise one for the whole."""

    is_sized = False

    def __init__(self, source: Source, options: ReadOptions) -> None:
        data = source.data
        if callable(data):
            self.label, parts = f"the function {getattr(data, '__name__', type(data).__name__)}", 1
        else:
            self.label, parts = "the IterableDataset", _independent_shards(data)
        super().__init__(source, options, np.ones(parts, np.int64), np.ones(parts, np.int64))

    @cached
    def _first(self) -> _Rows:
        reader = _Rows(self.label, self.source.data, self.options, 0, self.segments)
        reader.first_text = watched(reader.read_first_text, f"reading the first row of {self.label}") or None
        return reader

    def with_options(self, options: ReadOptions) -> Corpus:
        return IterableCorpus(self.source, options)

    def _held_out(self, part: int, side: Side) -> HeldOut:
        return HeldOut.of(str(part), UNKNOWN_SIZE, side, side.rule.sequential)

    def _reader_of_all(self, part: int) -> Reader:
        return _Rows(self.label, self.source.data, self.options, part, self.segments) if part else self._first

    def _identify(self) -> Identity:
        return Identity(self._first.first_text or "", f"an iterable of {self.segments:,} shard(s)")


def _independent_shards(dataset: Any) -> int:
    if getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1:
        raise ValueError(
            "This IterableDataset went through split_dataset_by_node, and streampack would split it again and "
            "lose most of it. Pass the whole dataset."
        )
    steps, step = [], getattr(dataset, "_ex_iterable", object())
    while step is not None:
        steps += [type(step).__name__, *(name for name in _SPANNING_OPTIONS if getattr(step, name, False))]
        step = getattr(step, "ex_iterable", None)
    if _ROW_BY_ROW.issuperset(steps):
        return max(1, int(dataset.num_shards))
    warn_once(
        "this IterableDataset has a step that spans its shards, such as .shuffle(), .skip(), .take() or "
        "interleaving. Every lane reads all of it, and a resume reads it again from its start, since its own "
        "state is not exact after .shuffle(). It is faster to leave shuffling and mixing to streampack; a "
        ".shuffle() that stays needs a seed, the same on every rank."
    )
    return 1
