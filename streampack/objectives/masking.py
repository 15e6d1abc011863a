"""Choosing the tokens to predict. Each has a random rank, and the lowest ranks win."""

import numpy as np

from .._util.arrays import Array, run_indices

_NEVER = np.iinfo(np.uint64).max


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
    starts = np.flatnonzero(np.diff(np.cumsum(is_first)[places], prepend=0))
    sizes = np.diff(starts, append=len(places))
    order = np.lexsort((ranks.ravel()[places[starts]], places[starts] // width))
    starts, sizes = starts[order], sizes[order]
    block_of = places[starts] // width

    taken, room = np.zeros(len(starts), bool), counts.copy()
    waiting = np.arange(len(starts))
    while len(waiting := waiting[sizes[waiting] <= room[block_of[waiting]]]):
        totals, owners = np.cumsum(sizes[waiting]), block_of[waiting]
        totals -= (totals - sizes[waiting])[np.searchsorted(owners, owners)]
        fits = totals <= room[owners]
        taken[waiting[fits]] = True
        room -= np.bincount(owners[fits], sizes[waiting[fits]], blocks).astype(np.int64)
        waiting = waiting[~fits]

    spare = np.flatnonzero((room == counts)[block_of])
    spare = spare[np.lexsort((sizes[spare], block_of[spare]))]
    taken[spare[np.unique(block_of[spare], return_index=True)[1]]] = True
    chosen = np.zeros(ranks.size, bool)
    chosen[places[run_indices(starts[taken], np.minimum(sizes[taken], limit or width))]] = True
    return chosen.reshape(ranks.shape)
