"""Telling which of the user's sources is which of a run's."""

import os
from collections.abc import Callable, Sequence

from ..config import ListedSource
from ..corpus.corpus import Corpus
from ..corpus.names import label_in
from .records import SourceRecord, plain
from .snapshot import root_of, unpack_plan

FileKey = tuple[str, int, str]  # a file's label and size, and the column that is read from it


def match_sources(records: Sequence[SourceRecord], listed: Sequence[ListedSource]) -> list[ListedSource | None]:
    """For each of the run's sources, the one in the user's list, if it is there.

    Sources go by their names. But one is also recognised by its files, since taking it for a new source would repeat
    it. That covers a source that gets a name, and those without names, whose numbers shift when one is removed.
    """
    matches: list[ListedSource | None] = [None] * len(records)
    free = list(listed)
    tests: list[Callable[[SourceRecord, ListedSource], bool]] = [  # the surest first
        lambda record, source: record.name == source.name and _is_in_place(record, source),
        lambda record, source: record.name == source.source.name and source.corpus is None,
        _is_in_place,
        lambda record, source: record.name == source.name and _has_same_rows(record, source),
        lambda record, source: _has_same_rows(record, source) and not os.path.isdir(record.root or ""),
        lambda record, source: record.name == source.source.name,
        lambda record, source: not known_files(record).isdisjoint(listed_files(source.corpus)),
        lambda record, source: record.name == source.name,
    ]
    for test in tests:
        for number, record in enumerate(records):
            if matches[number] is None and (found := next((one for one in free if test(record, one)), None)):
                matches[number] = found
                free = [one for one in free if one is not found]
    return matches


def known_files(record: SourceRecord, parts: Callable[[int], bool] = lambda part: True) -> set[FileKey]:
    """The files that a source of the run has had, where they were last seen."""
    plans = [(group.parts, unpack_plan(group.plan)) for group in record.groups if group.plan]
    rows = (row for numbers, plan in plans for row in zip(numbers, plan.names, plan.sizes, strict=True))
    return {(label_in(record.root or "", name), size, record.text) for part, name, size in rows if size and parts(part)}


def listed_files(corpus: Corpus | None) -> set[FileKey]:
    if not (corpus and corpus.listing):
        return set()
    return {(file.label, file.size, plain(corpus.options.given_text)) for file in corpus.listing.files}


def _has_same_rows(record: SourceRecord, source: ListedSource) -> bool:
    is_same_text = plain(source.options.given_text) == record.text
    return source.corpus is not None and is_same_text and source.corpus.identity == (record.digest, record.files)


def _is_in_place(record: SourceRecord, source: ListedSource) -> bool:
    return source.corpus is not None and _has_same_rows(record, source) and root_of(source.corpus) == record.root
