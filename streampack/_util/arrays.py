"""Vectorised operations on ragged data: one flat array, and the starts and lengths of runs in it."""

import weakref
from collections import deque
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Columns = dict[str, Array]

_LONG_RUN = 48  # from this mean length on, copying run by run beats building an index
_spare = {1 << power: deque[Array](maxlen=2) for power in range(20, 26)}  # unused memory, by its size


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """As `np.empty`, but a window or a run of batches gets the memory of an earlier one, once no view of that is left.

    Otherwise the system clears new pages each time, which takes twice as long as filling them.
    """
    size = prod(shape) * np.dtype(dtype).itemsize
    if (room := 1 << (size - 1).bit_length()) not in _spare:
        return np.empty(shape, dtype)
    try:
        memory = _spare[room].pop()
    except IndexError:
        memory = np.empty(room, np.uint8)
    values = np.frombuffer(memory.data[:size], dtype)  # through a memoryview, so that it is the base of all its views
    weakref.finalize(values, _spare[room].append, memory)
    return values.reshape(shape)


def widened(values: Array) -> Array:
    """A copy as int64."""
    np.copyto(copy := empty(values.shape, np.int64), values)
    return copy


def concatenate(parts: Sequence[Array]) -> Array:
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    return np.concatenate(parts, out=empty(shape, np.result_type(*{part.dtype for part in parts})))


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
    joined = empty((int(lengths.sum()), *values.shape[1:]), values.dtype)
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
