"""The arithmetic of filling blocks: which runs of a token buffer go into which block."""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, run_indices


class Runs(NamedTuple):
    """Stretches of a token buffer, as arrays with an entry for each."""

    blocks: Array  # numbered from 0 without gaps; the runs of a block keep their order
    starts: Array
    lengths: Array
    goes_on: Array  # whether the token after the run continues its text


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
