"""Rows that are only the lines of a document, as in WikiText: joining them, and telling when they need that."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, count, dropwhile, pairwise, repeat
from typing import Any

import numpy as np

from .._util import limits
from .._util.randomness import hashes
from .._util.threads import Pool
from .long_text import in_full
from .reader import NOT_A_ROW, BadRow, RawRows, Reader, Salvage, Segment, Wrapper, share_of
from .stories import MARKERS

JOINING_ROWS = "pass Source(..., join_rows=200), which joins about so many rows or lines into each document"
# WikiText wraps the legends of tables so that some lines look like headings. Those hold a semicolon.
_NAMED = {"wikitext": r" *= [^=;\n]+ =\s*\Z", "blank": r"\s*\Z"} | {marker: re.escape(marker) for marker in MARKERS}
_LEAST_ROWS = 20  # to tell by


def start_pattern(join_rows: str) -> re.Pattern[str]:
    return re.compile(_NAMED.get(join_rows, join_rows))


class JoiningReader(Wrapper):
    """A document belongs to the segment or span in which its first row lies, and has that row's place.

    It is read to its end, wherever in the file that is. The rows before a file's first start are a document too.
    """

    progress = Reader.progress  # the inner reader's may go by its own ordinals

    def __init__(self, inner: Reader, segments: int, join_rows: str | int, limit: int) -> None:
        super().__init__(inner)
        self._segments, self._limit = segments, limit
        self._rule = start_pattern(join_rows) if isinstance(join_rows, str) else join_rows
        self.is_worth_closing = False  # it would have to read its segment again

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        return self._of_segment(self._inner.read(Segment(segment.part, segment.number)), segment, skip)

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        rows = self._inner.read_ahead(Segment(segment.part, segment.number), 0, network)
        return self._of_segment(rows, segment, skip)

    def _of_segment(self, own: Iterator[RawRows], segment: Segment, skip: int) -> Iterator[RawRows]:
        later = chain.from_iterable(map(self._inner.batches, range(segment.number + 1, self._segments)))
        return share_of(self._documents(own, later, segment.number == 0), segment, skip)

    def spans(self, stripes: list[tuple[float, float]]) -> list[range] | None:
        return self._inner.spans(stripes)

    def between(self, places: range) -> Iterator[RawRows]:
        return self._documents(self._within(places), self._after(places), places.start == 0)

    def _within(self, places: range) -> Iterator[RawRows]:
        for batch in self._inner.between(places):
            batch.ordinals = batch.places
            if rows := [row for row, place in enumerate(batch.places) if place in places]:
                yield batch.select(rows)

    def _after(self, places: range) -> Iterator[RawRows]:
        whole = (self._inner.spans([(0, 1)]) or [places])[0]
        while places.stop < whole.stop:
            yield from self._within(places := range(places.stop, min(places.stop + 2 * len(places), whole.stop)))

    def _documents(self, own: Iterator[RawRows], later: Iterator[RawRows], is_first: bool) -> Iterator[RawRows]:
        document: _Document | None = None
        done, stored = list[_Document](), 0.0
        for batch in own:
            (values, starts), stored = self._rows(batch), batch.stored
            if is_first := is_first or batch.opens_file:
                first = [row for row, value in enumerate(values) if value is not NOT_A_ROW][:1]
                starts, is_first = sorted({*first, *starts}), not first
            for run, (start, end) in enumerate(pairwise([0, *starts, len(values)])):
                if run:
                    done += [document] if document else []
                    document = _Document(batch.places[start], start < batch.head, self._limit)
                if document:
                    document.add(values[start:end])
                    if document.is_too_long:  # its end may be a terabyte away
                        done, document = [*done, document], None
            if not self._inner.in_ranges:  # the batches set the pace of reading, which must be the same on any storage
                yield _batch(done, stored)
                done = []
        if done:
            yield _batch(done, stored)
            done = []
        if document:
            for values, starts in map(self._rows, later):
                document.add(values[: starts[0]] if starts else values)
                if starts or document.is_too_long:
                    break
            yield _batch([document], stored)

    def _rows(self, batch: RawRows) -> tuple[list[Any], list[int]]:
        """The values, and which of them start a document. That must depend on the row alone."""
        values, rule = list(in_full(batch.decode(batch.items))), self._rule
        if not (are_texts := set(map(type, values)) <= {str}):
            values = list(map(self._value, values, batch.places))
        if isinstance(rule, int):
            flags = (hashes(0, np.array(batch.places, np.int64)) % np.uint64(rule) == 0).tolist()
        else:
            flags = (
                map(rule.match, values) if are_texts else (isinstance(one, str) and rule.match(one) for one in values)
            )
        starts = [row for row in compress(count(), flags) if values[row] is not NOT_A_ROW]
        for row in starts:
            if isinstance(values[row], str) and values[row].strip() in MARKERS:
                values[row] = ""
        return values, starts

    def _value(self, value: Any, place: int) -> Any:
        if isinstance(value, BadRow):
            where = self.describe(place, quickly=True)
            return replace(value, cause=f"the document that starts here has a bad row ({where}): {value.cause}")
        return "" if value is None else value


class _Document:
    """The rows of one document so far."""

    def __init__(self, place: int, is_in_head: bool, limit: int) -> None:
        self.place, self.is_in_head, self._limit, self._size = place, is_in_head, limit, 0
        self._rows_left = limits.most_parts(limit)
        self._lines: list[str] = []
        self._faults: list[BadRow] = []

    @property
    def is_too_long(self) -> bool:
        return self._size > self._limit or self._rows_left < 0

    def add(self, values: list[Any]) -> None:
        faults: list[BadRow] = []
        if set(map(type, values)) - {str}:
            faults = [value for value in values if isinstance(value, BadRow)]
            values = [value for value in values if value is not NOT_A_ROW and not isinstance(value, BadRow)]
        self._rows_left -= len(values) + len(faults)
        lines = values if self._lines else list(dropwhile(lambda line: not line.strip(), values))
        self._lines += lines
        self._faults += faults
        self._size += sum(map(len, lines)) + len(lines) + sum(len(fault.cause) for fault in faults)

    def value(self) -> Any:
        """Without the blank rows at its ends."""
        if self.is_too_long:
            reach = f"{limits.most_parts(self._limit):,} rows" if self._rows_left < 0 else f"{self._limit:,} characters"
            cause = f"join_rows= finds no start of a document in the next {reach}. Check it"
            return BadRow(f"{cause}, or raise Source(max_row_bytes=...)")
        while self._lines and not self._lines[-1].strip():
            self._lines.pop()
        text = "\n".join([*map(str.removesuffix, self._lines[:-1], repeat("\n")), *self._lines[-1:]])
        return Salvage(text, self._faults) if self._faults else text or NOT_A_ROW


def _batch(documents: list[_Document], stored: float) -> RawRows:
    values, places = [one.value() for one in documents], [one.place for one in documents]
    return RawRows(values, list, places, stored, head=sum(one.is_in_head for one in documents))


def sign_of_lines(rows: list[str]) -> tuple[str, str] | None:
    """What shows that neighbouring rows of one line belong to longer texts, and the `join_rows` that suits them."""
    lines = [row for row in rows if row.strip()]
    if len(rows) < _LEAST_ROWS:
        return None
    headings = list(filter(start_pattern("wikitext").match, lines))
    if len(headings) > 1 or (headings and headings[0] == lines[0]):
        return f"some rows are only a heading, such as {headings[0].strip()!r}", "wikitext"
    for marker in MARKERS:
        if sum(line.strip() == marker for line in lines) > 1:
            return f"some rows are only {marker}", marker
    if 20 * (len(rows) - len(lines)) >= len(rows):
        if all(line.endswith("\n") for line in lines):
            return "each row ends with a line break, and some are blank", "blank"
        pairs = list(pairwise(map(str.strip, rows)))
        run_on = sum((before[-1:].isalpha() or before[-1:] == ",") and row[:1].islower() for before, row in pairs)
        lower_starts = [row[0].islower() for before, row in pairs if row and not before]
        if 5 * run_on > len(lines) and 4 * sum(lower_starts) < len(lower_starts):
            return "sentences run on from one row into the next, and some rows are blank", "blank"
    return None
