"""Checking, before a run begins, that a source's rows are documents, or that `join_rows` makes some of them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ..errors import DamagedFileError, DataError, MissingColumnError
from ..formats.joining import sign_of_lines, start_pattern
from ..formats.reader import BadRow
from .corpus import Corpus
from .readers import TEXT_FORMATS

_ROWS, _FILES, _MOST_CHARACTERS = 256, 4, 16 << 20
_UNSIZED_ROWS = 64  # an iterable gives so many at once, and its later ones may be slow to come


def check_rows(corpus: Corpus) -> None:
    """It goes by the first rows alone, so every rank finds the same."""
    if corpus.source.join_rows is False or corpus.options.convert or corpus.is_held_out:
        return

    def look() -> str:
        try:
            return _fault(corpus) or ""
        except (DamagedFileError, MissingColumnError):  # the run reports those, or skips them
            return ""
        except DataError as error:
            raise corpus.with_way_on(0, error) from error.__cause__

    if fault := corpus.sampled(f"lines, with join_rows={corpus.source.join_rows}", look):
        raise DataError(f"{corpus.label}: {fault}")


def _fault(corpus: Corpus) -> str | None:
    def first_rows(part: int) -> Iterator[Any]:
        return corpus.stored_rows(part).first_rows(corpus.counts[part])

    join_rows, parts = corpus.source.join_rows, np.flatnonzero(corpus.counts).tolist()
    if isinstance(join_rows, str):
        pattern, size = start_pattern(join_rows), 0
        for row in (row for part in parts[:_FILES] for row in first_rows(part)):
            is_text = isinstance(row, str)
            if isinstance(row, BadRow) or (is_text and pattern.match(row)):  # a bad row may have been the match
                return None
            if (size := size + (len(row) if is_text else 0) + 1) > _MOST_CHARACTERS:
                break
        return (
            f"join_rows={join_rows!r} matches none of the first rows, so they would all be one document. It must be "
            "'wikitext', 'blank', or a regular expression that matches the start of a document's first row."
        )
    tables = (part for part in parts if not corpus.listing or corpus.listing.formats[part] not in TEXT_FORMATS)
    if join_rows or (part := next(tables, None)) is None:
        return None
    rows = []
    first = islice(first_rows(part), _ROWS if corpus.is_sized else _UNSIZED_ROWS)
    for row in (row for row in first if isinstance(row, str)):
        if "\n" in row.strip():  # most corpora show at once that their rows are no lines
            return None
        rows.append(row)
    if not (sign := sign_of_lines(rows)):
        return None
    return (
        f"each row is one line of a longer text, since {sign[0]}. The lines would be shuffled apart, and each would "
        f"get an end token. To join them into documents, pass Source(..., join_rows={sign[1]!r}). If each row is "
        "meant to be a document, pass Source(..., join_rows=False)."
    )
