"""Which slots a step has once some lanes have ended, and which rank takes each.

With 3 lanes a, b, c on 3 ranks, batches of 1, and lane a ending after one block:

    slot    0   1   2   3   4   5   6   7   8   9   10  11
    block   a0  b0  c0  -   b1  c1  -   b2  c2  -   b3  c3
    step    1   1   1       2   2       2   3       3   3
    rank    0   1   2       1   2       0   2       1   0
"""

import numpy as np

from .._util.arrays import Array

UNKNOWN = 1 << 40  # the length of a lane whose end has not been seen


def real_slots(first: int, count: int, lengths: Array) -> Array:
    """The next `count` slots from `first` on that have a block, or all that are left."""
    lanes, span = len(lengths), count
    while True:
        slots = np.arange(first, first + span)
        slots = slots[slots // lanes < lengths[slots % lanes]]
        if len(slots) >= count or first + span >= int(lengths.max()) * lanes:
            return slots[:count]
        span *= 2


def slot_after(blocks: int, lengths: Array) -> int:
    """Where a pass stands when it has handed out so many blocks."""
    lanes, low, high = len(lengths), blocks, blocks * len(lengths)
    while low < high:
        middle = (low + high) // 2
        before = np.minimum((middle - np.arange(lanes) + lanes - 1) // lanes, lengths).sum()
        low, high = (middle + 1, high) if before < blocks else (low, middle)
    return low


def takers_of(makers: Array, ranks: int) -> Array:
    """All ranks take equally many of a step's blocks, and as far as possible those that they make themselves."""
    takers = makers.copy()
    made = np.bincount(takers, minlength=ranks)
    due = len(makers) // ranks + (np.arange(ranks) < len(makers) % ranks)
    by_maker = np.argsort(takers, kind="stable")
    is_spare = np.arange(len(makers)) - np.repeat(np.cumsum(made) - made, made) >= np.repeat(due, made)
    takers[by_maker[is_spare]] = np.repeat(np.arange(ranks), np.maximum(0, due - made))
    return takers
