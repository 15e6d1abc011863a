"""Tokenized texts as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Columns, run_sums


@dataclass
class Encoded:
    """Columns with an entry a token, and each text's number of tokens.

    There are always `ids`. In detail there are also `offsets` and `word_steps`: a token's word id less that
    of the token before. Steps, unlike word ids, stay right when the parts of a text are joined.
    """

    columns: Columns
    lengths: Array
    inexact_cuts: int = 0

    @property
    def ids(self) -> Array:
        return self.columns["ids"]

    @classmethod
    def concatenate(cls, parts: Sequence["Encoded"]) -> "Encoded":
        if len(parts) == 1:
            return parts[0]
        return cls(
            {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns},
            np.concatenate([part.lengths for part in parts]),
            sum(part.inexact_cuts for part in parts),
        )

    def joined(self, counts: Array, character_starts: Array) -> "Encoded":
        """Make one text of each `counts[i]` consecutive parts, which start at these characters of it."""
        columns = dict(self.columns)
        if "offsets" in columns:
            columns["offsets"] = columns["offsets"] + np.repeat(character_starts, self.lengths)[:, None].astype("i4")
        return Encoded(columns, run_sums(self.lengths, counts), self.inexact_cuts)
