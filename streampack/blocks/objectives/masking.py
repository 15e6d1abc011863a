"""Choosing the tokens to predict. Each has a random rank, and the lowest ranks win."""

import numpy as np

from ..._util.arrays import Array, run_indices

_NEVER = np.iinfo(np.uint64).max
_SPARE = 1.4  # so many times the words that a block needs are in the first round


def choose_tokens(ranks: Array, maskable: Array, counts: Array) -> Array:
    """`counts[i]` maskable tokens of block i, or all that it has."""
    ranks = np.where(maskable, ranks, _NEVER)
    most = int(counts.max())
    lowest = np.sort(np.partition(ranks, most - 1, axis=1)[:, :most], axis=1)
    chosen: Array = maskable & (ranks <= lowest[np.arange(len(counts)), counts - 1][:, None])
    return chosen


def choose_words(ranks: Array, maskable: Array, word_starts: Array, counts: Array, limit: int | None) -> Array:
    """Whole words, up to `counts[i]` tokens in block i. As in BERT, a word that would pass that is skipped.

    Where every word would, the shortest is taken, so that the block has a target; only `limit` cuts a word.
    """
    blocks, width = ranks.shape
    is_first = word_starts.copy()
    is_first[:, 0] = True
    # Words are runs of these places, so the pieces on both sides of an unknown token stay together.
    places = np.flatnonzero(maskable)
    words = np.cumsum(is_first, dtype=np.int32).take(places)
    starts = np.flatnonzero(np.append(True, words[1:] != words[:-1])[: len(words)])
    firsts = places.take(starts)
    sizes, word_ranks = np.diff(starts, append=len(places)), ranks.take(firsts)
    block_of = np.repeat(np.arange(blocks), np.diff(np.searchsorted(firsts, np.arange(blocks + 1) * width)))

    taken, room = np.zeros(len(starts), bool), counts.copy()
    # Sorting takes most of the time, and the words of low rank fill nearly every block. So those have a round first.
    is_low = word_ranks < np.uint64(min(0.99, _SPARE * counts.max() / width) * 2.0**64)
    for is_first_round in (True, False):
        waiting = np.flatnonzero(is_low if is_first_round else ~is_low & (room > 0).take(block_of))
        waiting = waiting[np.argsort(word_ranks[waiting])]
        waiting = waiting[np.argsort(block_of[waiting].astype(np.min_scalar_type(blocks)), kind="stable")]
        while len(waiting := waiting[sizes[waiting] <= room[block_of[waiting]]]):
            own_sizes, owners = sizes[waiting], block_of[waiting]
            totals = np.cumsum(own_sizes)
            totals -= np.append(0, totals)[np.searchsorted(owners, np.arange(blocks))][owners]
            fits = totals <= room[owners]
            taken[waiting[fits]] = True
            room -= np.bincount(owners[fits], own_sizes[fits], blocks).astype(np.int64)
            waiting = waiting[~fits]

    if (is_empty := room == counts).any():
        spare = np.flatnonzero(is_empty[block_of])
        spare = spare[np.lexsort((word_ranks[spare], sizes[spare], block_of[spare]))]
        taken[spare[np.unique(block_of[spare], return_index=True)[1]]] = True
    at = np.flatnonzero(taken)
    chosen = np.zeros(ranks.size, bool)
    chosen[places[run_indices(starts[at], np.minimum(sizes[at], limit or width))]] = True
    return chosen.reshape(ranks.shape)
