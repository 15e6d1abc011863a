"""Blocks as lists of runs of a token buffer, so that padding takes no memory until a block is used."""

from dataclasses import dataclass

import numpy as np

from ..._util.arrays import Array, Columns, gather, run_indices, starts_of
from .buffer import TokenBuffer
from .runs import Runs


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

    def __len__(self) -> int:
        return len(self.first_runs)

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

    def fill(self, blocks: Array) -> Columns:
        """Every column with a row for each of these blocks, and their entries of `per_block`."""
        runs = run_indices(self.first_runs[blocks], self.run_counts[blocks])
        starts, lengths = self.run_starts[runs], self.run_lengths[runs]
        return {
            name: gather(column, starts, lengths).reshape(len(blocks), self.width, *column.shape[1:])
            for name, column in self.columns.items()
        } | {name: values[blocks] for name, values in self.per_block.items()}
