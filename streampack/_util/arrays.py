"""Vectorised operations on ragged data: one flat array, and the starts and lengths of runs in it."""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Columns = dict[str, Array]

_LONG_RUN = 48  # from this mean length on, copying run by run beats building an index
_REUSED_BYTES = range(4 << 20, 32 << 20)
_spare: deque[Array] = deque(maxlen=2)


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """As `np.empty`, but a window's tokens get the memory of an earlier window's, once no view of that is left.

    Otherwise the system clears new pages for each window, which takes twice as long as filling them.
    """
    if (size := prod(shape) * np.dtype(dtype).itemsize) not in _REUSED_BYTES:
        return np.empty(shape, dtype)
    memory = None
    with suppress(IndexError):  # one of another size is dropped
        while not size <= len(memory := _spare.pop()) <= 2 * size:
            memory = None
    if memory is None:
        memory = np.empty(size + size // 4, np.uint8)
    values = np.frombuffer(memory.data[:size], dtype)  # through a memoryview, so that it is the base of all its views
    weakref.finalize(values, _spare.append, memory)
    return values.reshape(shape)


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
