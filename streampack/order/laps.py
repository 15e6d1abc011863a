"""The order in which each track reads its segments, so that the tracks are at different depths of their files.

The files may all be sorted alike inside. So a track lines its segments up by their depth, and goes through them in
*laps*. The tracks begin at evenly spaced points of a lap. They keep that distance, since they read at the same pace:

    depth     0  1  2  3  4  5  6  7  8  9 10 11
    track 0   a        b        c        d          its first lap is a, b, c, d
                    e        f        g        h    and its second takes other segments
    track 1      C        D        A        B       this one begins in the middle of a lap
"""

from functools import partial
from math import isqrt

import numpy as np

from .._util.arrays import Array
from .._util.randomness import below, key_of, ordering, spread
from .schedule import Assignment, Strides

_MOST_STEPS = 16  # in a lap. They are short, so that it matters little if some tracks are a step ahead.


def in_laps(assignment: Assignment, runs: list[Array], key: int, strides: Strides) -> list[Array]:
    """For each track, a permutation of the numbers of its segments."""
    corpus, tracks = assignment.corpus, len(runs)
    parts, numbers = corpus.find(np.concatenate(runs))
    depths = np.split((numbers + 0.5) / corpus.counts[parts], np.cumsum([len(run) for run in runs[:-1]], dtype=int))
    usual, most = max(1, len(parts) // (tracks * strides.length)), -(-max(map(len, runs)) // strides.length)
    laps = max(isqrt(usual), usual // min(_MOST_STEPS, tracks))
    ranks = (spread(key, laps)[:, None] + np.arange(0, most, laps)).ravel()
    points = (ordering(key_of(key, "points"), tracks) + assignment.shard / assignment.lanes) / tracks
    starts = (below(key_of(key, "laps", assignment.shard), np.arange(tracks), laps) + points) / laps

    def order(depths: Array, start: float, count: int) -> Array:
        own, first = np.argsort(depths[:: strides.length], kind="stable")[ranks[ranks < count]], int(start * count)
        return np.concatenate([own[first:], own[:first]])

    pairs = zip(depths, starts.tolist(), strict=True)
    return [strides.shuffled(partial(order, own, start), len(own)) for own, start in pairs]
