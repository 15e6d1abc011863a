"""A window's tokens, lined up in their shuffled order."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..arrays import Array, Columns, gather, starts_of
from .documents import Documents

_WHERE_ADDED = {"special_tokens_mask": 1, "word_ids": -1, "document_ids": -1, "source_ids": -1, "word_starts": 1}


class Marks(NamedTuple):
    """The tokens that streampack adds. A block is `head`, then runs of text each followed by `tail`, then `pad`."""

    pad: int
    before: int | None = None  # each document
    after: int | None = None
    head: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()


class Carry(NamedTuple):
    """The tokens that the window before left over, and the id of the piece that would continue them."""

    columns: Columns
    next_id: int

    def __len__(self) -> int:
        return len(self.columns["ids"]) if self.columns else 0


NO_CARRY = Carry({}, -1)


@dataclass
class Table:
    """Columns with an entry a token: the carry, the documents, and then a reserve of head, tail and padding.

    Thanks to the reserve, every part of a block is a run of this table.
    """

    columns: Columns
    size: int  # without the reserve
    starts: Array  # of the documents; pieces that follow each other count as one
    lengths: Array
    order: Array  # the index in `Documents` of each of those
    next_id: int

    def leftover(self, count: int) -> Carry:
        start = max(0, self.size - count)
        return Carry({name: column[start : self.size].copy() for name, column in self.columns.items()}, self.next_id)


def line_up(documents: Documents, order: Array, marks: Marks, wanted: set[str], carry: Carry, width: int) -> Table:
    """Put the documents in `order`, with their marks. `wanted` names the columns beside `ids`."""
    tokens, ids, opens = documents.tokens, documents.ids[order], documents.opens[order]
    has_before = opens & (marks.before is not None)
    has_after = documents.closes[order] & (marks.after is not None)
    lengths = tokens.lengths[order] + has_before + has_after
    starts = len(carry) + starts_of(lengths)
    size = len(carry) + int(lengths.sum())
    befores, afters = starts[has_before], (starts + lengths - 1)[has_after]
    added = np.concatenate([befores, afters])
    next_ids = np.concatenate([[carry.next_id], ids + documents.id_step])
    is_new = opens | (ids != next_ids[:-1])
    reserve = [*marks.head, *marks.tail, *[marks.pad] * width]

    # One gather copies a column. For all that is added it copies the column's start, which is then written over.
    own_starts, zeros = starts_of(tokens.lengths)[order], np.zeros(len(order), np.int64)
    run_starts = np.concatenate([[0], np.column_stack([zeros, own_starts, zeros]).ravel(), [0]])
    run_lengths = np.column_stack([has_before, tokens.lengths[order], has_after]).ravel()
    run_lengths = np.concatenate([[len(carry)], run_lengths, [len(reserve)]])
    run_starts, run_lengths = run_starts[run_lengths > 0], run_lengths[run_lengths > 0]

    def lined_up(column: Array) -> Array:
        if (missing := max(len(carry), len(reserve)) - len(column)) > 0:
            column = np.concatenate([column, np.zeros((missing, *column.shape[1:]), column.dtype)])
        return gather(column, run_starts, run_lengths)

    def repeated(values: Array) -> Array:
        counts = np.concatenate([[len(carry)], lengths, [len(reserve)]])
        return np.repeat(np.concatenate([[0], values, [0]]).astype(values.dtype), counts)

    def build(name: str) -> Array:
        if name in ("document_ids", "source_ids"):
            return repeated(ids if name == "document_ids" else documents.sources[order])
        if name in ("boundaries", "special_tokens_mask"):
            return np.zeros(size + len(reserve), bool)
        if name == "word_ids":
            return lined_up(_word_ids(tokens.columns["word_steps"], tokens.lengths))
        return lined_up(tokens.columns[name])

    columns = {name: build(name) for name in ("ids", *sorted(wanted))}
    for name, column in columns.items():
        column[size:] = _WHERE_ADDED.get(name, 0)
        # A BOS or EOS is part of its document; a separator inside a frame is not.
        if marks.tail or name not in ("document_ids", "source_ids"):
            column[added] = _WHERE_ADDED.get(name, 0)
        if len(carry):
            column[: len(carry)] = carry.columns[name]
    columns["ids"][befores], columns["ids"][afters], columns["ids"][size:] = (
        marks.before or 0,
        marks.after or 0,
        reserve,
    )
    if "boundaries" in columns:
        columns["boundaries"][starts[is_new & (lengths > 0)]] = True
    is_new[:1] = True
    return Table(columns, size, starts[is_new], np.diff(starts[is_new], append=size), order[is_new], int(next_ids[-1]))


def _word_ids(steps: Array, lengths: Array) -> Array:
    counts = np.cumsum(steps, dtype=np.int32)
    firsts, lengths = starts_of(lengths)[lengths > 0], lengths[lengths > 0]
    words: Array = counts - np.repeat(counts[firsts] - np.maximum(steps[firsts] - 1, 0), lengths)
    return words
