"""What the objectives share. A recipe is an objective bound to a tokenizer and a shape of block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Columns
from ..packing import packers
from ..packing.documents import Documents
from ..packing.layout import Layout
from ..packing.table import NO_CARRY, Carry, Marks, Table, line_up
from ..randomness import ordering
from ..tokenization.encoded import Encoded
from ..tokenization.encoder import Encoder

IGNORED = -100
EXTRAS = ("offsets", "word_ids", "special_tokens_mask", "document_ids", "source_ids")
ISOLATIONS = ("positions", "flash", "mask")


@dataclass(frozen=True)
class Shape:
    block_size: int
    packing: str
    isolate: str | None
    first_position: int
    extras: tuple[str, ...]


class Packed(NamedTuple):
    layout: Layout
    leftover: int = 0
    dropped_tokens: int = 0


class Blocks(NamedTuple):
    """Rows for the model, and each one's count of real tokens and of terms in the loss."""

    fields: Columns
    tokens: list[int]
    targets: list[int]


class Recipe(ABC):
    look_ahead = 0  # tokens that a block needs beyond its own

    def __init__(self, shape: Shape, marks: Marks) -> None:
        self.shape, self.marks = shape, marks
        self.room = shape.block_size - len(marks.head) - len(marks.tail)
        self.columns = {*shape.extras, *(["boundaries"] if shape.isolate else [])}
        self.needs_detail = bool({"offsets", "word_ids"} & self.columns)
        if self.room < 2:
            raise ValueError(f"block_size={shape.block_size} leaves no room for text")

    @abstractmethod
    def label(self, columns: Columns, key: int, numbers: Array) -> tuple[Columns, Array]:
        """The model's fields and the count of targets, for filled blocks with these numbers in their lane."""

    def encode(self, encoder: Encoder, texts: list[str]) -> tuple[Encoded, int | None]:
        """The texts' tokens, and the index of a text that the engine got wrong, if one was found."""
        encoded = encoder.encode(texts)
        return encoded, encoder.spot_check(texts, encoded)

    def sizes(self, documents: Documents) -> Array:
        """Each document's tokens, with its marks."""
        before, after = self.marks.before is not None, self.marks.after is not None
        sizes: Array = documents.tokens.lengths + (documents.opens & before) + (documents.closes & after)
        return sizes

    def is_enough(self, documents: Documents, could_be_more: bool) -> bool:
        """Whether a window may close. With a block of its own, its leftover never reaches into an earlier one."""
        needed = self.room + self.look_ahead if self.shape.packing == "concat" else 1
        return int(self.sizes(documents).sum()) >= needed

    def check_first(self, documents: Documents) -> None:  # noqa: B027
        """Raise if a lane's first window shows that the corpus does not suit the objective."""

    def line_up(self, documents: Documents, key: int | None, carry: Carry = NO_CARRY) -> Table:
        order = ordering(key, len(documents))
        return line_up(documents, order, self.marks, self.columns, carry, self.shape.block_size)

    def runs(self, packing: str, starts: Array, lengths: Array) -> packers.Runs:
        if packing == "none":
            return packers.one_a_block(starts, lengths, self.room)
        return packers.best_fit(starts, lengths, self.room, gap=len(self.marks.tail))

    def pack(self, table: Table, documents: Documents, key: int, is_last: bool) -> Packed:
        ids, leftover = table.columns["ids"], 0
        if self.shape.packing == "concat":
            # The last block's frame ends the last document, so that needs no separator.
            size = table.size - (is_last and table.size > 0 and ids[table.size - 1] in self.marks.tail)
            runs, leftover = packers.concat(int(size), self.room, self.look_ahead, is_last)
        else:
            runs = self.runs(self.shape.packing, table.starts, table.lengths)
        layout = Layout.of(table, runs, self.marks, self.shape.block_size)
        goes_on = runs.goes_on
        if (boundaries := table.columns.get("boundaries")) is not None:
            goes_on = goes_on & ~boundaries[runs.starts + runs.lengths]
            boundaries[runs.starts] = True
        if self.look_ahead:
            layout.per_block["next_id"] = np.full(len(layout), IGNORED)
            layout.per_block["next_id"][runs.blocks[goes_on]] = ids[(runs.starts + runs.lengths)[goes_on]]
        return Packed(layout, leftover)

    def render(self, layout: Layout, blocks: Array, key: int, numbers: Array) -> Blocks:
        columns = layout.fill(blocks)
        if self.shape.isolate:
            columns["boundaries"][:, : len(self.marks.head) + 1] = False
            columns["boundaries"][:, 0] = True
        fields, targets = self.label(columns, key, numbers)
        if self.shape.isolate:
            fields["position_ids"] = self._positions(columns["boundaries"])
        fields |= {name: columns[name].astype(np.int64) for name in self.shape.extras}
        return Blocks(fields, columns["filled"].tolist(), targets.tolist())

    def filler(self, nothing: Documents) -> Blocks:
        """One block of padding, with no target."""
        table, one = self.line_up(nothing, None), np.zeros(1, np.int64)
        layout = Layout.of(table, packers.one_a_block(one, one, self.room), self.marks, self.shape.block_size, 1)
        return self.render(layout, one, 0, one)

    def is_padding(self, columns: Columns) -> Array:
        padding: Array = np.arange(self.shape.block_size) >= columns["filled"][:, None]
        return padding

    def _positions(self, boundaries: Array) -> Array:
        starts = np.flatnonzero(boundaries)
        positions = np.arange(boundaries.size)
        positions -= np.repeat(starts - self.shape.first_position, np.diff(starts, append=boundaries.size))
        return positions.reshape(boundaries.shape)
