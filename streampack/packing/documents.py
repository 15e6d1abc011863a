"""Tokenized documents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..tokenization.encoded import Encoded


@dataclass
class Documents:
    """Documents, or pieces of long text files, in the order they were read.

    An id is `place * id_step + part`, so that of a piece's successor is `id_step` higher.
    """

    tokens: Encoded
    ids: Array
    sources: Array
    opens: Array  # whether it is the start of a document
    closes: Array
    id_step: int

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def concatenate(cls, parts: Sequence["Documents"]) -> "Documents":
        return cls(
            Encoded.concatenate([part.tokens for part in parts]),
            np.concatenate([part.ids for part in parts]),
            np.concatenate([part.sources for part in parts]),
            np.concatenate([part.opens for part in parts]),
            np.concatenate([part.closes for part in parts]),
            parts[0].id_step,
        )
