"""Telling which of the user's sources is which of a run's."""

import os
from collections.abc import Callable, Sequence

from ..stream.request import ListedSource
from .describing import root_of
from .records import SourceRecord


def match_sources(records: Sequence[SourceRecord], listed: Sequence[ListedSource]) -> list[ListedSource | None]:
    """For each of the run's sources, the one in the user's list, if it is there.

    Sources go by their names. But one that holds the very same files is recognised under any name, since taking it for
    a new source would repeat it. That also covers sources without names, whose numbers shift when one is removed.
    """
    matches: list[ListedSource | None] = [None] * len(records)
    free = list(listed)
    tests: list[Callable[[SourceRecord, ListedSource], bool]] = [
        lambda record, source: _is_in_place(record, source) and record.name == source.name,
        _is_in_place,
        lambda record, source: _has_same_files(record, source) and record.name == source.name,
        lambda record, source: _has_same_files(record, source) and not os.path.isdir(record.root or ""),
        lambda record, source: not source.source.name and _shares_folder(record, source),
        lambda record, source: record.name == source.name,
    ]
    for test in tests:
        for number, record in enumerate(records):
            if matches[number] is None and (found := next((one for one in free if test(record, one)), None)):
                matches[number] = found
                free = [one for one in free if one is not found]
    return matches


def _has_same_files(record: SourceRecord, source: ListedSource) -> bool:
    return source.corpus is not None and source.corpus.identity.digest == record.digest


def _shares_folder(record: SourceRecord, source: ListedSource) -> bool:
    return source.corpus is not None and record.root is not None and root_of(source.corpus) == record.root


def _is_in_place(record: SourceRecord, source: ListedSource) -> bool:
    return _has_same_files(record, source) and _shares_folder(record, source)
