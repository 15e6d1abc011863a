"""A window's tokens, lined up in their shuffled order."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._util.arrays import Array, Columns, copy_runs, empty, run_indices, starts_of
from ...tokenization.encoded import Encoded
from .documents import ABSENT, STOP, TO_THE_END, TRAINED, Documents

_WHERE_ADDED = {"special_tokens_mask": 1, "word_ids": -1, "document_ids": -1, "source_ids": -1, "word_starts": 1}


class SpecialTokens(NamedTuple):
    """The tokens that streampack adds. A block is `head`, then runs of text each followed by `tail`, then `pad`."""

    pad: int
    before: int | None = None  # each document
    after: int | None = None
    head: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    stop: int | None = None  # at which the model stops generating, if that is not `after`. An answer ends with it.

    @property
    def first(self) -> int | None:
        """The token that marks the start of a text, such as BOS or [CLS]."""
        return self.head[0] if self.head else self.before

    @property
    def last(self) -> int | None:
        """The token that marks the end of a text, such as EOS or [SEP]."""
        return self.tail[0] if self.tail else self.after

    @property
    def marks(self) -> list[int]:
        """Those that go around each document."""
        return [id for id in (self.before, self.after) if id is not None]

    def around(self, documents: Documents) -> tuple[Array, Array]:
        """Whether each document gets a token before it, and whether it gets one after it."""
        takes_before, takes_after = (documents.added != ABSENT).T
        return documents.opens & takes_before & (self.before is not None), documents.closes & takes_after & (
            self.after is not None
        )

    def sizes(self, documents: Documents) -> Array:
        """Each document's tokens, with those that are added to it."""
        has_before, has_after = self.around(documents)
        sizes: Array = documents.tokens.lengths + has_before + has_after
        return sizes


@dataclass
class TokenBuffer:
    """Columns with an entry a token: the documents end to end, and then a reserve of head, tail and padding.

    Thanks to the reserve, every part of a block is a run of this buffer.
    """

    columns: Columns
    size: int  # without the reserve
    special: SpecialTokens
    documents: Documents  # without their ids, which are kept only once
    order: Array  # the documents' indices, as they lie here
    edges: Array  # where each of those starts, and then `size`
    firsts: Array  # the entries of `order` that start a text; pieces that follow each other count as one

    @property
    def starts(self) -> Array:
        """Of the texts, and of the documents that a text holds."""
        starts: Array = self.edges[self.firsts]
        inner = self.columns.get("document_starts")
        return starts if inner is None else np.union1d(starts, np.flatnonzero(inner))

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=self.size)

    def last(self, count: int) -> Documents:
        """The last `count` tokens."""
        return self.pieces(np.array([max(0, self.size - count)]), np.array([self.size]))

    def pieces(self, starts: Array, ends: Array) -> Documents:
        """What lies in these stretches, split at the documents' edges, in a form that can be lined up again."""
        firsts = np.searchsorted(self.edges, starts, side="right") - 1
        counts = np.where(ends == self.size, len(self.order), np.searchsorted(self.edges, ends)) - firsts
        places = run_indices(firsts, counts)
        rows, origins, sizes = self.order[places], self.edges[places], np.diff(self.edges)[places]
        low, high = (np.clip(np.repeat(edge, counts) - origins, 0, sizes) for edge in (starts, ends))
        has_before = self.special.around(self.documents)[0][rows]
        first, last = (np.clip(edge - has_before, 0, self.documents.tokens.lengths[rows]) for edge in (low, high))
        pieces = self.documents.excerpts(rows, first, last - first)
        whole = Encoded({"ids": self.columns["ids"]}, np.array([self.size]))
        pieces.tokens.columns |= whole.excerpts(np.zeros_like(rows), origins + has_before + first, last - first).columns
        pieces.opens &= low == 0
        pieces.closes &= high == sizes
        (start, end), skipped = pieces.spans.T, np.maximum(1, pieces.spans[:, 0])
        pieces.spans[:] = np.column_stack(
            [np.where(low == 0, start, skipped + first), np.where(high == sizes, end, skipped + last)]
        )
        return pieces


def line_up(
    documents: Documents, order: Array, special: SpecialTokens, wanted: Collection[str], width: int
) -> TokenBuffer:
    """Put the documents in `order`, with their special tokens. `wanted` names the columns beside `ids`."""
    tokens, ids = documents.tokens, documents.ids[order]
    has_before, has_after = (has[order] for has in special.around(documents))
    lengths = tokens.lengths[order] + has_before + has_after
    starts, size = starts_of(lengths), int(lengths.sum())
    befores, afters = starts[has_before], (starts + lengths - 1)[has_after]
    added = np.concatenate([befores, afters])
    low, high = documents.spans[order].T
    next_ids = np.where(high == TO_THE_END, documents.next_ids[order], -1)
    is_new = documents.opens[order] | (low > 0) | (ids != np.append(-1, next_ids)[:-1])
    is_example = documents.is_example[order]
    is_new |= is_example | np.roll(is_example, 1)
    reserve = [*special.head, *special.tail, *[special.pad] * width]

    places = np.empty(len(order), np.int64)  # of each document's own tokens
    places[order] = starts + has_before

    def lined_up(parts: list[Encoded], name: str) -> Array:
        like, first = parts[0].columns[name], 0
        column = empty((size + len(reserve), *like.shape[1:]), like.dtype)
        for part in parts:
            own, uses_up = places[first : (first := first + len(part.lengths))], part.is_spare and name == "ids"
            copy_runs(column, own, part.columns[name], starts_of(part.lengths), part.lengths, uses_up)
        return column

    def build(name: str) -> Array:
        if name in ("document_ids", "source_ids"):
            values = ids if name == "document_ids" else documents.sources[order]
            return np.repeat(np.append(values, 0).astype(values.dtype), np.append(lengths, len(reserve)))
        if name in ("boundaries", "special_tokens_mask", "stops"):
            return np.zeros(size + len(reserve), bool)
        return lined_up([Encoded({name: tokens.word_ids()}, tokens.lengths) if name == "word_ids" else tokens], name)

    names = sorted({*wanted, *tokens.columns.keys() & {"trained", "document_starts"}})
    columns = {"ids": lined_up(tokens.ids_apart, "ids")} | {name: build(name) for name in names if name != "ids"}
    others = Encoded({name: column for name, column in tokens.columns.items() if name != "ids"}, tokens.lengths)
    documents = replace(documents, tokens=others)
    if tokens.is_spare:
        del tokens.columns["ids"]
    for name, column in columns.items():
        column[size:] = _WHERE_ADDED.get(name, 0)
        # A BOS or EOS is part of its document; a separator inside a frame is not.
        if special.tail or name not in ("document_ids", "source_ids"):
            column[added] = _WHERE_ADDED.get(name, 0)
    columns["ids"][befores], columns["ids"][afters] = special.before or 0, special.after or 0
    columns["ids"][afters[documents.added[order, 1][has_after] == STOP]] = special.stop or 0
    columns["ids"][size:] = reserve
    if "trained" in columns:
        is_trained = documents.added[order] >= TRAINED
        columns["trained"][befores], columns["trained"][afters] = is_trained[has_before, 0], is_trained[has_after, 1]
    if "boundaries" in columns:
        columns["boundaries"][starts[is_new & (lengths > 0)]] = True
        columns["boundaries"] |= columns.get("document_starts", False)
    if "stops" in columns:  # the last token of each document whose end is trained on
        is_stop = documents.closes[order] & (documents.added[order, 1] >= TRAINED) & (lengths > 0)
        columns["stops"][(starts + lengths - 1)[is_stop]] = True
        inner = np.flatnonzero(columns.get("document_starts", np.zeros(1))[1:])
        columns["stops"][inner] |= columns["trained"][inner] if "trained" in columns else True
    return TokenBuffer(columns, size, special, documents, order, np.append(starts, size), np.flatnonzero(is_new))
