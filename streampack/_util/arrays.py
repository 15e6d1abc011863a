"""Vectorised operations on ragged data: one flat array, and the starts and lengths of runs in it."""

import mmap
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from ctypes import CDLL, c_bool, c_size_t, c_void_p
from math import prod
from typing import Any

import numpy as np
import numpy.typing as npt

from .. import compiled

Array = npt.NDArray[Any]
Columns = dict[str, Array]

_MOVED_BYTES = 4 << 20  # at a time
_COPY_TYPES = c_bool, *[c_void_p, c_size_t, c_size_t] * 2, c_void_p, c_size_t
# Unused memory, by its size. The ids of a window come in several small arrays.
_spare = {1 << power: deque[Array](maxlen=2 if power > 24 else 4 if power > 22 else 5) for power in range(20, 26)}


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    """As `np.empty`, but a window or a run of batches gets the memory of an earlier one, once no view of that is left.

    Otherwise the system clears new pages each time, which takes twice as long as filling them.
    """
    size = prod(shape) * np.dtype(dtype).itemsize
    if (room := 1 << (size - 1).bit_length()) not in _spare:
        return np.empty(shape, dtype)
    try:
        memory = (_spare[room] or _spare[2 * room]).pop()  # a short last window takes the memory of a full one
    except LookupError:
        memory = np.empty(room, np.uint8)
    values = np.frombuffer(memory.data[:size], dtype)  # through a memoryview, so that it is the base of all its views
    weakref.finalize(values, _spare[len(memory)].append, memory)
    return values.reshape(shape)


def copied(values: Array) -> Array:
    """Into memory from `empty`."""
    np.copyto(copy := empty(values.shape, values.dtype), values)
    return copy


def concatenate(parts: Sequence[Array], used_up: Sequence[int] = ()) -> Array:
    """The parts with the indices `used_up` are left with nonsense, as by `_move`."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    joined = empty(shape, np.result_type(*{part.dtype for part in parts}))
    if not used_up:
        return np.concatenate(parts, out=joined)
    for index, target in enumerate(np.split(joined, np.cumsum([len(part) for part in parts[:-1]]))):
        if index in used_up:
            _move(target, parts[index], [(0, 0, len(target))])
        else:
            target[:] = parts[index]
    return joined


def _move(target: Array, source: Array, runs: Iterable[Sequence[int]]) -> None:
    """Copy runs, and give their memory back on the way, so that a huge row's tokens are never held twice.

    Runs that touch form a stretch. Only the first and the last entry of a stretch are sure to keep their values.
    """
    step, low, high = _MOVED_BYTES // source.strides[0], 0, 0
    for place, first, length in runs:
        for start in range(first, first + length, step):
            low, high = low if high - 1 <= start <= high else start, min(start + step, first + length)
            target[place : (place := place + high - start)] = source[start:high]
            if high - low >= step:
                _give_back(source[low + 1 : high - 1])
                low = high - 1


def _give_back(values: Array) -> None:
    """Linux takes the whole pages of this part of an array, which read as zeros afterwards."""
    first = -(-values.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (values.ctypes.data + values.nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and size > 0 and values.flags.writeable and values.flags.c_contiguous:
        CDLL(None).madvise(c_void_p(first), c_size_t(size), mmap.MADV_DONTNEED)


def distinct(numbers: Array) -> list[int]:
    """Of small numbers from 0 on. `np.unique` would import `numpy.ma`, and so delay the first batch."""
    found: list[int] = np.flatnonzero(np.bincount(numbers)).tolist()
    return found


def starts_of(lengths: Array) -> Array:
    """Where runs of these lengths start when laid end to end."""
    starts: Array = lengths.cumsum() - lengths
    return starts


def run_indices(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for every run, joined."""
    indices = (starts - starts_of(lengths)).repeat(lengths)
    indices += np.arange(len(indices))
    return indices


def copy_runs(
    target: Array, places: Array, source: Array, starts: Array, lengths: Array, uses_up: bool = False
) -> None:
    """`source[start : start + length]` to `target[place:]`, for every run. It may use the runs up, as `_move`."""
    runs, widens = np.array([places, starts, lengths], np.int64), source.dtype == np.int32 and target.dtype == np.int64
    source = np.ascontiguousarray(source, None if widens and source.ndim == 1 else target.dtype)
    copy = compiled.function("copy_runs", *_COPY_TYPES)
    if uses_up:
        _move(target, source, runs.T.tolist())
    elif copy:
        if not copy(*_layout(target), *_layout(source), runs.ctypes.data, len(starts)):
            raise IndexError("a run lies outside its array")
    else:
        for place, start, length in runs.T.tolist():
            target[place : place + length] = source[start : start + length]


def _layout(values: Array) -> tuple[int, int, int]:
    return values.ctypes.data, len(values), values.itemsize * prod(values.shape[1:])


def gather(values: Array, starts: Array, lengths: Array, uses_up: bool = False) -> Array:
    """`values[start : start + length]` for every run, joined into a new array."""
    joined = empty((int(lengths.sum()), *values.shape[1:]), values.dtype)
    copy_runs(joined, starts_of(lengths), values, starts, lengths, uses_up)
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
