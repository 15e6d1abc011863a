"""Sorting a corpus's segments into strata: groups that are alike enough to stand in for each other."""

from typing import NamedTuple

import numpy as np

from .._util.arrays import Array

_STEPS = 4  # places for a class's edge, for each doubling of the size
_LEAST_SHARE = 50  # a stratum with less than 1/_LEAST_SHARE of the weight is not worth files of its own


class Stratum(NamedTuple):
    """Segments of one format and of about one size."""

    segments: Array  # their numbers, in the order of their files' names
    weight: int
    is_sequential: bool  # whether a lane that shares one with other lanes has to unpack all of it


def find_strata(weights: Array, kinds: Array, is_range: Array, is_sequential: Array) -> list[Stratum]:
    """Each argument has an entry for each segment.

    Shards that differ in size were mostly made by another process, from other text. They also hold another number
    of tokens for each stored byte. Ranges are all cut to one size, so theirs means nothing.
    """
    classes = np.zeros(len(weights), np.int64)
    for kind in np.unique(kinds[~is_range]):
        members = (kinds == kind) & ~is_range
        classes[members] = 1 + _size_classes(weights[members])
    labels = np.unique(kinds * (classes.max() + 1) + classes, return_inverse=True)[1]
    totals = np.bincount(labels, weights)
    labels = np.where(totals[labels] * _LEAST_SHARE < totals.sum(), totals.argmax(), labels)
    members_of = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    return [Stratum(found, int(weights[found].sum()), bool(is_sequential[found].all())) for found in members_of]


def _size_classes(weights: Array) -> Array:
    """Classes a factor of 4 wide, with their edges where the fewest bytes lie, so as not to part like files."""
    mantissas, exponents = np.frexp(weights)
    steps = exponents * _STEPS + ((2 * mantissas - 1) * _STEPS).astype(np.int64)  # a logarithm that is exact anywhere
    totals = np.bincount(steps % (2 * _STEPS), weights, 2 * _STEPS)
    near = 2 * (totals + np.roll(totals, 1)) + np.roll(totals, -1) + np.roll(totals, 2)
    classes: Array = (steps - near.argmin()) // (2 * _STEPS)
    return np.asarray(classes - classes.min())
