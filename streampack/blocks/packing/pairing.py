"""BERT's way to pair segments, as create_pretraining_data.py in google-research/bert defines it."""

import numpy as np

from ..._util.arrays import Array
from ..._util.randomness import below, hashes, key_of, uniform

_STRETCH_SENTENCES = 64


def make_pairs(
    edges: Array,
    firsts: Array,
    identities: Array,
    room: int,
    key: int,
    short: float,
    random_next: float,
    is_prose: bool,
) -> tuple[Array, Array, Array, int]:
    """The starts and lengths of segments A and B, whether B is random, and how many tokens were dropped.

    `edges` are the sentences' token starts, and `firsts` the documents' first sentences; both end with a total.
    The recipe walks through a document. Here the pair that would start at each sentence is worked out for all
    at once, and the walk only picks among them.

    A lone sentence always gets a random B. If that makes too many, as in prose, the chance for the others is lowered.
    """
    documents, sentences = np.arange(len(identities)), np.arange(len(edges) - 1)
    document = np.repeat(documents, np.diff(firsts))
    # The recipe draws once a document. In prose that may be a row of megabytes, so each stretch of it has its own draw.
    stretch = document + len(documents) * ((sentences - firsts[document]) // _STRETCH_SENTENCES) * is_prose
    is_short = uniform(key_of(key, "short"), stretch) < short
    target = np.where(is_short, 2 + below(key_of(key, "target"), stretch, room - 1), room)
    end = np.minimum(np.searchsorted(edges, edges[:-1] + target), firsts[document + 1])
    is_alone = end - sentences == 1
    middle = sentences + 1 + below(key_of(key, "split"), sentences, np.maximum(end - sentences - 1, 1))
    has_other = len(np.unique(identities)) > 1
    draws, chance = uniform(key_of(key, "random"), sentences), random_next * has_other
    for _ in range(3 if is_prose else 1):
        is_random = is_alone | (draws < chance)
        first = _walk(np.where(is_random, middle, end).tolist())
        forced, drawn_random = int(is_alone[first].sum()), int((is_random & ~is_alone)[first].sum())
        if drawn_random == 0 or (room_left := random_next * len(first) - forced) >= drawn_random:
            break
        chance *= max(0.0, room_left) / drawn_random
    if not has_other:  # the end of a pass can leave one document; its pairs are true ones, or none
        first = first[~is_alone[first]]
    middle, end, is_random, target = middle[first], end[first], is_random[first], target[first]

    a_length = edges[middle] - edges[first]
    other = _other_documents(identities, document[first], key) if has_other else document[first]
    drawn = firsts[other] + below(key_of(key, "sentence"), first, np.diff(firsts)[other])
    drawn_end = np.clip(np.searchsorted(edges, edges[drawn] + target - a_length), drawn + 1, firsts[other + 1])
    starts = np.column_stack([edges[first], edges[np.where(is_random, drawn, middle)]])
    lengths = np.column_stack([a_length, edges[np.where(is_random, drawn_end, end)] - starts[:, 1]])

    # What dropping one token at a time from the longer segment, B on a tie, comes to.
    kept_a = np.minimum(a_length, np.maximum(room - lengths[:, 1], (room + 1) // 2))
    kept = np.column_stack([kept_a, np.minimum(lengths[:, 1], room - kept_a)])
    starts += _heads_among(lengths - kept, key_of(key, "front"))
    return starts, kept, is_random, int(edges[-1] - kept_a.sum() - kept[~is_random, 1].sum())


def _walk(following: list[int]) -> Array:
    """The sentences at which pairs start, given the one that comes after each."""
    walk, sentence = [], 0
    while sentence < len(following):
        walk.append(sentence)
        sentence = following[sentence]
    return np.array(walk, np.int64)


def _other_documents(identities: Array, own: Array, key: int) -> Array:
    order = np.argsort(identities, kind="stable")
    low, high = (np.searchsorted(identities[order], identities[own], side=side) for side in ("left", "right"))
    drawn = below(key_of(key, "document"), np.arange(len(own)), len(identities) - (high - low))
    return np.asarray(order[np.where(drawn < low, drawn, drawn + high - low)])


def _heads_among(tosses: Array, key: int) -> Array:
    """How many of so many fair coins fall heads: exactly so up to 64, and scaled from 64 beyond."""
    bits = np.unpackbits(hashes(key, np.arange(tosses.size)).astype("<u8").view(np.uint8)).reshape(*tosses.shape, 64)
    heads = (bits & (np.arange(64) < tosses[..., None])).sum(axis=-1, dtype=np.int64)
    scaled = np.rint(tosses / 2 + (heads - 32) * np.sqrt(tosses / 64)).astype(np.int64)
    return np.asarray(np.where(tosses <= 64, heads, scaled))
