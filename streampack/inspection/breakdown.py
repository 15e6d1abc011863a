"""How a source's tokens are spread over the values of a column."""

import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from decimal import ROUND_FLOOR, Context, Decimal
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec import structs

from .._util.arrays import Array
from .._util.randomness import uniform
from ..blocks.spec import SourceSpec, StreamSpec
from ..blocks.tokenizing import tokenize
from ..corpus.corpus import Corpus
from ..corpus.segments import RowChunk
from ..errors import DataError, warn_once
from ..formats.filters import Condition, values_in
from ..formats.reader import BadRow, Segment
from ..formats.rows import Row, WholeRow
from ..formats.texts import Texts, texts_of
from .survey import OnProgress, bytes_to_read, sampled_segments

_SAMPLE_BYTES = 8 << 20
_MOST_LISTED, _MOST_NUMBERS_LISTED, _RANGES = 200, 30, 20
_MOST_COUNTED, _DIGITS = 100_000, 4  # beyond so many values, numbers keep so many digits, and new texts are lumped
_OTHERS = ...

Entry = dict[str, Any]


def breakdown(spec: StreamSpec, index: int, name: str, full: bool, on_progress: OnProgress) -> list[Entry]:
    """An entry for each value or range, with its share of the tokens. The column is named as in a filter."""
    source, column = spec.sources[index], Condition((name, "==", 0)).column
    if source.corpus.source.join_rows:
        raise DataError(f"{source.name} joins its rows, so a document has no one value for {name!r}.")
    # A reader gives only the text, so a second one goes along for the whole rows.
    whole = source.corpus.with_options(replace(source.corpus.options, text=WholeRow(None), convert=None))
    tally, segments, example = _Tally(), sampled_segments(source.corpus, full), None
    for segment, weight, stands_for in segments:
        rows, sample, size = _whole_rows(whole, segment), list[tuple[Any, float]](), 0
        for texts, stored in _texts(spec, source.corpus, segment):
            # All that is counted is tokenized, as languages differ in their tokens a byte. So a sample thins out.
            one_in = 1 + size * len(segments) // _SAMPLE_BYTES if stands_for else 1
            size += sum(texts.sizes)
            texts = texts.select((uniform(segment.part, np.array(texts.places, np.int64)) * one_in < 1).tolist())
            found = [next((row for place, row in rows if place == wanted), None) for wanted in texts.places]
            example = next((row for row in found if isinstance(row, Mapping)), example)
            sample += zip(values_in(found, column), _tokens(spec, source, segment, texts) * one_in, strict=True)
            if not stands_for:
                tally.add(sample, 1)
                sample.clear()
            elif size > bytes_to_read(len(segments)) and 0 < stored < weight and source.corpus.is_sized:
                stands_for *= weight / stored
                warn_once(f"the values of {name!r} are from the beginnings of large files. A full count reads all.")
                break
        tally.add(sample, stands_for or 1)
        on_progress(1 / len(segments))
    if not (entries := tally.entries()):
        present = ", ".join(repr(str(key)[:40]) for key in list(example or ())[:30]) or "none"
        raise DataError(f"{source.name} has no values for {name!r}. Its columns are: {present}.")
    return entries


def _texts(spec: StreamSpec, corpus: Corpus, segment: Segment) -> Iterator[tuple[Texts, float]]:
    """Those that are trained on, each batch with how much of the segment has been read."""
    with suppress(DataError):  # the report lists it
        for batch in corpus.reader(segment.part).read(segment):
            corpus.report_reading(corpus.label)
            texts = texts_of(batch, corpus.limits, corpus.options.convert, segment.part)
            if spec.held_out:
                texts = texts.select((~spec.held_out.copies_among(texts.texts)).tolist())
            yield texts, batch.stored


def _whole_rows(corpus: Corpus, segment: Segment) -> Iterator[tuple[int, Any]]:
    with suppress(DataError):
        for batch in corpus.reader(segment.part).read(segment):
            rows = (row.value if isinstance(row, Row) else None for row in batch.decode(batch.items))
            yield from zip(batch.places, rows, strict=True)


def _tokens(spec: StreamSpec, source: SourceSpec, segment: Segment, texts: Texts) -> Array:
    chunk = RowChunk(source.groups[0].parts[segment.part], source.index, texts.texts, list(texts.places))
    chunks = [structs.replace(chunk, processor=source.processor, key=segment.part)]
    return spec.stages.packer.special.sizes(tokenize(spec, chunks)) if texts.texts else np.zeros(0)


class _Tally:
    """The tokens of each value, in bounded memory."""

    def __init__(self) -> None:
        self._tokens: dict[Any, float] = defaultdict(float)
        self._is_coarse = False

    def add(self, rows: list[tuple[Any, float]], scale: float) -> None:
        for value, tokens in rows:
            self._tokens[self._key(value)] += float(tokens) * scale
            if len(self._tokens) > _MOST_COUNTED and not self._is_coarse:
                self._is_coarse, exact, self._tokens = True, self._tokens, defaultdict(float)
                for key, count in exact.items():
                    self._tokens[key if (number := _number(key)) is None else _floor(number, _DIGITS)] += count

    def _key(self, value: Any) -> Any:
        if isinstance(value, BadRow) or (isinstance(value, float) and math.isnan(value)):
            return None
        if not isinstance(value, str | int | float | Decimal | date | None):
            value = json.dumps(value, ensure_ascii=False, default=str)
        if not self._is_coarse or value is None:
            return value
        if (number := _number(value)) is not None:
            return _floor(number, _DIGITS)
        return value if value in self._tokens or len(self._tokens) <= _MOST_COUNTED else _OTHERS

    def entries(self) -> list[Entry]:
        total = math.fsum(self._tokens.values()) or 1
        shares = {key: tokens / total for key, tokens in self._tokens.items()}
        nulls, others = shares.pop(None, 0), shares.pop(_OTHERS, 0)
        if not shares:
            return []
        if any(_number(key) is not None for key in shares):
            nulls += shares.pop("", 0)  # how a CSV file has a missing number
        order = {key: key if isinstance(key, date) else _number(key) for key in shares}
        if None in order.values() or len({isinstance(key, date) and type(key) for key in order}) > 1:
            ranked = sorted(shares.items(), key=lambda item: (-item[1], str(item[0])))
            entries = [{"value": key, "share": share} for key, share in ranked[:_MOST_LISTED]]
            others += sum(share for _, share in ranked[_MOST_LISTED:])
        else:
            keys = sorted(shares, key=order.__getitem__)  # type: ignore[arg-type]
            entries = [{"value": key, "share": shares[key]} for key in keys]
            if len(keys) > _MOST_NUMBERS_LISTED or self._is_coarse:
                entries = _ranges([order[key] for key in keys], [shares[key] for key in keys])
            for entry, above in zip(entries[::-1], accumulate(one["share"] for one in entries[::-1]), strict=True):
                entry["share_at_least"] = above
        return (
            entries
            + [{"others": True, "share": others}] * bool(others)
            + [{"value": None, "share": nulls}] * bool(nulls)
        )


def _ranges(values: list[Any], shares: list[float]) -> list[Entry]:
    """Of about equal shares. They begin at round numbers, which serve as thresholds."""
    below = [0.0, *accumulate(shares)]
    starts = sorted({values[bisect_right(below, below[-1] * step / _RANGES) - 1] for step in range(_RANGES)})
    for digits in () if isinstance(values[0], date) else range(1, 16):
        if len(rounded := {_floor(start, digits) for start in starts}) == len(starts):
            starts = sorted(rounded)
            break
    edges = [below[bisect_left(values, start)] for start in starts] + below[-1:]
    return [
        {"from": start, "below": end, "share": edges[at + 1] - edges[at]}
        for at, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=True))
    ]


def _number(value: Any) -> float | None:
    """Also of a text that spells one, since a CSV file has nothing else."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    return None


def _floor(number: float, digits: int) -> float:
    return float(Context(digits, ROUND_FLOOR).create_decimal(repr(number)))
