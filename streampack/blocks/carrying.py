"""What a window leaves to later ones, and how a bookmark saves that as row numbers."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from ..order.bookmarks import Bookmark, Cursor
from .backlog import RowPart, rows_of, runs_of
from .mixing import Mixer, rows_changed
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .spec import LanePhase
from .spreading import Held, HeldRows
from .tokenizing import tokenize

_MOST_LEFTOVER_ROWS = 16


class Carried:
    """The tokens that filled no block, which open the next window, and the blocks of long rows that are held back."""

    def __init__(self, where: LanePhase, mixer: Mixer, key: int) -> None:
        self._spec, self._lane, self._mixer, self._room = where.spec, where.lane, mixer, where.spec.stages.packer.room
        self.leftover, self.held = tokenize(where.spec, []), HeldRows(where.spec, key)
        self._rows: list[RowPart] = []  # of the leftover

    @property
    def is_worth_saving(self) -> bool:
        """Otherwise a resume finds the leftover by reading the last window again, which takes no room in a state."""
        if not self._rows or self.held.is_in_use:
            return True
        sources = self._spec.sources
        groups = (
            sources[self._mixer.numbers[row.chunk.source]].groups[row.returned.origin.group] for row in self._rows
        )
        is_few = self._spec.spreads and len(self._rows) <= _MOST_LEFTOVER_ROWS
        return is_few and all((corpus := group.find()) and corpus.can_seek for group in groups)

    def take_leftover(self, buffer: TokenBuffer, count: int) -> None:
        last = buffer.last(count)
        kept = np.flatnonzero(buffer.special.sizes(last) | (not self._spec.spreads))  # an empty row cannot be saved
        self.leftover = last.select(kept)
        self._rows = self._mixer.parts_of(self.leftover)

    def forget_the_rest(self) -> None:
        """Of the last window's rows."""
        self._rows = [row.alone() for row in self._rows]
        self._mixer.carry(self.leftover, self._rows)

    def saved(self) -> tuple[tuple[Cursor, ...], tuple[int, ...]]:
        """A bookmark's `cursors` and `leftover_sources`."""
        cursors, held = list(self._mixer.cursors), [row.part(self._room) for row in self.held.rows]
        for index in {row.chunk.source for row in (*self._rows, *held)}:
            ours = ([row.returned for row in rows if row.chunk.source == index] for rows in (self._rows, held))
            (leftover, of_held), number = map(runs_of, ours), self._mixer.numbers[index]
            cursors[number] = replace(cursors[number], leftover=leftover, held=of_held)
        return tuple(cursors), tuple(self._mixer.numbers[row.chunk.source] for row in self._rows)

    def restore(self, start: Bookmark) -> None:
        leftovers: dict[int, Iterator[tuple[RowPart, Documents]]] = {}
        for number, cursor in enumerate(start.cursors):
            if cursor.leftover or cursor.held:
                rows, held = rows_of(cursor.leftover), rows_of(cursor.held)
                texts = (row._replace(spans=(row.spans[0], row.spans[-1] + 1)) for row in held)
                found = self._mixer.read_again(number, [*rows, *texts])
                leftovers[number] = iter(found[: len(rows)])
                for row, (part, text) in zip(held, found[len(rows) :], strict=True):
                    if text.tokens.lengths[0] != part.spans[1] - part.spans[0]:
                        raise rows_changed(self._lane.number)
                    self.held.rows.append(Held.of(part, text, row.spans, self._room))
        if pieces := [next(leftovers[number]) for number in start.leftover_sources]:
            self._rows, self.leftover = [row for row, _ in pieces], Documents.concatenate([text for _, text in pieces])
