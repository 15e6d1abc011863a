"""Checking, before a run begins, that a source's rows are documents, or that `join_rows` makes some of them."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from .._util.threads import watched
from ..errors import DamagedFileError, DataError, MissingColumnError
from ..formats.joining import sign_of_lines, start_pattern
from ..storage.sharing import once_a_job
from .corpus import Corpus
from .readers import TEXT_FORMATS

_ROWS, _FILES, _MOST_CHARACTERS = 256, 4, 16 << 20


def check_rows(corpus: Corpus) -> None:
    """It goes by the first rows alone, so every rank finds the same."""
    if corpus.source.join_rows is False or corpus.options.convert or corpus.is_held_out:
        return

    def look() -> str | None:
        try:
            return watched(lambda: _fault(corpus), f"reading {corpus.label}")
        except (DamagedFileError, MissingColumnError):  # the run reports those, or skips them
            return None
        except DataError as error:
            raise corpus.with_way_on(0, error) from error.__cause__

    key = f"rows {corpus.identity} {corpus.source.join_rows} {corpus.options.text}"
    if fault := once_a_job(key, look) if corpus.remote and isinstance(corpus.options.text, str) else look():
        raise DataError(f"{corpus.label}: {fault}")


def _fault(corpus: Corpus) -> str | None:
    join_rows, parts = corpus.source.join_rows, np.flatnonzero(corpus.counts).tolist()
    if isinstance(join_rows, str):
        pattern, size = start_pattern(join_rows), 0
        for row in (row for part in parts[:_FILES] for row in _rows(corpus, part)):
            if pattern.match(row):
                return None
            if (size := size + len(row) + 1) > _MOST_CHARACTERS:
                break
        return (
            f"join_rows={join_rows!r} matches none of the first rows, so they would all be one document. It must be "
            "'wikitext', 'blank', or a regular expression that matches the start of a document's first row."
        )
    tables = (part for part in parts if not corpus.listing or corpus.listing.formats[part] not in TEXT_FORMATS)
    if join_rows or (part := next(tables, None)) is None:
        return None
    rows = []
    for row in islice(_rows(corpus, part), _ROWS):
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


def _rows(corpus: Corpus, part: int) -> Iterator[str]:
    """As they are stored, on both sides of a split."""
    reader = corpus.stored_rows(part)
    for batch in (batch for number in range(corpus.counts[part]) for batch in reader.batches(number)):
        batch.ordinals = batch.places
        for start in range(0, len(batch.places), 16):  # so that a function of the user's sees few rows
            some = batch.select(list(range(len(batch.places))[start : start + 16]))
            yield from (value for value in some.decode(some.items) if isinstance(value, str))
