"""Fitting a run that began with release 0.1 to today's choice of files, and to today's readers."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from ...config import ListedSource, Request
from ...corpus.discovery import Listing
from ...corpus.files import FileCorpus
from ...corpus.names import common_folder, label_in
from ...errors import DataError, warn_once
from ...source import HubDataset
from ..diff import listed_names, match_sources
from ..records import SavedState, SourceRecord
from ..relocate_files import Entry, SourceFinder
from ..snapshot import describe_options, pack_plan, unpack_plan
from .first_release import old_identity, old_listing, old_plan, renumbered, with_old_ranges


def leave_first_release(saved: SavedState, request: Request) -> tuple[SavedState, set[str]]:
    """Give each source the plan that 0.1 had, without the files in which its cursors mean nothing now.

    Also gives the names of the sources whose files differ from the state's only because today's choice is better.
    The ordinary change of files does the rest.
    """
    last, marks = saved.run.specs[-1], saved.bookmarks
    sources, excused, notes = [], set(), list[str]()
    for old, listed in zip(last.sources, match_sources(last.sources, request.sources), strict=True):
        source = _OldSource(old, listed, request)
        sources.append(replace(source.record, removed=old.removed | source.renumbered))
        if source.renumbered:
            marks = tuple(replace(mark, checksum=None) for mark in marks)
        if listed and listed.corpus and listed.corpus.listing and source.then:
            notes += source.differences(listed.corpus.listing)
            excused |= {listed.name} if source.is_excused(listed.corpus.listing) else set()
    if notes:
        warn_once(f"this run began with streampack 0.1, which misread some files. From now on it {'; '.join(notes)}.")
    specs = (*saved.run.specs[:-1], replace(last, sources=tuple(sources)))
    return replace(saved, run=replace(saved.run, specs=specs), bookmarks=marks), excused


class _OldSource:
    """One source of such a run."""

    def __init__(self, record: SourceRecord, listed: ListedSource | None, request: Request) -> None:
        finder = SourceFinder(request, listed, record)
        self._source, self.then = finder.source, None  # the files that 0.1 would read now
        if listed and (whole := finder.whole()) and whole.listing:
            try:
                self.then = old_listing(listed.source, record.revision)
            except DataError:
                self.then = whole.listing
            record = self._with_plan(record, finder, whole.listing, request.order.buffer_bytes)
            now = describe_options(listed)  # 0.1 saw no members in archives, so these three had nothing to choose
            options = replace(record.options, format=now.format, split=now.split, exclude=now.exclude)
            record = replace(record, options=options)
        groups = (
            replace(group, plan=pack_plan(with_old_ranges(unpack_plan(group.plan), finder.source, finder.options)))
            if group.plan
            else group
            for group in record.groups
        )
        self.record = replace(record, groups=tuple(groups))
        finder, self.renumbered = SourceFinder(request, listed, self.record), set[int]()
        for group in self.record.groups:
            if isinstance(corpus := finder.corpus(group), FileCorpus):
                self.renumbered |= {group.parts[part] for part in renumbered(corpus)} - record.removed
        entries = (entry for entry in finder.entries() if entry.part not in record.removed and entry.size)
        self._in_run: dict[str, Entry] = {label_in(finder.root or "", entry.name): entry for entry in entries}

    def _with_plan(self, record: SourceRecord, finder: SourceFinder, today: Listing, buffer_bytes: int) -> SourceRecord:
        """Format 1 has only a digest of the files. If they have changed, there can be no plan."""
        if record.groups[0].plan is not None:
            return record
        unfiltered = None  # 0.1 had no exclude=, so what that leaves out now is a change of the files
        with suppress(DataError):
            unfiltered = self._source.exclude and old_listing(
                dataclasses.replace(self._source, exclude=()), record.revision
            )
        for listing in (self.then, today, unfiltered):
            if listing and old_identity(listing) == (record.digest, record.files):
                self.then = self.then if listing is unfiltered else listing
                root = common_folder([file.label for file in listing.files])
                plan = old_plan(finder.source, finder.options, listing, buffer_bytes, root)
                return replace(record, root=root, groups=(replace(record.groups[0], plan=pack_plan(plan)),))
        return record

    def is_excused(self, today: Listing) -> bool:
        """0.2 had users pass "all" for a run that read one split. The others must not join it without their consent."""
        source, files = self._source, self.then.files if self.then else []
        if "all" in (source.split, isinstance(source.data, HubDataset) and source.data.split) and self._added(today):
            return False
        in_run = {(label, entry.size) for label, entry in self._in_run.items()}
        return in_run == {(file.label, file.size) for file in files if file.size}

    def differences(self, today: Listing) -> Iterator[str]:
        formats = {file.label: format for file, format in zip(today.files, today.formats, strict=True)}
        reasons = {file.label: reason for file, reason in today.left_out.items()}
        ours = {label: self._in_run[label] for label in self._old_labels & self._in_run.keys()}
        left_out = {ours[label].name: reasons.get(label, "no training text") for label in ours.keys() - formats.keys()}
        for reason in sorted(set(left_out.values())):
            yield from listed_names(
                f"leaves out, as {reason}:", (name for name in left_out if left_out[name] == reason)
            )
        kept = ((entry, formats[label]) for label, entry in ours.items() if label in formats)
        again = (entry.name for entry, format in kept if entry.part in self.renumbered or format != entry.format)
        yield from listed_names("reads again, from the start and without their markup:", again)
        yield from listed_names("also reads", self._added(today)) if ours else ()

    @property
    def _old_labels(self) -> set[str]:
        return {file.label for file in self.then.files} if self.then else set()

    def _added(self, today: Listing) -> set[str]:
        return {file.label for file in today.files if file.size} - self._old_labels
