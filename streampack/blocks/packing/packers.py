"""The ways to fill blocks with documents."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array
from ...tokenization.encoded import IGNORED
from .buffer import SpecialTokens, TokenBuffer, line_up
from .documents import Documents
from .plan import PackingPlan, Runs, best_fit, concat, interleaved, next_fit, one_a_block

_LEAST_GAP = 1 / 64  # of a block. A smaller one stays padding, as scraps of text are of no use.


class Packed(NamedTuple):
    """The blocks of one window."""

    plan: PackingPlan
    runs: Runs  # the text that each block uses up
    leftover: int = 0  # tokens at the buffer's end that wait for the next window
    dropped_tokens: int = 0
    keeps_last: bool = False  # whether the last block, which may be the one with padding, is not to be shuffled
    is_constrained: bool = False  # whether more than its tokens decided the blocks, which a checksum then has to show
    owners: Array | None = None  # each block's source, if blocks hold other amounts of text than were read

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

    def likely_gains(self, parts: Sequence[Documents]) -> Counter[int]:
        """By source, about how many more tokens the blocks will hold than these documents do."""
        return Counter()

    def line_up(self, documents: Documents, order: Array, columns: Collection[str]) -> TokenBuffer:
        return line_up(documents, order, self.special, {*columns, *self.columns}, self.block_size)

    def filler(self, buffer: TokenBuffer) -> PackingPlan:
        """One block of padding."""
        nothing = np.zeros(1, np.int64)
        return PackingPlan.of(buffer, one_a_block(nothing, nothing, self.room), self.block_size, count=1)

    def plan_apart(self, pieces: Documents, columns: Collection[str]) -> PackingPlan:
        """A block for each piece, all of which hold a block's text and the token that follows it."""
        buffer, count = self.line_up(pieces, np.arange(len(pieces)), columns), len(pieces)
        runs = Runs(np.arange(count), buffer.edges[:-1], np.full(count, self.room), np.ones(count, bool))
        return self._plan(buffer, runs)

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
    """Lays the documents end to end, and cuts wherever a block is full.

    Examples are not cut. They get blocks by best fit, or in their order if they are not shuffled. The plain text runs
    on through the gaps in those blocks.
    """

    wastes_nothing = True

    def is_enough(self, documents: Documents, could_be_more: bool) -> bool:
        # With a block of its own, a window's leftover never reaches into an earlier window.
        return int(self.special.sizes(documents).sum()) >= self.room + self.look_ahead

    def line_up(self, documents: Documents, order: Array, columns: Collection[str]) -> TokenBuffer:
        return super().line_up(documents, order[np.argsort(~documents.is_example[order], kind="stable")], columns)

    def pack(self, buffer: TokenBuffer, key: int, is_last: bool) -> Packed:
        if buffer.edges[count := int(np.count_nonzero(buffer.documents.is_example))]:
            return self._with_examples(buffer, count, is_last)
        # The last block's frame ends the last document, so that needs no separator.
        is_framed = is_last and buffer.size > 0 and buffer.columns["ids"][buffer.size - 1] in self.special.tail
        runs, leftover = concat(buffer.size - is_framed, self.room, self.look_ahead, is_last)
        return Packed(self._plan(buffer, runs), runs, leftover, keeps_last=is_last)

    def _with_examples(self, buffer: TokenBuffer, count: int, is_last: bool) -> Packed:
        """The buffer's first `count` documents are examples."""
        text_start = int(buffer.edges[count])
        starts = buffer.starts[buffer.starts < text_start]
        fit = next_fit if (np.diff(buffer.order[:count]) > 0).all() else best_fit
        examples = fit(starts, np.diff(starts, append=text_start), self.room, gap=0)
        gaps = self.room - np.bincount(examples.blocks, examples.lengths).astype(np.int64)
        gaps[gaps < _LEAST_GAP * self.room] = 0
        spare = buffer.size - text_start - int(gaps.sum())
        full = max(0, spare - self.look_ahead) // self.room
        # Unless a block's worth of text is used, a leftover could reach into an earlier window.
        if is_last or gaps.sum() + full * self.room < self.room:
            full = -(-max(0, spare) // self.room)
        numbers = interleaved([len(gaps), full])
        spaces = np.append(gaps, np.full(full, self.room))[np.argsort(numbers)]
        edges = np.minimum(text_start + np.append(0, np.cumsum(spaces)), buffer.size)

        # The end of a document goes before a block's examples, so that none of those follows a text that breaks off.
        ends = np.append(buffer.edges[1:][self.special.around(buffer.documents)[1][buffer.order]], buffer.size + 1)
        low, high, middle = edges[:-1], edges[1:], ends[np.searchsorted(ends, edges[:-1], side="right")]
        middle, blocks = np.where((middle <= high) & (spaces < self.room), middle, low), np.arange(len(low))
        before = Runs(blocks, low, middle - low, np.zeros(len(low), bool))
        after = Runs(blocks, middle, high - middle, high < buffer.size)
        columns = zip(before, examples._replace(blocks=numbers[examples.blocks]), after, strict=True)
        runs = Runs(*map(np.concatenate, columns))
        plan = self._plan(buffer, runs := runs.where(runs.lengths > 0))
        if self.look_ahead:  # a gap's first token is the target of the block before, so it is not one again
            is_continued = (low > text_start) | (not buffer.documents.opens[buffer.order[count : count + 1]].all())
            trained = buffer.columns.setdefault("trained", np.ones(len(buffer.columns["ids"]), bool))
            trained[low[is_continued & (middle == low) & (high > low) & (spaces < self.room)]] = False
        return Packed(plan, runs, buffer.size - int(edges[-1]), keeps_last=is_last, is_constrained=True)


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
