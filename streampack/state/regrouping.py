"""Carrying a run's sources into a new phase, with groups for the files that join."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..blocks.spec import EpochCount
from ..config import ListedSource, Request
from ..corpus.corpus import Corpus
from ..corpus.discovery import Listing
from ..corpus.files import FileCorpus
from ..corpus.names import name_in
from ..storage.base import File
from .changes import Change, changed_options, listed_names
from .matching import FileKey, known_files, listed_files, match_sources
from .records import GroupRecord, SavedState, SourceRecord
from .relocate_files import SourceFinder
from .snapshot import describe_group, describe_source, root_of, with_date_of

_RESUME_ONCE = "This state is of format 1, which has no list of the files. Resume once with the files as they were"


class Regrouping:
    """Makes a record and a finder for each source, and notes how they differ from those of the state's last phase."""

    def __init__(self, request: Request, saved: SavedState) -> None:
        self._request, self._saved = request, saved
        self._old = old = saved.run.phases[-1]
        self._joining: set[FileKey] = set()
        self.parts = max(group.parts.stop for source in old.sources for group in source.groups)
        self.changes: list[Change] = []
        matches = match_sources(old.sources, request.sources)
        self.finders = [SourceFinder(request, *pair) for pair in zip(matches, old.sources, strict=True)]
        self.sources = [self._carry_on(number) for number in range(len(old.sources))]
        taken = {listed.index for listed in matches if listed}
        self.sources += [self._add(one) for one in request.sources if one.corpus and one.index not in taken]
        if self._joining and saved.slot:
            self._refuse_moves()

    def _carry_on(self, number: int) -> SourceRecord:
        old, finder = self._old.sources[number], self.finders[number]
        limits, listed = (self._old.settings.epochs if old.is_active else 0, old.most_epochs), finder.listed
        groups = tuple(
            replace(group, count=group.count.before(self._saved.pass_number, *limits)) for group in old.groups
        )
        if not (listed and listed.corpus and (whole := finder.whole())):
            weights = (0.0,) * len(self._request.thresholds)
            return replace(old, name=listed.name if listed else old.name, weights=weights, groups=groups)
        of = f" of {listed.name}" if len(self._request.sources) > 1 else ""
        new = replace(describe_source(listed, whole, groups, finder.root), removed=old.removed)
        new = with_date_of(old, new)
        self.changes += changed_options(old, new, of, whole)
        if not finder.is_unchanged:
            return self._with_new_files(number, new, whole, of)
        plan = groups[0].plan or describe_group(whole, finder.root, 0).plan  # a state of format 1 has none
        return replace(new, groups=(replace(groups[0], plan=plan),))

    def _with_new_files(self, number: int, new: SourceRecord, whole: Corpus, of: str) -> SourceRecord:
        old, finder = self._old.sources[number], self.finders[number]
        facts = [f"was {old.files}, is {new.files}"] * (old.files != new.files)
        facts += [f"revision was {old.revision}, is {new.revision}"] * (old.revision != new.revision)
        if not (whole.listing and old.groups[0].plan):
            remedy = (
                f"{_RESUME_ONCE}, and save: that state can take the change. Source(on_error='skip-file') gets past a "
                "damaged file."
                if whole.listing and _lacks_plan(old)
                else "Only files can be told apart as old and new. Restore the rows, and add others as a new Source."
            )
            text = "; ".join(facts) or "their names, order or sizes, or the rows"
            self.changes.append(Change(f"files{of} ({text})", remedy=remedy))
            return new
        found, root = finder.file_changes(), finder.root or ""
        if not (found.removed or found.added or found.replacing):
            return new
        added, again = ({name_in(root, file.label) for file, _ in files} for files in (found.added, found.replacing))
        facts += listed_names("added", added) + listed_names("removed", {one.name for one in found.removed} - again)
        sizes = {(entry.size, entry.format) for entry in found.removed}
        renamed = {name_in(root, file.label) for file, format in found.added if (file.size, format) in sizes}
        facts += listed_names("as large as a removed file, so rows repeat if it was only renamed:", renamed)
        facts += listed_names("read again from the start, so that rows may repeat:", again)
        self.changes.append(Change(f"files{of} ({'; '.join(facts)})", ("files",)))
        old_names = {entry.name.rpartition("/")[2] for entry in found.removed}
        if whole.options.side and (
            risky := again | {name for name in renamed if name.rpartition("/")[2] not in old_names}
        ):
            remedy = (
                "A file's name and size decide which of its rows are held out, so held-out rows would be trained on. "
                "Restore those files, or leave them out with Source(exclude=...). Put new rows into files of their own."
            )
            self.changes.append(Change(listed_names("rewritten or renamed in a split:", risky)[0], remedy=remedy))
        groups = list(new.groups)
        if found.added:
            groups.append(self._join(finder, self._corpus_of(whole, found.added), root))
        if found.replacing:  # these take the place of files that have been through some of their epochs
            group = self._join(finder, self._corpus_of(whole, found.replacing), root)
            count = min((one.count for one in new.groups), key=lambda count: count.epochs)
            groups.append(replace(group, count=count, repeats=self._epochs_under_way(number, new.most_epochs)))
        return replace(new, groups=tuple(groups), removed=old.removed | {entry.part for entry in found.removed})

    def _add(self, listed: ListedSource) -> SourceRecord:
        assert listed.corpus is not None
        record = describe_source(listed, listed.corpus, groups=(), root=root_of(listed.corpus))
        self.finders.append(finder := SourceFinder(self._request, listed, record))
        return replace(record, groups=(self._join(finder, finder.whole() or listed.corpus, record.root),))

    def _corpus_of(self, whole: Corpus, files: Sequence[tuple[File, str]]) -> Corpus:
        listing = Listing([file for file, _ in files], [format for _, format in files])
        return FileCorpus(whole.source, whole.options, listing, self._request.order.buffer_bytes)

    def _join(self, finder: SourceFinder, corpus: Corpus, root: str | None) -> GroupRecord:
        """A new group. If it has files that left another source in an earlier phase, their rows may repeat."""
        group = describe_group(corpus, root, self.parts)
        self.parts = group.parts.stop
        finder.adopt(group, corpus)
        files = listed_files(corpus)
        self._joining |= files
        left = (_files_left(None, old) for old in self._old.sources)
        repeats = range(bool(self._saved.slot) and not all(map(files.isdisjoint, left)))
        return replace(group, count=EpochCount(self._saved.pass_number), repeats=repeats)

    def _epochs_under_way(self, number: int, most_epochs: int | None) -> range:
        """From the first epoch of a source that some lane is still in, to the last that any has begun."""
        if not self._saved.slot:
            return range(0)
        source, epochs = self._old.sources[number], dict[int, list[int]]()
        for mark in sorted(self._saved.bookmarks, key=lambda mark: (mark.phase, mark.window)):
            pairs = zip(mark.cursors[number].groups if number < len(mark.cursors) else (), source.groups, strict=False)
            epochs[mark.lane] = [at.epoch for at, group in pairs if not source.removed.issuperset(group.parts)]
        by_lane = [epochs.get(lane) or [0] for lane in range(self._saved.lanes or 1)]
        # If the source has finished, the last epoch counts as under way, or the file's new rows would never be read.
        lasts = [limit - 1 for limit in (self._request.order.epochs, most_epochs) if limit]
        return range(min([*map(min, by_lane), *lasts]), max(map(max, by_lane)) + 1)

    def _refuse_moves(self) -> None:
        """Each source keeps its own place, so a file that moves to another would be read again from its start."""
        for old, new in zip(self._old.sources, self.sources, strict=False):
            if moved := {label for label, _, _ in _files_left(old, new) & self._joining}:
                remedy = (
                    "Keep those files in their source. If you accept that their rows repeat, remove them at one "
                    "resume, save, and add them at the next."
                )
                self.changes.append(
                    Change(listed_names(f"another source than {old.name} now has", moved)[0], remedy=remedy)
                )
            elif old.is_active and not new.is_active and _lacks_plan(old) and re.fullmatch(r"source\d+", old.name):
                remedy = f"{_RESUME_ONCE} and with a name for each source, and save."
                self.changes.append(Change(f"{old.name} is gone, and a new source may hold its files", remedy=remedy))


def _files_left(before: SourceRecord | None, now: SourceRecord) -> set[FileKey]:
    """The files that a source has stopped reading since `before`, or at any time."""
    if before and (not before.is_active or (now.is_active and now.removed == before.removed)):
        return set()
    if now.is_active and not now.removed:
        return set()
    earlier = before.removed if before else frozenset()
    return known_files(before or now, lambda part: part not in earlier and (part in now.removed or not now.is_active))


def _lacks_plan(record: SourceRecord) -> bool:
    """Whether it is a source of files from a state of format 1."""
    return record.groups[0].plan is None and record.files.endswith("bytes")
