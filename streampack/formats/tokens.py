"""Files of token ids, as Megatron, nanoGPT, llm.c, OLMo and datatrove write them."""

from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.threads import cached, report
from ..errors import DataError, warn_once
from ..storage.content import Content
from .base import RangedReader
from .reader import BadRow, RawRows, spans_of
from .rows import Sample
from .token_layouts import Layout, layout_of

PIECE_TOKENS = 1 << 17  # it decides the rows, and so which are held out, so it never changes

_BATCH_TOKENS = 1 << 19
_FIRST_OVERSHOOT = 1 << 12


class TokenReader(RangedReader):
    """A row is a document, and belongs to the range with its first token. A place is the number of that token.

    A very long document is cut into pieces, at each multiple of PIECE_TOKENS from which it goes on for as long again.
    """

    counts_lines = False
    _last_located = (0, 0)

    @cached
    def _layout(self) -> Layout:
        return layout_of(self.file, self.options.tokens.dtype, self.options.tokens.vocabulary())

    def can_enter(self, head: bytes) -> bool:
        return True

    def survey(self) -> list[int] | None:
        _ = self._layout  # a wrong width or a truncated file stops the run before it begins
        return None

    def from_start(self, content: Content) -> Iterator[RawRows]:
        return self.in_range(0, self.file.size)

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.in_range(*self.range_of(number))

    def in_range(self, start: int, end: int) -> Iterator[RawRows]:
        offset, width = self._layout.offset, self._layout.dtype.itemsize
        yield from self.between(range(*(max(0, -((offset - edge) // width)) for edge in (start, end))))

    def offset_of(self, place: int) -> int:
        return self._layout.offset + place * self._layout.dtype.itemsize

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return spans_of(stripes, self._layout.tokens)

    def between(self, places: range) -> Iterator[RawRows]:
        stored, stop = 0, min(places.stop, self._layout.tokens)
        step = min(_BATCH_TOKENS, self.file.storage.largest_part // self._layout.dtype.itemsize)
        for low in range(places.start, stop, step):
            edges, is_real, ids = self._rows(low, min(low + step, stop))
            if len(edges) > 1:
                stored += ids.nbytes
                yield RawRows(self._samples(edges, is_real, ids), list, edges[:-1].tolist(), stored)

    def _read(self, start: int, end: int) -> Array:
        return np.frombuffer(self.file.read(self.offset_of(start), self.offset_of(end)), self._layout.dtype)

    def _rows(self, low: int, high: int) -> tuple[Array, Array, Array]:
        """The edges of the rows that start in a range; whether each is the edge of a document; and the rows' ids."""
        layout, first = self._layout, max(0, low - 1)
        horizon = min(high + 2 * PIECE_TOKENS, layout.tokens)  # the last row ends before it
        if layout.index:
            ids, known, starts = None, horizon, layout.index.starts(low, horizon)[1]
        else:
            ids, known, starts = self._scan(first, low, high, horizon)
        starts = np.concatenate([[0] if low == 0 else starts[:0], starts, [known]])
        starts = starts[np.append(starts[:-1] < starts[1:], True)]  # an index may list empty documents
        marks = np.arange(low + -low % PIECE_TOKENS, known, PIECE_TOKENS)
        cuts = marks[starts[starts.searchsorted(marks)] >= marks + PIECE_TOKENS]
        edges = np.union1d(starts, cuts) if len(cuts) else starts
        edges = edges[: edges.searchsorted(high) + 1]
        is_real = starts[starts.searchsorted(edges)] == edges
        start, end = int(edges[0]), int(edges[-1])
        if start == 0 and not (is_real[1] or layout.index):
            warn_once(
                f"{self.label} has no separator in its first {PIECE_TOKENS:,} tokens, so they count as one document. "
                "If they are several, pass the tokenizer that made the file, or name the token with separator=.",
                topic="tokens without separators",
            )
        return edges, is_real, self._read(start, end) if ids is None else ids[start - first : end - first]

    def _scan(self, first: int, low: int, high: int, horizon: int) -> tuple[Array, int, Array]:
        """Read until the last row's end is known. Gives the ids from `first` on, their end, and documents' starts."""
        rules, length = self.options.tokens, self._layout.row_length
        ids, known, overshoot = np.zeros(0, self._layout.dtype), first, _FIRST_OVERSHOOT
        while True:
            end = min(high + overshoot, horizon)
            ids, known, overshoot = np.concatenate([ids, self._read(known, end)]), end, 8 * overshoot
            is_start = _is_any(ids, rules.starts)
            is_start[1:] |= _is_any(ids[:-1], rules.ends)
            if length:
                is_start[-first % length :: length] = True
            starts = low + np.flatnonzero(is_start[low - first :])
            has_rows = low + -low % PIECE_TOKENS < high or (len(starts) and starts[0] < high)
            if known == horizon or not has_rows or (len(starts) and starts[-1] >= high):
                return ids, known, starts

    def _samples(self, edges: Array, is_real: Array, ids: Array) -> list[Any]:
        rules, bounds = self.options.tokens, edges - edges[0]
        wide = ids.astype(np.int32, copy=False)
        data, offsets = wide.tobytes(), (bounds * wide.itemsize).tolist()
        rows: list[Any] = [data[start:end] for start, end in pairwise(offsets)]
        is_plain, trained = is_real[:-1] & is_real[1:], None
        if mask := self._layout.mask:
            trained = np.frombuffer(mask.read(int(edges[0]), int(edges[-1])), np.uint8) != 0
            if not (rules.takes_masks or trained.all()):
                raise DataError(f"{mask.label} is a loss mask, which only objective='clm' can heed.")
            is_plain &= np.logical_and.reduceat(trained, bounds[:-1])
        for row in np.flatnonzero(~is_plain).tolist():
            own, (opens, closes) = slice(*bounds[row : row + 2]), is_real[row : row + 2].tolist()
            targets = None if trained is None or trained[own].all() else trained[own]
            rows[row] = Sample("", ids=wide[own], trained=targets, opens=opens, closes=closes)
        # Padding, and the separator with which llm.c begins a file, are no documents.
        for row in np.flatnonzero(_is_any(ids[(bounds[:-1] + bounds[1:] - 1) // 2], rules.blanks)).tolist():
            if _is_any(ids[bounds[row] : bounds[row + 1]], rules.blanks).all():
                rows[row] = None
        if ids.max() >= (size := rules.vocabulary()) or (ids.dtype.kind == "i" and ids.min() < 0):
            wrong = np.flatnonzero((ids < 0) | (ids >= size))
            for row, id in dict(zip(bounds.searchsorted(wrong, "right") - 1, ids[wrong].tolist(), strict=True)).items():
                rows[row] = BadRow(
                    f"it has the id {id:,}, but the tokenizer has {size:,} tokens. Pass the tokenizer that "
                    "made this file"
                )
        return rows

    def locate(self, place: int) -> tuple[int, int]:
        """The document's number, and how many of its tokens come before the place."""
        if index := self._layout.index:
            reach = 1
            while not len((found := index.starts(max(0, place + 1 - reach), place + 1))[1]) and reach <= place:
                reach = 4 * max(reach, PIECE_TOKENS)
            return found[0] + len(found[1]) - 1, place - int(found[1].max(initial=0))
        # From the last count on, so that locating many documents reads the file once.
        start, row = self._last_located if self._last_located[0] <= place else (0, 0)
        for low in range(start + 1, place + 1, _BATCH_TOKENS):
            report(f"counting the documents of {self.label}")
            high = min(low + _BATCH_TOKENS, place + 1)
            starts = self._scan(low - 1, low, high, high)[2]
            start, row = int(starts.max(initial=start)), row + len(starts)
        self._last_located = start, row
        return row, place - start

    def describe(self, place: int, quickly: bool = False) -> str:
        return f"{self.label}, the document at token {place:,}"


def _is_any(ids: Array, wanted: tuple[int, ...]) -> Array:
    """For a few wanted ids, this is far quicker than `np.isin`."""
    return reduce(np.logical_or, (ids == id for id in wanted)) if wanted else np.zeros(len(ids), bool)
