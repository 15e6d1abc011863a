"""Looking at the columns of a filter, to say what is wrong with it."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from .._util.threads import report
from ..errors import DamagedFileError, DataError
from ..formats.fields import missing_filter_column
from ..formats.filters import Column, Condition, Filter
from ..formats.reader import FILTERED, BadRow

if TYPE_CHECKING:
    from .corpus import Corpus

_SEGMENTS, _BATCHES, _MOST_VALUES, _SHOWN = 64, 32, 1000, 20


class _Survey(Filter):
    """Stands in for a filter, and notes what its columns hold. It keeps no row, so no text is decoded."""

    def __init__(self, real: Filter) -> None:
        super().__init__(real.clauses)
        self.paths = ()
        self.values = {column: Counter[Any]() for column in self.columns}
        self.names: dict[str, None] = {}  # the keys of rows that have no schema

    def verdicts(self, values_of: Callable[[Column], list[Any]]) -> list[Any]:
        for column, counts in self.values.items():
            values = values_of(column)
            seen = (value for value in values if value is not None and not isinstance(value, BadRow))
            if len(counts) < _MOST_VALUES:
                counts.update(value if isinstance(value, int | float) else str(value)[:40] for value in seen)
        return [FILTERED] * len(values)

    def of_rows(self, rows: Sequence[Any]) -> list[Any]:
        self.names |= dict.fromkeys(name for row in rows[:8] for name in _names(row) if len(self.names) < _MOST_VALUES)
        return super().of_rows(rows)

    def may_keep(self, may_match: Callable[[Condition], bool]) -> bool:
        return True

    def read(self, corpus: "Corpus") -> Iterator[None]:
        """The starts of some segments from all over the corpus. It pauses after each batch."""
        corpus, count = corpus.with_filter(self), min(_SEGMENTS, corpus.segments)
        for segment in (corpus.segment(number * corpus.segments // count) for number in range(count)):
            report(f"looking at the filter's columns in {corpus.label}")
            with suppress(DamagedFileError):  # the run reports it, or skips it
                for batch in islice(corpus.reader(segment.part).read(segment), _BATCHES * _SEGMENTS // count):
                    batch.decode(batch.items)
                    yield


def check_columns(corpus: "Corpus") -> None:
    """A row of JSON may lack a key, so only a sample can show that a name is misspelt."""
    is_due = corpus.options.filter and not corpus.is_held_out
    if is_due and (fault := corpus.sampled("the filter's columns", lambda: _missing_column(corpus))):
        raise DataError(f"{corpus.label}: {fault}.")


def _missing_column(corpus: "Corpus") -> str:
    assert corpus.options.filter is not None
    survey = _Survey(corpus.options.filter)
    if any(all(survey.values.values()) for _ in survey.read(corpus)):
        return ""
    missing = (column.path for column, seen in survey.values.items() if not seen and column.path not in survey.names)
    return missing_filter_column(name, survey.names) if survey.names and (name := next(missing, None)) else ""


def values_that_exist(corpus: "Corpus") -> str:
    assert corpus.options.filter is not None
    survey, facts = _Survey(corpus.options.filter), []
    for _ in islice(survey.read(corpus), _BATCHES * _SEGMENTS):
        pass
    for column, counts in survey.values.items():
        if len(counts) > _SHOWN and not any(isinstance(value, str) for value in counts):
            facts.append(f"{column} goes from {min(counts)} to {max(counts)}")
        else:
            values = ", ".join(repr(value) for value, _ in counts.most_common(_SHOWN))
            facts.append(f"{column} has {f'the values {values}' if counts else 'only nulls'}")
            facts[-1] += " and others" * (len(counts) > _SHOWN)
    return f"In a sample, {'; '.join(facts)}."


def _names(row: Any, prefix: str = "") -> Iterator[str]:
    for key, value in row.items() if isinstance(row, Mapping) else ():
        yield f"{prefix}{key}"
        yield from _names(value, f"{prefix}{key}.")
