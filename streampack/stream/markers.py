"""Text that already has its BOS or EOS."""

import numpy as np

from .._util.arrays import starts_of
from ..errors import warn_of_misreading
from ..packing.documents import Documents
from .spec import StreamSpec


def without_own_markers(spec: StreamSpec, documents: Documents) -> Documents:
    """Take the BOS from a text's start and the EOS from its end, since the packer adds both to every document."""
    special, tokens = spec.stages.packer.special, documents.tokens
    if not len(ids := tokens.ids):
        return documents
    starts, lengths = starts_of(tokens.lengths), tokens.lengths
    is_first = ids[np.minimum(starts, len(ids) - 1)] == (-1 if special.first is None else special.first)
    heads = (documents.opens & (lengths > 0) & is_first).astype(np.int64)
    tails = np.zeros_like(heads)
    for count in (1, 2):
        rows = np.flatnonzero(documents.closes & (lengths - heads >= count) & (tails == 0))
        for row in rows[ids[(starts + lengths)[rows] - count] == special.last].tolist():
            # A line end after the EOS goes with it.
            tails[row] = count * (
                count == 1 or not spec.tokenizer.decode([ids[starts[row] + lengths[row] - 1]]).strip()
            )
    if not (heads.any() or tails.any()):
        return documents
    if spec.order.rules.keeps_misreadings:
        warn_of_misreading("some texts have their own BOS or EOS token, and get a second one", "markers")
        return documents
    trimmed = documents.excerpts(np.arange(len(documents)), heads, lengths - heads - tails)
    trimmed.tokens.inexact_cuts = tokens.inexact_cuts
    return trimmed
