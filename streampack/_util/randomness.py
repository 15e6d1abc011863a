"""Everything random, as fixed functions of a key and an index.

Their outputs are part of the state format. That is why none comes from NumPy's or Python's generators,
which may change between releases.
"""

import hashlib

import numpy as np

from .arrays import Array

_FEISTEL_ROUNDS = 6
_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def key_of(*parts: int | str) -> int:
    """A 64-bit key for one purpose, such as `key_of(seed, "masks", lane)`."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def hashes(key: int, indices: Array) -> Array:
    """SplitMix64 at each index. Different indices never collide, so sorting by them has no ties."""
    return _mixed(indices.astype(np.uint64) * _GAMMA + np.uint64(key))


def hashes_of_runs(key: int, starts: Array, length: int) -> Array:
    """As `hashes`, and quicker, for a row of consecutive indices from each start on."""
    firsts = starts.astype(np.uint64) * _GAMMA + np.uint64(key)
    return _mixed(firsts[:, None] + np.arange(length, dtype=np.uint64) * _GAMMA)


def _mixed(values: Array) -> Array:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values ^= values >> np.uint64(shift)
        values *= np.uint64(factor)
    values ^= values >> np.uint64(31)
    return values


def seeds(key: int, indices: Array) -> Array:
    """For a user's function: a number of 32 bits for each index, which any generator takes."""
    return (hashes(key, indices) >> np.uint64(32)).astype(np.int64)


def uniform(key: int, indices: Array) -> Array:
    """A float in [0, 1) for each index."""
    return (hashes(key, indices) >> np.uint64(11)).astype(np.float64) * 2.0**-53


def below(key: int, indices: Array, bound: Array | int) -> Array:
    """An integer in [0, bound) for each index."""
    drawn: Array = (hashes(key, indices) >> np.uint64(1)).astype(np.int64) % bound
    return drawn


def ordering(key: int | None, count: int) -> Array:
    """A permutation of `range(count)`: the identity if there is no key."""
    indices = np.arange(count)
    return indices if key is None else np.argsort(hashes(key, indices))


def permute(key: int, count: int, indices: Array) -> Array:
    """Some entries of a permutation of `range(count)`, without holding the rest.

    A Feistel network permutes the next power of four; values that land outside go through it again.
    """
    half = np.uint64(max(1, ((count - 1).bit_length() + 1) // 2))
    mask = np.uint64((1 << int(half)) - 1)
    values = indices.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> half, values[outside] & mask
        for turn in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (hashes(key_of(key, turn), right) & mask)
        values[outside] = (left << half) | right
        outside = outside[values[outside] >= count]
    return values.astype(np.int64)


def lattice(key: int, count: int) -> Array:
    """A permutation of `range(count)` that is more even than `spread`, and less random.

    Each number lands a fixed part of the way round from the one before. As with the golden ratio, that part has a
    continued fraction of small terms, so any run of numbers is spread evenly over the whole.
    """
    numerator, denominator = 0, 1
    for term in below(key, np.arange(48), 2).tolist():
        numerator, denominator = denominator, (term + 1) * denominator + numerator
    step = np.uint64((numerator << 64) // denominator)
    return np.argsort(np.arange(count, dtype=np.uint64) * step + np.uint64(key))


def spread(key: int, count: int) -> Array:
    """A random permutation of `range(count)` that keeps neighbours apart, so that any stretch of it is an even sample.

    The two numbers of each pair (0 and 1, 2 and 3, ...) land in different halves, the four of each quadruple in
    different quarters, and so on. Which lands where is random. This is a scrambled van der Corput sequence.
    """
    indices, ranks = np.arange(count), np.zeros(count, np.uint64)
    for bit in range((count - 1).bit_length() if count else 0):
        flips = hashes(key, (indices >> (bit + 1) << 6) + bit) >> np.uint64(63)
        ranks = ranks << np.uint64(1) | ((indices >> bit & 1).astype(np.uint64) ^ flips)
    return np.lexsort((hashes(key_of(key), indices), ranks >> np.uint64(1)))
