"""Keeping blocks that are alike apart in time. That changes the order of the blocks, and never what they hold.

A model learns worse from blocks of one document that follow each other closely, even in a random order. So a window
hands out its blocks evenly, and a row that is long for its window gives only a few blocks to each window:

    window 1    [a][L][b][a][L][c]      L is a long row; its other blocks are held back
    window 2    [d][L][e][d][L][f]
    window 3    [g][h][L][g][i]

Held blocks are saved as row numbers and spans, like a backlog, so a resume reads those rows again.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.randomness import key_of, spread, uniform
from .backlog import RowPart
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .packing.plan import Runs
from .spec import StreamSpec

# A row gives one block for so much text that is read, which is about one block in 40.
_BYTES_A_TOKEN, _LEAST_BYTES = 128, 64 << 10
_SLOWEST = 0.5  # blocks a window


def evenly(key: int, documents: Array, places: Array) -> Array:
    """A random order of blocks, any stretch of which has its share of each source, file and document.

    Each block is given by the id of a document that it holds, and by its place in that document.
    """
    order: Array = np.lexsort((places, documents))[spread(key, len(documents))]
    return order


def main_documents(buffer: TokenBuffer, runs: Runs) -> tuple[Array, Array]:
    """For each block, the document in the middle of its first run, and that place in the buffer."""
    firsts = np.unique(runs.blocks, return_index=True)[1]
    middles = runs.starts[firsts] + runs.lengths[firsts] // 2
    return buffer.order[np.searchsorted(buffer.edges[:-1], middles, side="right") - 1], middles


class Held(NamedTuple):
    """Full blocks from the inside of one row."""

    row: RowPart  # its spans are those of `text`
    text: Documents  # one piece of the row. It goes on for a token after each block, which is that block's last target.
    starts: Array  # of the blocks, in `text`

    @property
    def source(self) -> int:
        return self.row.chunk.source

    def part(self, room: int) -> RowPart:
        """The blocks' text, with neighbours joined."""
        starts = self.starts + self.row.spans[0]
        spans = np.setxor1d(starts, starts + room, assume_unique=True)
        return self.row._replace(spans=tuple(spans.tolist()))

    def only(self, blocks: slice | Array) -> "Held":
        return self._replace(starts=self.starts[blocks])

    def pieces(self, room: int) -> Documents:
        """One for each block, with its following token."""
        return self.text.excerpts(np.zeros_like(self.starts), self.starts, np.full(len(self.starts), room + 1))


def starts_in(spans: tuple[int, ...], room: int) -> Array:
    """The inverse of `Held.part`."""
    return np.concatenate([np.arange(*span, room) for span in zip(spans[::2], spans[1::2], strict=True)]) - spans[0]


class HeldRows:
    """The long rows of one lane that still have blocks to give.

    Together they hold at most `buffer_bytes` tokens, and the longest of them beyond that. A row that finds no room
    gives all its blocks to its own window.
    """

    def __init__(self, spec: StreamSpec, key: int, rows: Iterable[Held]) -> None:
        self.rows, self._key, self._packer = list(rows), key, spec.stages.packer
        self._is_on = spec.spreads and self._packer.goes_by_lengths
        self._room, self._most_tokens = self._packer.room, spec.order.buffer_bytes
        self._pace = max(
            _SLOWEST, spec.order.buffer_bytes / max(_BYTES_A_TOKEN * self._packer.block_size, _LEAST_BYTES)
        )
        self._own = max(0, int(self._pace) - 1)  # inner blocks that a row's first window keeps, beside its two ends
        self._window, self._admitted, self._sizes = 0, set[tuple[int, int]](), list[int]()

    @property
    def is_in_use(self) -> bool:
        """Whether the latest window had to do with any long row."""
        return bool(self._sizes)

    def begin(self, window: int) -> Counter[int]:
        """By source, the tokens that the held rows are expected to give to this window."""
        self._window, self._admitted = window, set()
        self._sizes, gains = [len(row.starts) * self._room for row in self.rows], Counter[int]()
        for row, count in zip(self.rows, self._due(self.rows, {}), strict=True):
            gains[row.source] += count * self._room
        return gains

    def admit(self, documents: Documents) -> Counter[int]:
        """Choose the long ones among new rows. Gives, by source, about how many tokens that takes from the window."""
        losses, inner = Counter[int](), documents.tokens.lengths - self._room
        is_long = (inner >= 2 * self._pace * self._room) & ~documents.is_example
        for at in np.flatnonzero(is_long).tolist() if self._is_on else ():
            sizes = [*self._sizes, int(inner[at]) - self._own * self._room]
            if sum(sizes) - max(sizes) <= self._most_tokens:
                self._sizes = sizes
                self._admitted.add((int(documents.rows[at]), int(documents.spans[at, 0])))
                losses[int(documents.sources[at])] += sizes[-1]
        return losses

    def release(self, windows_left: Mapping[int, float]) -> list[Held]:
        """The blocks that are due in this window. `windows_left` is the time that each source's rows may still take."""
        counts = self._due(self.rows, windows_left)
        due = [row.only(slice(count)) for row, count in zip(self.rows, counts, strict=True) if count]
        rest = (row.only(slice(count, None)) for row, count in zip(self.rows, counts, strict=True))
        self.rows = [row for row in rest if len(row.starts)]
        return due

    def to_hold(self, buffer: TokenBuffer, runs: Runs, windows_left: Mapping[int, float]) -> list[Runs]:
        """For each row that was admitted to this window, those of its blocks that later windows are to have."""
        if not self._admitted:
            return []
        places = np.searchsorted(buffer.edges[:-1], runs.starts, side="right") - 1
        is_inner = (runs.starts > buffer.edges[places]) & (runs.starts + self._room + 1 < buffer.edges[places + 1])
        inner = np.flatnonzero(is_inner & (runs.lengths == self._room))
        inner = inner[np.argsort(runs.starts[inner])]
        found, documents = [], buffer.documents
        for ours in np.split(inner, np.flatnonzero(np.diff(places[inner])) + 1) if len(inner) else ():
            at = buffer.order[places[ours[0]]]
            if (int(documents.rows[at]), int(documents.spans[at, 0])) in self._admitted:
                kept = max(self._own, int(len(ours) / (windows_left[int(documents.sources[at])] + 1)))
                found += [runs.where(ours[kept:])] * (kept < len(ours))
        return found

    def _due(self, rows: list[Held], windows_left: Mapping[int, float]) -> list[int]:
        turns = uniform(key_of(self._key, "held"), np.array([row.text.ids[0] for row in rows], np.int64))
        blocks = np.array([len(row.starts) for row in rows])
        at_pace = np.floor((self._window + 1) * self._pace + turns) - np.floor(self._window * self._pace + turns)
        in_time = np.floor(blocks / np.array([windows_left.get(row.source, np.inf) + 1 for row in rows]) + turns)
        counts: list[int] = np.minimum(blocks, np.maximum(at_pace, in_time)).astype(np.int64).tolist()
        return counts
