"""Keeping blocks that are alike apart in time. That changes the order of the blocks, and never what they hold.

A model learns worse from blocks of one document that follow each other closely, even in a random order. So a window
hands out its blocks evenly, and a row that is long for its window gives only a few blocks to each window:

    window 1    [a][L][b][a][L][c]      L is a long row; its other blocks are held back
    window 2    [d][L][e][d][L][f]
    window 3    [g][h][L][g][i]

Held blocks are saved as row numbers and spans, like a backlog, so a resume reads those rows again.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.randomness import hashes, key_of, lattice, uniform
from ..tokenization.encoded import IF_ABSENT
from .backlog import RowPart
from .packing.buffer import TokenBuffer
from .packing.documents import Documents
from .packing.packers import Packed
from .packing.plan import Runs
from .spec import StreamSpec

# A row gives one block for so much text that is read, which is about one block in 40.
_BYTES_A_TOKEN, _LEAST_BYTES = 128, 64 << 10
_NEIGHBOURS = 6
_FEWEST_WINDOWS = 2  # with fewer left, held blocks would only crowd the last ones
_SLOWEST = 0.5  # blocks a window


class Held(NamedTuple):
    """Full blocks from the inside of one row."""

    row: RowPart  # its spans are those of `text`
    text: Documents  # one piece of the row. It goes on for a token after each block, which is that block's last target.
    starts: Array  # of the blocks, in `text`

    @classmethod
    def of(cls, row: RowPart, text: Documents, spans: tuple[int, ...], room: int) -> "Held":
        """The inverse of `part`."""
        starts = [np.arange(start, end, room) for start, end in zip(spans[::2], spans[1::2], strict=True)]
        return cls(row, text, np.concatenate(starts) - spans[0])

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
        """One for each block, with its following token. Those of a huge row can be taken only once."""
        text = replace(self.text, tokens=replace(self.text.tokens))
        if (np.diff(self.starts) == room).all():  # what lies between blocks may belong to a window that is in use
            text.tokens.spare()
        pieces = text.excerpts(np.zeros_like(self.starts), self.starts, np.full(len(self.starts), room + 1))
        pieces.tokens.spare()
        return pieces


class Exchange(NamedTuple):
    """What a window takes from the held rows, and what it adds to them."""

    own: Array  # those of its own blocks that it keeps
    released: list[Held]  # in its plan, these follow its own
    withheld: list[Held]

    def gains(self, room: int) -> Counter[int]:
        """The tokens that each source has more in the window for it."""
        gains = Counter[int]()
        for sign, rows in ((1, self.released), (-1, self.withheld)):
            for row in rows:
                gains[row.source] += sign * len(row.starts) * room
        return gains

    def released_among(self, blocks: Array, first: int) -> list[Held]:
        """The plan has the released blocks from `first` on."""
        ends = first + np.cumsum([len(row.starts) for row in self.released], dtype=np.int64)
        found = zip(self.released, ends.tolist(), strict=True)
        return [row.only(np.isin(np.arange(end - len(row.starts), end), blocks)) for row, end in found]


def evenly(spec: StreamSpec, key: int, buffer: TokenBuffer, packed: Packed, exchange: Exchange) -> Array:
    """A random order of a window's blocks, any stretch of which has its share of each source, file and document."""
    runs, added = packed.runs, np.arange(len(packed.plan.first_runs), len(packed.plan))
    firsts = np.unique(runs.blocks, return_index=True)[1][exchange.own]
    middles = runs.starts[firsts] + runs.lengths[firsts] // 2
    rows = buffer.order[np.searchsorted(buffer.edges[:-1], middles, side="right") - 1]
    of_added = (row.text.ids.repeat(len(row.starts)) for row in exchange.released)
    ids = np.concatenate([buffer.documents.ids[rows], *of_added])
    # In the order of the corpus, but with neighbours shuffled, or rows that take turns there could fall into step.
    distinct, which = np.unique(ids, return_inverse=True)
    ranks = np.argsort(np.lexsort(spec.ids.decode(distinct)[::-1]))[which]
    keys = np.append(middles, added), hashes(key, ranks), ranks // _NEIGHBOURS
    lined_up = np.append(exchange.own, added)[np.lexsort(keys)]
    order: Array = lined_up[lattice(key, len(lined_up))]
    return order


class HeldRows:
    """The long rows of one lane that still have blocks to give.

    Together they hold at most `buffer_bytes` tokens, and the longest of them beyond that. A row that finds no room
    gives all its blocks to its own window.
    """

    def __init__(self, spec: StreamSpec, key: int) -> None:
        self.rows: list[Held] = []  # by source, as a state lists them
        self._key, self._packer, self._sources = key, spec.stages.packer, [source.index for source in spec.sources]
        self._is_on = spec.spreads and self._packer.goes_by_lengths
        self._room, self._most_tokens = self._packer.room, spec.order.buffer_bytes
        pace = spec.order.buffer_bytes / max(_BYTES_A_TOKEN * self._packer.block_size, _LEAST_BYTES)
        # A row is long if it needs over two windows at that pace; or in a window too small for it, if it fills one.
        self._long = 2 * pace * self._room if pace >= _SLOWEST else max(self._room, spec.order.buffer_bytes / 4)
        self._pace = max(_SLOWEST, pace)
        self._own = max(0, int(self._pace) - 1)  # inner blocks that a row's first window keeps, beside its two ends
        self._window, self._admitted, self._sizes = 0, set[tuple[int, int]](), list[int]()
        self.expected = Counter[int]()  # by source, the tokens that the held rows are likely to give to the window

    @property
    def is_in_use(self) -> bool:
        """Whether the latest window had to do with any long row."""
        return bool(self._sizes)

    @property
    def next_blocks(self) -> list[Array]:
        """The tokens of one for each row."""
        return [row.text.tokens.ids[row.starts[0] :][: self._room] for row in self.rows]

    def begin(self, window: int) -> None:
        self._window, self._admitted, self._sizes, self.expected = window, set(), [], Counter()
        for row, count in zip(self.rows, self._due(self.rows, {}), strict=True):
            self._sizes.append((len(row.starts) - count) * self._room)
            self.expected[row.source] += count * self._room

    def admit(self, documents: Documents) -> Counter[int]:
        """Choose the long ones among new rows. Gives, by source, about how many tokens that takes from the window."""
        losses, inner = Counter[int](), documents.tokens.lengths - self._room
        is_long = (inner >= self._long) & ~documents.is_example
        for at in np.flatnonzero(is_long).tolist() if self._is_on else ():
            sizes = [*self._sizes, int(inner[at]) - self._own * self._room]
            if sum(sizes) - max(sizes) <= self._most_tokens:
                self._sizes = sizes
                self._admitted.add((int(documents.rows[at]), int(documents.spans[at, 0])))
                losses[int(documents.sources[at])] += sizes[-1]
        return losses

    def exchange(
        self,
        buffer: TokenBuffer,
        packed: Packed,
        windows_left: Mapping[int, float],
        parts_of: Callable[[Documents], list[RowPart]],
    ) -> Exchange:
        """Add the blocks that are due to a window's plan, and hold back blocks of the rows that were admitted to it.

        `windows_left` is the time that each source's rows may still take.
        """
        released, withheld, is_kept = self._release(windows_left), [], np.ones(len(packed.plan), bool)
        for runs in self._to_hold(buffer, packed.runs, windows_left):
            text = buffer.pieces(runs.starts[:1], runs.starts[-1:] + self._room + 1)
            withheld.append(Held(parts_of(text)[0].alone(), text, runs.starts - runs.starts[0]))
            is_kept[runs.blocks] = False
        self.rows = sorted([*self.rows, *withheld], key=lambda row: self._sources.index(row.source))
        if released:
            pieces = Documents.concatenate([row.pieces(self._room) for row in released], joins_ids=False)
            packed.plan.more = self._packer.plan_apart(pieces, buffer.columns.keys() - {"ids", *IF_ABSENT})
        return Exchange(np.flatnonzero(is_kept), released, withheld)

    def _release(self, windows_left: Mapping[int, float]) -> list[Held]:
        counts = self._due(self.rows, windows_left)
        due = [row.only(slice(count)) for row, count in zip(self.rows, counts, strict=True) if count]
        rest = (row.only(slice(count, None)) for row, count in zip(self.rows, counts, strict=True))
        self.rows = [row for row in rest if len(row.starts)]
        return due

    def _to_hold(self, buffer: TokenBuffer, runs: Runs, windows_left: Mapping[int, float]) -> list[Runs]:
        """For each row that was admitted to this window, those of its blocks that later windows are to have."""
        if not self._admitted:
            return []
        places = np.searchsorted(buffer.edges[:-1], runs.starts, side="right") - 1
        is_inner = (runs.starts > buffer.edges[places]) & (runs.starts + self._room + 1 < buffer.edges[places + 1])
        is_admitted = np.isin(buffer.documents.rows, [row for row, _ in self._admitted])[buffer.order[places]]
        inner = np.flatnonzero(is_inner & is_admitted & (runs.lengths == self._room))
        inner = inner[np.argsort(runs.starts[inner])]
        found, documents = [], buffer.documents
        for ours in np.split(inner, np.flatnonzero(np.diff(places[inner])) + 1) if len(inner) else ():
            at = buffer.order[places[ours[0]]]
            row, start, source = (int(of[at]) for of in (documents.rows, documents.spans[:, 0], documents.sources))
            if (row, start) in self._admitted and windows_left[source] >= _FEWEST_WINDOWS and self._own < len(ours):
                found.append(runs.where(ours[self._own :]))
        return found

    def _due(self, rows: list[Held], windows_left: Mapping[int, float]) -> list[int]:
        turns = uniform(key_of(self._key, "held"), np.array([row.text.ids[0] for row in rows], np.int64))
        blocks = np.array([len(row.starts) for row in rows])
        at_pace = np.floor((self._window + 1) * self._pace + turns) - np.floor(self._window * self._pace + turns)
        in_time = np.floor(blocks / np.array([windows_left.get(row.source, np.inf) + 1 for row in rows]) + turns)
        counts: list[int] = np.minimum(blocks, np.maximum(at_pace, in_time)).astype(np.int64).tolist()
        return counts
