"""Holding out some of a corpus's rows, with no index and no scan.

Given its source's `Portion`, each file decides by itself, from its name and its size. It holds out a few evenly spaced
*stripes*, or its first rows if it can only be read from its start:

    plain file or Parquet   |----#---------#---------#-----|
    compressed file         |###---------------------------|

A stripe has a least size, so that it is worth a read. A file too small for one holds it out only by chance. A source
scales that size, so that it has neither too few stripes to come near its share, nor too many to fetch.

The rows are part of the state's format: the state has the `SplitRule` and the portions, and `HeldOut` never changes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._util.arrays import Array
from .._util.randomness import key_of
from .._util.threads import Pool, cached
from ..formats.options import Portion, Side, Stripes
from ..formats.reader import RawRows, Reader, Segment, Stretch

_GOLDEN = (5**0.5 - 1) / 2
_FEW_FILES, _MOST_STRIPES = 64, 1024


class HeldOut(NamedTuple):
    """What one part holds out."""

    share: float  # of the part; 0 for nothing
    size: int  # of the part, or a negative number if it is not known
    stripe_count: int
    offset: float  # of the first stripe, as a share of their spacing
    key: int = 0  # by which a `Portion` knows the part
    by_reads: bool = False  # whether its first rows are measured as the rule's `reads` say
    rows: int | None = None  # if its size is not known: it holds out only among so many first rows
    place: int | None = None  # of its only held-out row, which then stands in for the share

    @classmethod
    def of(cls, name: str, size: int, side: Side, stripes: Stripes) -> "HeldOut":
        portion, rule = portion_of(side), side.rule
        draws = [key_of(rule.key, purpose, name.encode("utf-8", "replace").hex(), size) for purpose in range(2)]
        chance, offset, key = draws[0] / 2**64, draws[1] / 2**64, draws[1] % 2**32
        if size < 0:
            return cls(portion.share, size, 1, offset, key, rows=portion.unsized_rows).within(portion)
        wanted, least = portion.share * size, min(stripes.least * portion.scale, size)
        if wanted < least:
            wanted = least * (chance < wanted / least)
        most = 1 if stripes.spacing is None else int(wanted // max(1, least, stripes.least, stripes.spacing))
        count = min(math.isqrt(int(wanted) // rule.stripe_unit), most)
        return cls(wanted / max(1, size), size, max(1, count), offset, key, rule.reads is not None).within(portion)

    def within(self, portion: Portion) -> "HeldOut":
        if portion.row and portion.row[0] == self.key:
            return self._replace(share=0, place=portion.row[1])
        return self if portion.parts is None or self.key in portion.parts else self._replace(share=0)

    @property
    def stripes(self) -> list[tuple[float, float]]:
        """As shares of the part. One that passes its end goes on at its start, so every row has the same chance."""
        if self.place is not None:
            return [(0.0, 0.0)]
        if self.share in (0, 1) or self.size < 0:
            return [(0.0, 1.0)] * bool(self.share)
        starts = ((number + self.offset) / self.stripe_count for number in range(-1, self.stripe_count))
        stripes = ((max(0.0, start), min(1.0, start + self.share / self.stripe_count)) for start in starts)
        return [(start, end) for start, end in stripes if start < end]


def portion_of(side: Side) -> Portion:
    if side.portion:
        return side.portion
    assert not isinstance(side.share, dict)
    return Portion(side.share)


def stripe_scale(files: Callable[[float], list[HeldOut]], share: float, least: int, tolerance: float) -> float:
    """For a new split of files that hold out `files(scale)`, and whose least stripes have at most `least` bytes.

    It is 1 unless their draws miss the share by more than the factor `tolerance`, or are very many stripes.
    """
    for scale in (1, 1 / 4, 1 / 16, 1 / 64, 0):
        parts = files(scale)
        wanted, drawn = share * sum(held.size for held in parts), sum(held.share * held.size for held in parts)
        if wanted / tolerance <= drawn <= wanted * tolerance:
            break
    if len(parts) > _FEW_FILES and sum(len(held.stripes) for held in parts) > _MOST_STRIPES:
        return max(scale, 2.0 ** (math.frexp(wanted / _MOST_STRIPES / least)[1]))
    return scale


class SideReader(Reader):
    """Gives those rows of another reader that lie on one side."""

    def __init__(self, inner: Reader, held: HeldOut) -> None:
        self._inner, self._held = inner, held
        self.label, self.is_worth_closing = inner.label, inner.is_worth_closing

    @cached
    def _spans(self) -> list[range] | None:
        spans, place = None if self._held.size < 0 else self._inner.spans(self._held.stripes), self._held.place
        return spans if spans is None or place is None else [range(place, place + 1)]

    def _is_held(self, batch: RawRows) -> Array:
        if self._spans is not None:
            edges = [edge for span in self._spans for edge in (span.start, span.stop)]
            return np.asarray(np.searchsorted(edges, np.array(batch.places), side="right") % 2 == 1)
        ordinals, held = np.array(batch.ordinals), self._held
        if held.place is not None:
            return np.asarray(np.array(batch.places) == held.place)
        if held.size < 0:  # golden-ratio steps spread any share evenly over any number of rows
            is_near = ordinals < (held.rows or np.inf)
            return np.asarray(((ordinals * _GOLDEN + held.offset) % 1 < held.share) & is_near)
        if not held.by_reads:
            return np.arange(len(ordinals)) < batch.head
        assert batch.stretch is not None
        rows, before, after = batch.stretch
        stored = before + (after - before) * (ordinals + held.offset - rows.start) / len(rows)
        return np.asarray((stored < held.share * held.size) | (held.share == 1))

    def locate(self, place: int) -> tuple[int, int]:
        return self._inner.locate(place)

    def label_of(self, place: int) -> str:
        return self._inner.label_of(place)

    def describe(self, place: int, quickly: bool = False) -> str:
        return self._inner.describe(place, quickly)


class TrainingReader(SideReader):
    """Has the segments of the whole part, and passes over the rows that are held out."""

    def batches(self, number: int) -> Iterator[RawRows]:
        return self.read(Segment(0, number))

    def read(self, segment: Segment, skip: int = 0) -> Iterator[RawRows]:
        return self._others(self._inner.read(segment, skip))

    def read_ahead(self, segment: Segment, skip: int, network: Pool) -> Iterator[RawRows]:
        return self._others(self._inner.read_ahead(segment, skip, network))

    def progress(self, segment: Segment, weight: int, stretch: Stretch | None, ordinal: int, place: int) -> float:
        return self._inner.progress(segment, weight, stretch, ordinal, place)

    def _others(self, batches: Iterator[RawRows]) -> Iterator[RawRows]:
        for batch in batches:
            if not (is_held := self._is_held(batch)).all():
                yield batch.select(np.flatnonzero(~is_held).tolist()) if is_held.any() else batch


class HeldOutReader(SideReader):
    """Has a segment for each stripe, and reads little else."""

    def batches(self, number: int) -> Iterator[RawRows]:
        if self._spans is not None:
            span = self._spans[number]
            for batch in self._inner.between(span) if span else ():
                batch.ordinals = batch.places
                if rows := [row for row, place in enumerate(batch.places) if place in span]:
                    yield batch.select(rows)
        elif number == 0:
            for batch in self._inner.read(Segment(0, 0)):
                if (is_held := self._is_held(batch)).any():
                    yield replace(batch.select(np.flatnonzero(is_held).tolist()), stretch=None)
                if self._ends_in(batch, is_held):
                    return

    def _ends_in(self, batch: RawRows, is_held: Array) -> bool:
        held = self._held
        if held.place is not None:
            return batch.places[-1] >= held.place
        return not is_held[-1] if held.size >= 0 else batch.ordinals[-1] + 1 >= (held.rows or math.inf)
