"""Trying a user's `text=` function or processor on a source's first rows."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from ..errors import DataError
from ..formats.reader import RawRows, Segment
from .assistants import decoded, deferred
from .corpus import Corpus

_TRIED_ROWS = 32


def first_rows(corpus: Corpus) -> RawRows | None:
    """Before any function has seen them."""
    with suppress(DataError):  # it is raised when these rows have their turn
        for batch in corpus.reader(0).read(Segment(0, 0)) if corpus.counts[0] else ():
            return deferred(batch.select(list(range(min(_TRIED_ROWS, len(batch.places))))))
    return None


def result_for(rows: RawRows, corpus: Corpus, convert: Callable[..., Any] | None) -> str:
    texts, _ = decoded(deepcopy(rows), corpus.options.text, corpus.limits, convert, 0)
    return repr((texts.texts, list(texts.ordinals)))


def check_repeatable(corpus: Corpus) -> None:
    """Samples, other ranks and resumes all read rows again. A function that drops what it has seen would lose them."""

    def look() -> str:
        rows = first_rows(corpus)
        try:
            results = {result_for(rows, corpus, corpus.options.convert) for _ in range(2)} if rows else ()
        except RecursionError:  # a row is nested too deeply to be copied
            return ""
        return "differs" * (len(results) > 1)

    if corpus.sampled("the function twice", look):
        raise DataError(
            f"The text= function or the processor of {corpus.label} gives another result when it sees a row a second "
            "time. Its result must depend on the row alone, or rows are lost and a resume gives other data. Remove "
            "duplicates beforehand, and draw random numbers from the seed that a processor gets."
        )
