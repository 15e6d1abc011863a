"""From decoded rows to texts that are safe to tokenize, with a note of every row that was not."""

from codecs import readbuffer_encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..tokenization.pieces import Piece, lead_of, without_surrogates
from .reader import NOT_A_ROW, BadRow, RawRows, Salvage, too_long


class RowIssue(NamedTuple):
    """A row that was skipped or repaired."""

    ordinal: int
    place: int
    kind: Literal["skipped_rows", "bad_rows", "repaired_rows"]  # the counter that it adds to
    fault: BadRow | None = None


@dataclass
class Texts:
    """The usable texts of some rows, where each came from, and what was wrong with the others."""

    texts: list[str]
    sizes: list[int]  # in UTF-8 bytes
    places: Sequence[int]
    ordinals: Sequence[int]
    issues: list[RowIssue] = field(default_factory=list)


def texts_of(batch: RawRows, max_row_bytes: int) -> Texts:
    values = batch.decode(batch.items)
    if set(map(type, values)) == {str} and not any(map(str.isspace, values)):
        try:
            # Unlike `encode`, this leaves the UTF-8 cached in the string, where the engine then finds it.
            sizes = [len(value) if value.isascii() else readbuffer_encode(value)[1] for value in values]
            if min(sizes) > 0 and max(sizes) <= max_row_bytes:
                return Texts(values, sizes, batch.places, batch.ordinals)
        except UnicodeEncodeError:
            pass
    texts, sizes, places, ordinals, issues = [], [], [], [], []
    for value, place, ordinal in zip(values, batch.places, batch.ordinals, strict=True):
        if value is NOT_A_ROW:
            continue
        if isinstance(value, BadRow):
            issues.append(RowIssue(ordinal, place, "bad_rows", value))
            continue
        if isinstance(value, Salvage):
            issues += [RowIssue(ordinal, place, "bad_rows", fault) for fault in value.faults]
            value = value.text
        lead = lead_of(value)
        if not isinstance(value, Piece) and (not value or value.isspace()):
            issues.append(RowIssue(ordinal, place, "skipped_rows"))
            continue
        try:
            size = len(value[lead:].encode())
        except UnicodeEncodeError:
            value = without_surrogates(value)
            size = len(value[lead:].encode())
            issues.append(RowIssue(ordinal, place, "repaired_rows"))
        if size > max_row_bytes and not isinstance(value, Piece):
            issues.append(RowIssue(ordinal, place, "bad_rows", too_long(max_row_bytes)))
            continue
        texts.append(value if isinstance(value, Piece) else str(value))
        sizes.append(size)
        places.append(place)
        ordinals.append(ordinal)
    return Texts(texts, sizes, places, ordinals, issues)
