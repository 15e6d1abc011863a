"""The ways to fill blocks with documents."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array
from ...tokenization.encoded import IGNORED
from .buffer import SpecialTokens, TokenBuffer, line_up
from .documents import Documents
from .plan import PackingPlan, Runs, best_fit, concat, one_a_block


class Packed(NamedTuple):
    """The blocks of one window."""

    plan: PackingPlan
    runs: Runs  # the text that each block uses up
    leftover: int = 0  # tokens at the buffer's end that wait for the next window
    dropped_tokens: int = 0
    keeps_last: bool = False  # whether the last block, which may be the one with padding, is not to be shuffled

    def text_of(self, blocks: Array, buffer: TokenBuffer) -> Documents:
        """The text of these blocks and the leftover, in the buffer's order, with neighbouring runs joined."""
        ours = np.isin(self.runs.blocks, blocks)
        starts = np.append(self.runs.starts[ours], buffer.size - self.leftover)
        ends = starts + np.append(self.runs.lengths[ours], self.leftover)
        starts, ends = starts[starts < ends], ends[starts < ends]
        return buffer.pieces(np.setdiff1d(starts, ends), np.setdiff1d(ends, starts))


class Packer(ABC):
    """Fills blocks of `block_size` tokens. With `look_ahead=1`, each block also learns the token that follows it."""

    sample_by = "document"  # what a document is in a text file, unless the user says
    columns: Collection[str] = ()  # that it needs in the buffer
    goes_by_lengths = True  # whether the documents' lengths alone decide the number of blocks
    wastes_nothing = False  # whether even the count of tokens alone does

    def __init__(self, block_size: int, special: SpecialTokens, look_ahead: int = 0) -> None:
        self.block_size, self.special, self.look_ahead = block_size, special, look_ahead
        self.room = block_size - len(special.head) - len(special.tail)
        if self.room < 2:
            raise ValueError(f"block_size={block_size} leaves no room for text")

    @abstractmethod
    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        """`key` seeds any random choice, and `is_last` says that no window follows."""

    def is_enough(self, documents: Documents, could_be_more: bool) -> bool:
        """Whether a window may close with these documents."""
        return bool(self.special.sizes(documents).any())

    def check_first(self, documents: Documents, names: Mapping[int, str]) -> None:  # noqa: B027
        """Raise if a lane's first window shows that the corpus, or a source of these, does not suit this packing."""

    def line_up(self, documents: Documents, order: Array, columns: Collection[str]) -> TokenBuffer:
        return line_up(documents, order, self.special, {*columns, *self.columns}, self.block_size)

    def filler(self, buffer: TokenBuffer) -> PackingPlan:
        """One block of padding."""
        nothing = np.zeros(1, np.int64)
        return PackingPlan.of(buffer, one_a_block(nothing, nothing, self.room), self.block_size, count=1)

    def _plan(self, buffer: TokenBuffer, runs: Runs) -> PackingPlan:
        plan, goes_on, ends = PackingPlan.of(buffer, runs, self.block_size), runs.goes_on, runs.starts + runs.lengths
        if (boundaries := buffer.columns.get("boundaries")) is not None:
            goes_on = goes_on & ~boundaries[ends]
            boundaries[runs.starts] = True
        if self.look_ahead:
            goes_on = goes_on & buffer.columns["trained"][ends] if "trained" in buffer.columns else goes_on
            plan.per_block["next_id"] = np.full(len(plan), IGNORED)
            plan.per_block["next_id"][runs.blocks[goes_on]] = buffer.columns["ids"][ends[goes_on]]
        return plan


class Concat(Packer):
    """Lays the documents end to end, and cuts wherever a block is full."""

    wastes_nothing = True

    def is_enough(self, documents: Documents, could_be_more: bool) -> bool:
        # With a block of its own, a window's leftover never reaches into an earlier window.
        return int(self.special.sizes(documents).sum()) >= self.room + self.look_ahead

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        # The last block's frame ends the last document, so that needs no separator.
        is_framed = is_last and buffer.size > 0 and buffer.columns["ids"][buffer.size - 1] in self.special.tail
        runs, leftover = concat(buffer.size - is_framed, self.room, self.look_ahead, is_last)
        return Packed(self._plan(buffer, runs), runs, leftover, keeps_last=is_last)


class BestFit(Packer):
    """Keeps documents whole where they fit a block, and puts several in one to spare padding."""

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        runs = best_fit(buffer.starts, buffer.lengths, self.room, gap=len(self.special.tail))
        return Packed(self._plan(buffer, runs), runs)


class OneABlock(Packer):
    """Gives each document blocks of its own."""

    sample_by = "line"

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        runs = one_a_block(buffer.starts, buffer.lengths, self.room)
        return Packed(self._plan(buffer, runs), runs)


PACKERS: dict[str, type[Packer]] = {"concat": Concat, "best-fit": BestFit, "none": OneABlock}
