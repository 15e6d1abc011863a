"""Checking that the user's functions give the same in a helper process as in the one that trains.

A helper imports modules anew, so it lacks what the script has set in them. And rows are shared out among the helpers,
so a function that remembers earlier rows would give other data.
"""

from contextlib import suppress
from copy import deepcopy
from typing import NamedTuple

from ..errors import DataError, StreamPackError
from ..formats.reader import RawRows, Segment
from ..order.assistants import decoded, deferred
from .spec import SourceSpec, StreamSpec

_ROWS = 32


class Trial(NamedTuple):
    """A source's first rows, and what its functions made of them in the helper."""

    rows: RawRows
    results: tuple[str, str]  # the first time and the second


def try_functions(spec: StreamSpec) -> list[Trial | None]:
    """In the helper: one for each active source that runs Python on its rows."""
    return [
        Trial(rows, (_result(source, rows), _result(source, rows))) if (rows := _first_rows(source)) else None
        for source in spec.active
    ]


def check_trials(spec: StreamSpec, trials: list[Trial | None]) -> None:
    for source, trial in zip(spec.active, trials, strict=True):
        subject = f"The text= function or the processor of {source.name}"
        if trial and trial.results[0] != trial.results[1]:
            raise StreamPackError(
                f"{subject} gives another result when it sees a row a second time. Its result must depend on the row "
                "alone, or neither helper processes nor a resume give the same data. Remove duplicates beforehand, "
                "and draw random numbers from the seed that a processor gets."
            )
        if trial and trial.results[0] != _result(source, trial.rows):
            raise StreamPackError(
                f"{subject} gives another result in a helper process than here. A helper imports your modules anew, "
                "so it does not see values that your script has set in them. Give the function those values as "
                "arguments, with functools.partial or a lambda, or pass processes=0."
            )


def _first_rows(source: SourceSpec) -> RawRows | None:
    corpus = source.corpus
    if callable(corpus.options.text) or (source.processor and source.processor.convert):
        with suppress(DataError):  # it is raised when these rows have their turn
            for batch in corpus.reader(0).read(Segment(0, 0)) if corpus.counts[0] else ():
                return deferred(batch.select(list(range(min(_ROWS, len(batch.places))))))
    return None


def _result(source: SourceSpec, rows: RawRows) -> str:
    corpus, convert = source.corpus, source.processor.convert if source.processor else None
    texts, _ = decoded(deepcopy(rows), corpus.options.text, corpus.limits, convert, 0)
    return repr((texts.texts, list(texts.ordinals)))
