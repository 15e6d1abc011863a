"""A `datasets.IterableDataset`, or a function that returns an iterable, as a corpus."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from .._util.threads import cached, pause, reading_alone, watched
from ..errors import DataError, StreamPackError, warn_once
from ..formats.fields import bytes_of
from ..formats.options import ReadOptions, Side
from ..formats.reader import RawRows, Reader
from ..source import Source
from ..storage.base import UNKNOWN_SIZE
from .corpus import Corpus, Identity
from .held_out import HeldOut
from .tables import ObjectReader, rows_of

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


class _Rows(ObjectReader):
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
            yield from rows_of(columns)

    def read_first_text(self) -> str:
        return next((self._digest(batch) for batch in self.batches(0, batch_rows=1)), "")

    def _digest(self, batch: RawRows) -> str:
        (text,) = self.decode(batch.items[:1])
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
