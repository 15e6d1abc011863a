"""Vectorised operations on ragged data: one flat array, and the starts and lengths of runs in it."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Columns = dict[str, Array]

_LONG_RUN = 48  # from this mean length on, copying run by run beats building an index


def starts_of(lengths: Array) -> Array:
    """Where runs of these lengths start when laid end to end."""
    starts: Array = np.cumsum(lengths) - lengths
    return starts


def run_indices(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for every run, joined."""
    indices = np.repeat(starts - starts_of(lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def gather(values: Array, starts: Array, lengths: Array) -> Array:
    """`values[start : start + length]` for every run, joined into a new array."""
    if lengths.sum() <= _LONG_RUN * len(lengths):
        return values.take(run_indices(starts, lengths), axis=0)
    # np.concatenate would hand the GIL back and forth for each run, which slows the training thread.
    view, width = values.data.cast("B"), values.strides[0]
    # NumPy asks for huge pages. In a `bytearray`, the page faults of a whole window cost as much as the copying.
    joined = np.empty((int(lengths.sum()), *values.shape[1:]), values.dtype)
    target, runs = joined.data.cast("B"), np.stack([np.cumsum(lengths), starts, starts + lengths]) * width
    place = 0
    for stop, start, end in zip(*runs.tolist(), strict=True):
        target[place:stop], place = view[start:end], stop
    return joined


def run_sums(values: Array, lengths: Array) -> Array:
    """The sum of each run; unlike `np.add.reduceat`, right for empty ones."""
    totals = np.concatenate([[0], np.cumsum(values)])
    ends = np.cumsum(lengths)
    sums: Array = totals[ends] - totals[ends - lengths]
    return sums


def any_in(flags: Array, lengths: Array) -> Array:
    """For each run: whether it has a flag that is set."""
    return run_sums(flags, lengths) > 0 if flags.any() else np.zeros(len(lengths), bool)
