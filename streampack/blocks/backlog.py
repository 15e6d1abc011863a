"""Rows that were read ahead, and then given back to their source at the end of a phase.

They are kept as row numbers, so a state can hold them, and a source that is paused keeps them for any time.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from math import inf
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from .._util.packed_json import pack, unpack
from ..corpus.segments import Origin, RowChunk
from ..formats.reader import Segment
from ..order.bookmarks import Cursor
from .packing.documents import TO_THE_END, WHOLE_ROW, Documents
from .spec import StreamSpec

# zstd's dictionary for the saved rows. It is part of the state's format.
_PRIMER = (
    b'[{"group":0,"epoch":0,"segment":{"part":0,"number":0,"low":0,"high":4294967296,"key":null,"turn":0.0},"phase":0,'
    b'"steps":[1],"spans":[[1,-1]]},{"group":0,"epoch":0,"segment":{"part":'
)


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


class _Run(Struct, omit_defaults=True):
    """The saved form of neighbouring rows of one segment."""

    group: int
    epoch: int
    segment: dict[str, Any]
    phase: int
    steps: list[int]  # from each row's ordinal to the next
    spans: list[list[int]]  # empty for a whole row


class Backlog:
    """One lane's returned rows of one source, in the order in which they were read."""

    def __init__(self, packed: str) -> None:
        self._packed: str | None = packed
        self._rows = (
            deque(row for run in unpack(packed, list[_Run], _PRIMER) for row in _rows_of(run)) if packed else deque()
        )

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
    runs = [_run_of(list(run)) for _, run in groupby(rows, lambda row: (row.origin, row.phase))]
    return pack(runs, _PRIMER) if runs else ""


def joined(edges: list[int]) -> tuple[int, ...]:
    """Spans in any order, as the fewest spans in the order of the text."""
    if len(edges) == 2:
        return tuple(edges)
    once = [edge for edge, count in Counter(edges).items() if count == 1]
    return tuple(sorted(once, key=lambda edge: inf if edge == TO_THE_END else edge))


def rows_before(cursor: Cursor) -> list[ReturnedRow]:
    """All that was read before a cursor and has not been handed out."""
    return [*Backlog(cursor.leftover), *Backlog(cursor.backlog), *Backlog(cursor.held)]


def _run_of(rows: list[ReturnedRow]) -> _Run:
    (group, epoch, segment), phase = rows[0].origin, rows[0].phase
    steps = [after - before for before, after in pairwise([0, *(row.ordinal for row in rows)])]
    spans = [[] if row.spans == WHOLE_ROW else list(row.spans) for row in rows]
    return _Run(group, epoch, segment._asdict(), phase, steps, spans)


def _rows_of(run: _Run) -> Iterator[ReturnedRow]:
    origin = Origin(run.group, run.epoch, Segment(**run.segment))
    for ordinal, spans in zip(accumulate(run.steps), run.spans, strict=True):
        yield ReturnedRow(origin, run.phase, ordinal, tuple(spans) or WHOLE_ROW)


@dataclass(kw_only=True)
class ReturnedChunk(RowChunk):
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
