"""Rows that were read ahead, and then given back to their source at the end of a phase.

They are kept as row numbers, so a state can hold them, and a source that is paused keeps them for any time.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby, pairwise
from math import inf
from typing import NamedTuple

import numpy as np
from msgspec import field

from .._util.packed_json import pack, unpack
from ..corpus.segments import Origin, RowChunk
from ..formats.reader import Segment
from ..order.bookmarks import Cursor, RowRun
from .packing.documents import TO_THE_END, WHOLE_ROW, Documents
from .spec import StreamSpec


class ReturnedRow(NamedTuple):
    """A row that has not been handed out, or only in part."""

    origin: Origin
    phase: int  # whose settings made its tokens
    ordinal: int
    spans: tuple[int, ...] = WHOLE_ROW  # what is left of it: the start and the end of each span, as in `Documents`


class RowPart(NamedTuple):
    """The same while its row is in memory."""

    chunk: RowChunk
    place: int  # among the chunk's rows
    spans: tuple[int, ...]

    @property
    def returned(self) -> ReturnedRow:
        assert self.chunk.origin is not None
        return ReturnedRow(self.chunk.origin, self.chunk.phase, self.chunk.ordinals[self.place], self.spans)

    def alone(self) -> "RowPart":
        """It keeps no other row of its chunk alive."""
        return RowPart(self.chunk.row(self.place), 0, self.spans)


class Backlog:
    """One lane's returned rows of one source, in the order in which they were read."""

    def __init__(self, packed: str) -> None:
        self._packed: str | None = packed
        self._rows = deque(rows_of(unpack(packed, list[RowRun])) if packed else ())

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __iter__(self) -> Iterator[ReturnedRow]:
        return iter(self._rows)

    @property
    def first(self) -> ReturnedRow:
        return self._rows[0]

    @property
    def packed(self) -> str:
        if self._packed is None:
            self._packed = pack_rows(self._rows)
        return self._packed

    def pop(self) -> ReturnedRow:
        self._packed = None
        return self._rows.popleft()

    def replace(self, rows: Iterable[ReturnedRow]) -> None:
        self._packed, self._rows = None, deque(rows)


def pack_rows(rows: Iterable[ReturnedRow]) -> str:
    return pack(runs) if (runs := runs_of(rows)) else ""


def runs_of(rows: Iterable[ReturnedRow]) -> tuple[RowRun, ...]:
    return tuple(_run_of(list(run)) for _, run in groupby(rows, lambda row: (row.origin, row.phase)))


def rows_of(runs: Iterable[RowRun]) -> list[ReturnedRow]:
    return [row for run in runs for row in _rows_of(run)]


def joined(edges: list[int]) -> tuple[int, ...]:
    """Spans in any order, as the fewest spans in the order of the text."""
    if len(edges) == 2:
        return tuple(edges)
    once = [edge for edge, count in Counter(edges).items() if count == 1]
    return tuple(sorted(once, key=lambda edge: inf if edge == TO_THE_END else edge))


def rows_before(cursor: Cursor) -> list[ReturnedRow]:
    """All that was read before a cursor and has not been handed out."""
    return [*rows_of(cursor.leftover), *Backlog(cursor.backlog), *rows_of(cursor.held)]


def _run_of(rows: list[ReturnedRow]) -> RowRun:
    (group, epoch, segment), phase = rows[0].origin, rows[0].phase
    steps = [after - before for before, after in pairwise([0, *(row.ordinal for row in rows)])]
    spans = [[] if row.spans == WHOLE_ROW else list(row.spans) for row in rows]
    return RowRun(group, epoch, segment._asdict(), phase, steps, spans)


def _rows_of(run: RowRun) -> Iterator[ReturnedRow]:
    origin = Origin(run.group, run.epoch, Segment(**run.segment))
    for ordinal, spans in zip(accumulate(run.steps), run.spans, strict=True):
        yield ReturnedRow(origin, run.phase, ordinal, tuple(spans) or WHOLE_ROW)


class ReturnedChunk(RowChunk, kw_only=True):
    """Rows from a backlog."""

    spec: StreamSpec  # under which to tokenize them
    room: int  # in the blocks that they are now for
    earlier: StreamSpec | None  # that they had, if they may now get other tokens
    spans: list[tuple[int, ...]] = field(default_factory=list)  # of each row
    of_rows = (*RowChunk.of_rows, "spans")

    def unused_of(self, documents: Documents) -> Documents:
        """What is left of these rows, from all their tokens."""
        rows = np.repeat(np.arange(len(documents)), [len(spans) // 2 for spans in self.spans])
        return documents.cut_to(rows, np.array([edge for spans in self.spans for edge in spans]).reshape(-1, 2))
