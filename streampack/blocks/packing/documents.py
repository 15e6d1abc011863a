"""Tokenized documents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._util.arrays import Array, any_in
from ...tokenization.encoded import Encoded

ABSENT, UNTRAINED, TRAINED, STOP = range(4)  # STOP is trained too, and is the token that ends an answer
TO_THE_END = -1
WHOLE_ROW = (0, TO_THE_END)


@dataclass
class Documents:
    """Documents or pieces of documents: their tokens, and arrays with an entry for each of them."""

    tokens: Encoded
    ids: Array
    next_ids: Array  # the id of the piece of a long text file that would continue each
    origins: Array  # equal for the pieces of one document, and for a document that is here twice
    sources: Array
    opens: Array  # whether it holds the start of its document
    closes: Array  # whether it holds the end
    added: Array  # for its BOS and for its EOS: ABSENT, UNTRAINED, TRAINED or STOP
    rows: Array  # the number that the lane gave to the row that it was made from
    spans: Array  # the start and the end of what it holds of that row, whose BOS is at 0 and whose first token is at 1
    is_example: Array  # whether it must lie in one block; or each of its parts, if it has several
    lost: Array  # the tokens that were cut off because it was longer than a block

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def arrays(self) -> tuple[Array, ...]:
        return (
            self.ids,
            self.next_ids,
            self.origins,
            self.sources,
            self.opens,
            self.closes,
            self.added,
            self.rows,
            self.spans,
            self.is_example,
            self.lost,
        )

    @property
    def is_in_parts(self) -> Array:
        starts = self.tokens.columns.get("document_starts")
        return np.zeros(len(self), bool) if starts is None else any_in(starts, self.tokens.lengths)

    @classmethod
    def concatenate(cls, parts: Sequence["Documents"], joins_ids: bool = True) -> "Documents":
        arrays = zip(*(part.arrays for part in parts), strict=True)
        return cls(Encoded.concatenate([part.tokens for part in parts], joins_ids), *map(np.concatenate, arrays))

    def without_first(self, count: int) -> "Documents":
        """A view of the others."""
        return Documents(self.tokens.without_first(count), *(array[count:] for array in self.arrays))

    def one(self, row: int) -> "Documents":
        """A copy of one document, or the document itself if it is the only one."""
        return self if len(self) == 1 else self.select(np.array([row]))

    def select(self, rows: Array) -> "Documents":
        """These documents, whole and in this order."""
        return self.excerpts(rows, np.zeros_like(rows), self.tokens.lengths[rows])

    def cut_to(self, rows: Array, spans: Array) -> "Documents":
        """A copy of the span `spans[i]` of document `rows[i]`, for each i. The documents must be whole."""
        (low, high), lengths = spans.T, self.tokens.lengths[rows]
        first = np.clip(low - 1, 0, lengths)
        pieces = self.excerpts(
            rows, first, np.where(high == TO_THE_END, lengths, np.minimum(high - 1, lengths)) - first
        )
        pieces.opens &= low == 0
        pieces.closes &= high == TO_THE_END
        pieces.spans[:] = spans
        return pieces

    def trimmed(self, starts: Array, lengths: Array) -> "Documents":
        """The same documents, with only `lengths` tokens each, from their tokens `starts` on."""
        trimmed = self.excerpts(np.arange(len(self)), starts, lengths)
        trimmed.tokens.tallies = self.tokens.tallies
        return trimmed

    def excerpts(self, rows: Array, starts: Array, lengths: Array) -> "Documents":
        """A copy of `lengths[i]` tokens of document `rows[i]`, from its token `starts[i]` on, for each i."""
        return Documents(self.tokens.excerpts(rows, starts, lengths), *(array[rows] for array in self.arrays))
