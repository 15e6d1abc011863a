"""The ends of documents: the BOS and EOS that they have or get, and cutting those that are too long."""

from typing import Any

import numpy as np

from .._util.arrays import Array, starts_of
from ..tokenization.processors.base import Processor
from .packing.documents import ABSENT, TRAINED, UNTRAINED, Documents
from .spec import StreamSpec


def without_own_markers(spec: StreamSpec, documents: Documents, processor: Processor[Any]) -> Documents:
    """Take the BOS from a text's start and the EOS from its end, since the packer adds both.

    An added token is trained on if the one that it replaces was, or else if its neighbour in the text is.
    """
    special, tokens = spec.stages.packer.special, documents.tokens
    if not len(ids := tokens.ids):
        return documents
    starts, lengths = starts_of(tokens.lengths), tokens.lengths
    is_framed = (documents.added[:, 0] != ABSENT) & (lengths > 0)
    is_first = ids[np.minimum(starts, len(ids) - 1)] == (-1 if special.first is None else special.first)
    heads = (documents.opens & is_framed & is_first).astype(np.int64)
    tails = np.zeros_like(heads)
    for count in range(1, 5) if special.last is not None else ():
        rows = np.flatnonzero(documents.closes & is_framed & (lengths - heads >= count) & (tails == 0))
        for row in rows[ids[(starts + lengths)[rows] - count] == special.last].tolist():
            after = ids[starts[row] + lengths[row] - count + 1 : starts[row] + lengths[row]].tolist()
            tails[row] = count * (not after or not spec.tokenizer.decode(after).strip())  # line ends go with it
    if "trained" in tokens.columns:
        ends = np.column_stack([starts, starts + lengths - np.maximum(tails, 1)])[is_framed]
        documents.added[is_framed] = np.where(tokens.trained[ends], TRAINED, UNTRAINED)
    if processor.is_exact:  # its EOS stays where it is, and it gets no other
        documents.added[tails > 1, 1], tails[tails > 1] = ABSENT, 0
    if not (heads.any() or tails.any()):
        return documents
    return _trimmed(documents, heads, lengths - heads - tails)


def within_a_block(spec: StreamSpec, documents: Documents, too_long: str) -> Documents:
    """Drop or truncate the documents that are longer than a block, and count that. A dropped one stays, as empty."""
    packer = spec.stages.packer
    sizes = packer.special.sizes(documents)
    if too_long == "split" or not (is_long := sizes > packer.room).any():
        return documents
    kept = packer.room - packer.special.around(documents)[0] if too_long == "truncate" else 0
    documents = _trimmed(documents, np.zeros_like(sizes), np.where(is_long, kept, documents.tokens.lengths))
    documents.added[is_long, int(too_long == "truncate") :] = ABSENT  # an EOS would teach the model to stop too soon
    documents.tokens.tallies["truncated_documents" if too_long == "truncate" else "dropped_documents"] += int(
        is_long.sum()
    )
    documents.tokens.tallies["dropped_tokens"] += int((sizes - packer.special.sizes(documents)).sum())
    return documents


def _trimmed(documents: Documents, starts: Array, lengths: Array) -> Documents:
    trimmed = documents.excerpts(np.arange(len(documents)), starts, lengths)
    trimmed.tokens.tallies = documents.tokens.tallies
    return trimmed
