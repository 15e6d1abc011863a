"""From decoded rows to texts that are safe to tokenize, with a note of every row that was not."""

from codecs import readbuffer_encode
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any, Literal, NamedTuple

import numpy as np

from .._util.randomness import seeds
from .long_text import LongText, Utf8, decoded, in_full
from .pieces import Piece, lead_of, without_surrogates
from .reader import FILTERED, NOT_A_ROW, BadRow, RawRows, Salvage, too_long
from .rows import Convert, Row, Sample, Seeded

_BYTES_A_TOKEN = 4  # as in English text, so that a window of ready tokens is as large as one of text


class RowIssue(NamedTuple):
    """A row that was skipped or repaired."""

    ordinal: int
    place: int
    kind: Literal["skipped_rows", "bad_rows", "repaired_rows", "truncated_documents"]  # the counter that it adds to
    fault: BadRow | None = None


@dataclass
class Texts:
    """The usable texts of some rows, where each came from, and what was wrong with the others."""

    texts: list[Any]  # strings, Utf8, LongTexts, Samples, or the bytes of ids
    sizes: list[int]  # in UTF-8 bytes
    places: Sequence[int]
    ordinals: Sequence[int]
    issues: list[RowIssue] = field(default_factory=list)
    filtered: list[int] = field(default_factory=list)  # the ordinals of the rows that a filter has left out

    def select(self, is_kept: list[bool]) -> "Texts":
        texts, sizes, places, ordinals = (
            list(compress(each, is_kept)) for each in (self.texts, self.sizes, self.places, self.ordinals)
        )
        return Texts(texts, sizes, places, ordinals, self.issues, self.filtered)


class Limits(NamedTuple):
    """Of a `Source`."""

    max_row_bytes: int
    max_characters: int | None
    is_split: bool = False  # whether copies of rows have to be recognised


def texts_of(batch: RawRows, limits: Limits, convert: Convert | None, key: int = 0, keeps_long: bool = False) -> Texts:
    """`convert` makes a `Sample` of each row, with a seed that comes from `key` and the row's place.

    A caller that `keeps_long` texts can cope with `Utf8` or a `LongText` in place of a string.
    """
    values, (max_row_bytes, max_characters, is_split) = batch.decode(batch.items), limits
    values = values if keeps_long and not convert else in_full(values)
    kinds, filtered = set(map(type, values)), []
    if type(FILTERED) in kinds:
        filtered = list(compress(batch.ordinals, map(is_, values, repeat(FILTERED))))
        is_kept = list(map(is_not, values, repeat(FILTERED)))
        values, places = list(compress(values, is_kept)), list(compress(batch.places, is_kept))
        batch = RawRows(values, list, places, 0, list(compress(batch.ordinals, is_kept)))
    if convert:
        convert = partial(_with_unseeded, convert) if is_split and isinstance(convert, Seeded) else convert
        row_seeds = seeds(key, np.array(batch.places, np.int64)).tolist()
        values = [_converted(value, convert, seed) for value, seed in zip(values, row_seeds, strict=True)]
    kinds = set(map(type, values)) if convert else kinds - {type(FILTERED)}
    longest = min(max_row_bytes, max_characters or max_row_bytes)
    if kinds == {Utf8} and max(sizes := list(map(len, values))) <= longest:
        return Texts(values, sizes, batch.places, batch.ordinals, [], filtered)
    if kinds == {str} and not any(map(str.isspace, values)):
        try:
            # Unlike `encode`, this leaves the UTF-8 cached in the string, where the engine then finds it.
            sizes = [len(value) if value.isascii() else readbuffer_encode(value)[1] for value in values]
            if min(sizes) > 0 and max(sizes) <= longest:
                return Texts(values, sizes, batch.places, batch.ordinals, [], filtered)
        except UnicodeEncodeError:
            pass
    if kinds == {bytes} and max(sizes := list(map(len, values))) <= max_row_bytes:
        return Texts(values, sizes, batch.places, batch.ordinals)
    texts: list[Any] = []
    sizes, places, ordinals, issues = [], [], [], []
    for value, place, ordinal in zip(decoded(values, beyond=longest), batch.places, batch.ordinals, strict=True):
        if value is NOT_A_ROW:
            continue
        if type(value) is Utf8:
            texts.append(value)
            sizes.append(len(value))
            places.append(place)
            ordinals.append(ordinal)
            continue
        if isinstance(value, BadRow):
            issues.append(RowIssue(ordinal, place, "bad_rows", value))
            continue
        if isinstance(value, Salvage):
            issues += [RowIssue(ordinal, place, "bad_rows", fault) for fault in value.faults]
            value = value.text
        sample = value if isinstance(value, Sample) else None
        if type(value) is bytes:
            sample = Sample("", ids=np.frombuffer(value, np.int32))
        value, lead = sample.text if sample else value, lead_of(value)
        if not (sample or isinstance(value, Piece)) and (not value or value.isspace()):
            issues.append(RowIssue(ordinal, place, "skipped_rows"))
            continue
        if max_characters and len(value) > max_characters and not (sample or isinstance(value, Piece)):
            value = value[:max_characters]
            issues.append(RowIssue(ordinal, place, "truncated_documents"))
        try:
            size = len(value.data if isinstance(value, LongText) else value[lead:].encode())
        except UnicodeEncodeError:
            value = without_surrogates(value)
            size = len(value[lead:].encode())
            issues.append(RowIssue(ordinal, place, "repaired_rows"))
        if sample and sample.ids is not None:
            size = _BYTES_A_TOKEN * len(sample.ids)
        if size > max_row_bytes and not isinstance(value, Piece):
            issues.append(RowIssue(ordinal, place, "bad_rows", too_long(max_row_bytes)))
            continue
        if sample:
            texts.append(sample if value is sample.text else sample._replace(text=value))
        else:
            texts.append(value if isinstance(value, Piece | LongText) else str(value))
        sizes.append(size)
        places.append(place)
        ordinals.append(ordinal)
    return Texts(texts, sizes, places, ordinals, issues, filtered)


def _with_unseeded(convert: Convert, row: Row, seed: int) -> Any:
    unseeded, sample = convert(deepcopy(row), 0), convert(row, seed)  # a function may alter its row
    are_samples = isinstance(sample, Sample) and isinstance(unseeded, Sample)
    return sample._replace(unseeded=without_surrogates(unseeded.text)) if are_samples else sample


def _converted(value: Any, convert: Convert, seed: int) -> Any:
    if isinstance(value, Salvage):
        return value.faults[0]
    if isinstance(value, str):  # a text file has no other rows
        value = Row(value[lead_of(value) :]) if value.strip() else None
    try:
        return convert(value, seed) if isinstance(value, Row) else value
    except RecursionError:
        return BadRow("the row is nested too deeply for a processor")
