"""Which runs of a token buffer go into which block. A block stays such a list, with no padding, until it is used."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, Columns, copy_runs, empty, run_indices, starts_of
from ..._util.threads import cached
from ...tokenization.encoded import IF_ABSENT
from .buffer import TokenBuffer


class Runs(NamedTuple):
    """Stretches of a token buffer, as arrays with an entry for each."""

    blocks: Array  # numbered from 0 without gaps; the runs of a block keep their order
    starts: Array
    lengths: Array
    goes_on: Array  # whether the token after the run continues its text

    def where(self, is_kept: Array) -> "Runs":
        return Runs(*(values[is_kept] for values in self))


def concat(size: int, room: int, unneeded: int, is_last: bool) -> tuple[Runs, int]:
    """Cut `size` tokens into blocks with `room` each. Also gives how many are left over for the next window.

    No block is started for the last `unneeded` tokens alone.
    """
    needed = max(0, size - unneeded)
    count = -(-needed // room) if is_last else needed // room
    starts = np.arange(count) * room
    lengths = np.minimum(room, size - starts)
    return Runs(np.arange(count), starts, lengths, starts + lengths < size), 0 if is_last else size - count * room


def one_a_block(starts: Array, lengths: Array, room: int) -> Runs:
    """Give each document its own blocks."""
    counts = -(-lengths // room)
    before = run_indices(np.zeros_like(counts), counts) * room
    remaining = np.repeat(lengths, counts) - before
    return Runs(
        np.arange(len(before)), np.repeat(starts, counts) + before, np.minimum(room, remaining), remaining > room
    )


def best_fit(starts: Array, lengths: Array, room: int, gap: int) -> Runs:
    """Best-fit decreasing: the longest run first, each into the fullest block that it fits.

    `gap` tokens go between two runs. Only a document longer than `room` is cut.
    """
    runs = one_a_block(starts, lengths, room)
    blocks = runs.blocks.copy()  # a block is named after its first run
    longest_first = np.argsort(-runs.lengths, kind="stable")[np.count_nonzero(runs.lengths == room) :]
    spaces: list[int] = []  # the amounts of free space that some block has, sorted
    blocks_with: dict[int, list[int]] = {}
    chosen = []
    for run, size in zip(longest_first.tolist(), (runs.lengths[longest_first] + gap).tolist(), strict=True):
        index = bisect_left(spaces, size)
        if index == len(spaces):
            block, space = run, room + gap
        else:
            space = spaces[index]
            block = blocks_with[space].pop()
            if not blocks_with[space]:
                del blocks_with[space], spaces[index]
        chosen.append(block)
        if space > size:
            if space - size not in blocks_with:
                insort(spaces, space - size)
            blocks_with.setdefault(space - size, []).append(block)
    blocks[longest_first] = chosen
    return runs._replace(blocks=np.unique(blocks, return_inverse=True)[1])


def next_fit(starts: Array, lengths: Array, room: int, gap: int) -> Runs:
    """As `best_fit`, but the runs keep their order: one that does not fit its block begins the next."""
    runs, is_first, space = one_a_block(starts, lengths, room), [], 0
    for size in (runs.lengths + gap).tolist():
        is_first.append(size > space)
        space = (room + gap if size > space else space) - size
    return runs._replace(blocks=np.cumsum(is_first, dtype=np.int64) - 1)


def interleaved(counts: Sequence[int]) -> Array:
    """New numbers for groups of so many blocks, which spread each group evenly. The last block stays the last."""
    shares = np.concatenate([np.arange(1, count + 1) / max(1, count) for count in counts])
    return np.argsort(np.argsort(shares, kind="stable"))


@dataclass
class PackingPlan:
    """Which runs of the columns make up each block of `width` tokens."""

    columns: Columns
    width: int
    run_starts: Array
    run_lengths: Array
    first_runs: Array  # of each block
    run_counts: Array
    per_block: Columns  # `filled`: the tokens before the padding; and what the objective adds
    more: "PackingPlan | None" = None  # further blocks, from other columns

    def __len__(self) -> int:
        return len(self.first_runs) + len(self.more or ())

    @classmethod
    def of(cls, buffer: TokenBuffer, runs: Runs, width: int, count: int | None = None) -> "PackingPlan":
        """Frame and pad the runs. A block with no run is padding alone."""
        count = int(runs.blocks.max(initial=-1)) + 1 if count is None else count
        head, tail = len(buffer.special.head), len(buffer.special.tail)
        every = np.arange(count)
        filled = np.bincount(runs.blocks, runs.lengths + tail, count).astype(np.int64)
        heads = np.where(filled > 0, head, 0)
        filled += heads

        def each_with_tail(values: Array, of_tail: Array | int) -> Array:
            return np.column_stack([values, np.broadcast_to(of_tail, len(values))]).ravel()

        blocks = np.concatenate([every, each_with_tail(runs.blocks, runs.blocks), every])
        lengths = np.concatenate([heads, each_with_tail(runs.lengths, tail), width - filled])
        head_at, tail_at, pad_at = buffer.size, buffer.size + head, buffer.size + head + tail
        starts = np.concatenate([np.full(count, head_at), each_with_tail(runs.starts, tail_at), np.full(count, pad_at)])
        kept = np.flatnonzero(lengths)
        kept = kept[np.argsort(blocks[kept], kind="stable")]
        counts = np.bincount(blocks[kept], minlength=count)
        return cls(buffer.columns, width, starts[kept], lengths[kept], starts_of(counts), counts, {"filled": filled})

    def fill(self, blocks: Array, id_type: type = np.int32) -> Columns:
        """Every column with a row for each of these blocks, and their entries of `per_block`."""
        whole = self._whole
        runs = run_indices(whole.first_runs[blocks], whole.run_counts[blocks])
        starts, lengths = whole.run_starts[runs], whole.run_lengths[runs]
        places, parts = starts_of(lengths), [(self.columns, lengths)]
        if self.more:
            of_more = lengths * (runs >= len(self.run_starts))
            parts = [(self.columns, lengths - of_more), (self.more.columns, of_more)]
        filled = {name: values[blocks] for name, values in whole.per_block.items()}
        for name, like in whole.columns.items():
            flat = empty((len(blocks) * self.width, *like.shape[1:]), id_type if name == "ids" else like.dtype)
            for columns, own in parts:
                if name in columns:
                    copy_runs(flat, places, columns[name], starts, own)
                else:
                    flat[run_indices(places, own)] = IF_ABSENT.get(name, 0)
            filled[name] = flat.reshape(len(blocks), self.width, *like.shape[1:])
        return filled

    @cached
    def _whole(self) -> "PackingPlan":
        """With the blocks and runs of `more` after our own. Of its columns, only the names and types hold."""
        if not (more := self.more):
            return replace(self)  # not itself, which would keep the window alive until the garbage is collected
        per_block = {
            name: np.concatenate([plan.per_block.get(name, np.zeros_like(plan.first_runs)) for plan in (self, more)])
            for name in self.per_block | more.per_block
        }
        runs = np.append(self.run_starts, more.run_starts), np.append(self.run_lengths, more.run_lengths)
        first_runs = np.append(self.first_runs, more.first_runs + len(self.run_starts))
        counts = np.append(self.run_counts, more.run_counts)
        return PackingPlan(self.columns | more.columns, self.width, *runs, first_runs, counts, per_block)
