"""Finding blocks of endless repetition, by the rule of OLMo 2 (arxiv.org/abs/2501.00656)."""

import numpy as np

from .._util.arrays import Array

_LONGEST_PERIOD, _REPEATS = 13, 32
_ALL_EQUAL = int.from_bytes(b"\1" * 8, "little")


def is_repetitive(ids: Array, filled: Array) -> Array:
    """For each block: whether some run of 1 to 13 tokens comes 32 times in a row."""
    count, width = ids.shape
    if filled.min() < width:
        ids = np.where(np.arange(width) < filled[:, None], ids, -1 - np.arange(width, dtype=ids.dtype))
    flat, found = ids.ravel(), np.zeros(count, bool)
    equal = np.zeros(-(-flat.size // 8) * 8, bool)  # whether each token comes again a period later
    for period in range(1, min(_LONGEST_PERIOD, width // _REPEATS) + 1):
        np.equal(flat[:-period], flat[period:], out=equal[: flat.size - period])
        # Such a stretch holds many whole words of 8 entries in a row, which rules out most blocks at little cost.
        needed = (_REPEATS - 1) * period
        words, later = np.flatnonzero(equal.view("<u8") == _ALL_EQUAL), (needed - 7) // 8 - 1
        if len(words) <= later:
            continue
        rows = np.unique(words[:-later][words[later:] - words[:-later] == later] * 8 // width)
        if len(rows := rows[~found[rows]]):
            totals = np.zeros((len(rows), width - period + 1), np.int32)
            np.cumsum(ids[rows, :-period] == ids[rows, period:], axis=1, out=totals[:, 1:])
            found[rows] |= (totals[:, needed:] - totals[:, :-needed] == needed).any(axis=1)
    return found
