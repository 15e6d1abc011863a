"""Finding the files of a run again in what its sources hold now."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._util.threads import cached
from ..config import ListedSource, Request
from ..corpus.corpus import Corpus, FilePlan
from ..corpus.discovery import Listing
from ..corpus.drift import Drift
from ..corpus.files import FileCorpus, text_plan_for
from ..corpus.names import find_root, label_in
from ..corpus.open_corpus import open_corpus
from ..errors import DataError, StateError
from ..formats.filters import Filter, Saved, saved_form
from ..formats.options import ReadOptions, TextPlan
from ..source import HubDataset, Source
from ..storage.base import File, Missing
from ..storage.disk import Disk
from ..storage.fingerprints import Fingerprints, edited, fingerprints_of, updated
from ..tokenization.processors import Function
from ..tokenization.processors.base import Processor
from .records import GroupRecord, SourceRecord
from .snapshot import describe_processor, drift_of, pack_plan, processor_of, root_of, source_arguments, unpack_plan


class Entry(NamedTuple):
    """A file in a run's plan."""

    part: int
    name: str
    size: int
    format: str


@dataclass
class FileChanges:
    """How the files that a source holds now differ from those in the run."""

    removed: list[Entry]  # the old halves of replaced files too
    added: list[tuple[File, str]]  # with their formats
    replacing: list[tuple[File, str]]  # added under a name that the source has had before


class SourceFinder:
    """Gives the corpora of one source of a run. It looks nothing up until it is asked.

    A file that has left the source is still needed once, to see which of the other files' text has been handed out.
    It is found if it is merely excluded, or if it still lies on the local disk with its old size. A file
    whose content has changed counts as gone, and as replaced by another.
    """

    def __init__(self, request: Request, listed: ListedSource | None, record: SourceRecord) -> None:
        self._request, self.listed, self._record = request, listed, record
        self._corpora: dict[tuple[range, str | None], Corpus | None] = {}  # by each group's parts and plan
        self._processors: dict[str, Processor[Any] | None] = {}  # by their options
        self._filtered: dict[tuple[Corpus, str], Corpus | None] = {}  # under earlier filters
        self._plans: dict[str, FilePlan] = {}

    def take_over(self, other: "SourceFinder") -> None:
        """What a finder of the same source has found in this job, so that a change looks nothing up again."""
        if (other.listed and other.listed.found) is (self.listed and self.listed.found):
            names = "_corpora", "_filtered", "_processors", "_plans", "_whole"
            vars(self).update({name: value for name, value in vars(other).items() if name in names})

    def whole(self) -> Corpus | None:
        """All that the user's source holds now. None if it is not listed, or is paused and cannot be looked up."""
        return self._whole

    def corpus(self, group: GroupRecord) -> Corpus | None:
        if (key := (group.parts, group.plan)) not in self._corpora:
            self._corpora[key] = self._open(group)
        return self._corpora[key]

    def filtered(self, group: GroupRecord, saved: Saved | None) -> Corpus | None:
        """The group's corpus under the filters that the source had at some time. None if those cannot be had."""
        if (corpus := self.corpus(group)) is None or saved == saved_form(corpus.options.filter):
            return corpus
        if (key := (corpus, ascii(saved))) not in self._filtered:
            filter = self._filter(saved)
            self._filtered[key] = corpus.with_filter(filter) if filter or not saved else None
        return self._filtered[key]

    def lacks_a_list(self) -> bool:
        """Whether the state's filters have a long list that the user no longer passes."""
        return bool(saved := self._record.options.filters) and not self._filter(saved)

    def _filter(self, saved: Saved | None) -> Filter | None:
        known = map(Filter.of, (self.source.filters, self.source.earlier_filters))
        return Filter.from_saved(saved, known) if saved else None

    def plan_for_new_pass(self, group: GroupRecord) -> str | None:
        """With passages that suit the present block size. They change no row's place, and no row's side of a split."""
        if group.plan is None or (plan := self._plan(group)).text == (text := self._text_plan(plan)):
            return group.plan
        return pack_plan(plan._replace(text=text))

    def drift_for_new_pass(self, group: GroupRecord) -> Drift:
        """Files are looked into once in a run. One that an older release began has not done that yet."""
        return group.drift or drift_of(self._request, self.corpus(group))

    def _text_plan(self, plan: FilePlan) -> TextPlan:
        wanted = text_plan_for(self.options, plan.formats, sum(map(abs, plan.sizes)))
        return wanted._replace(by_stories=plan.text.by_stories)

    def adopt(self, group: GroupRecord, corpus: Corpus) -> None:
        """Take a corpus that was planned just now."""
        self._corpora[group.parts, group.plan] = corpus

    def gone(self, groups: tuple[GroupRecord, ...]) -> set[int]:
        """The parts that can no longer be read."""
        parts: set[int] = set()
        for group in groups:
            if (corpus := self.corpus(group)) is None:
                parts.update(group.parts)
            elif corpus.listing:
                files = zip(group.parts, corpus.listing.files, strict=True)
                parts.update(part for part, file in files if isinstance(file.storage, Missing))
        return parts

    @cached
    def is_unchanged(self) -> bool:
        """Whether the source holds the very files that the run began it with."""
        whole, record = self._whole, self._record
        if not whole or len(record.groups) != 1 or record.removed or whole.identity != (record.digest, record.files):
            return False
        (group,) = record.groups
        if whole.listing and edited(group.fingerprints, whole.listing.fingerprints, group.part_count):
            return False
        return group.plan is None or whole.plan(root_of(whole) or "") == self._plan(group)

    def fingerprints(self, group: GroupRecord) -> Fingerprints:
        """For the next state. An edited file keeps its old one, so that it stays apart from its successor."""
        corpus = self.corpus(group)
        return updated(group.fingerprints, corpus.listing.fingerprints if corpus and corpus.listing else ())

    @cached
    def root(self) -> str | None:
        """Where the folder is now that the plans' names are seen from."""
        if self._whole and self.is_unchanged:
            return root_of(self._whole)
        if not self._at_hand:
            return self._record.root
        old = [(entry.name, entry.size) for entry in self.entries()]
        return find_root(old, {label: file.size for label, (file, _) in self._at_hand.items()}, self._record.root)

    def file_changes(self) -> FileChanges:
        assert self._whole and self._whole.listing and self.root is not None
        listing, entries = self._whole.listing, self.entries()
        new = {file.label: (file, format) for file, format in zip(listing.files, listing.formats, strict=True)}
        if len(new) < len(listing.files):
            raise StateError(
                f"The files of {self._record.name} have changed, and some of its URLs differ only after their '?', so "
                "old files cannot be told from new ones. Restore the list, and add new URLs as another Source."
            )
        removed, gone = [], self.gone(self._record.groups)
        for entry in (entry for entry in entries if entry.part not in self._record.removed and entry.size):
            label = label_in(self.root, entry.name)
            if label in new and entry.part not in gone and new[label][1] == entry.format:
                del new[label]
            else:
                removed.append(entry)
        seen = {label_in(self.root, entry.name) for entry in entries if entry.size}
        added = [pair for label, pair in new.items() if pair[0].size and label not in seen]
        return FileChanges(removed, added, [pair for label, pair in new.items() if pair[0].size and label in seen])

    def processor(self, record: SourceRecord) -> Processor[Any] | None:
        """The one that the source had under this record. Equal options give the very same one."""
        saved, facts = record.processor, record.facts
        if self.listed and describe_processor(self.listed) == (saved, facts):
            return self.listed.processor
        if (key := json.dumps([saved, facts], sort_keys=True)) not in self._processors:
            given = processor_of(saved)
            if saved and self.listed and isinstance(function := self.listed.processor_options, Function):
                given = replace(function, too_long=saved.get("too_long"))
            self._processors[key] = self._request.processor_for(given, facts.get("date"))
        return self._processors[key]

    @cached
    def options(self) -> ReadOptions:
        if self.listed:
            return self.listed.options
        options = self._request.options_for(self.source, self._record.options.text, self.processor(self._record))
        side = self._request.side
        return replace(options, side=side and replace(side, portion=self._record.portion))

    @cached
    def source(self) -> Source:
        return (
            self.listed.source if self.listed else Source(None, on_error="skip-file", **source_arguments(self._record))
        )

    @cached
    def _whole(self) -> Corpus | None:
        if not self.listed:
            return None
        corpus, data, revision = self.listed.found, self.source.data, self._record.revision
        # A Hub dataset returns to the commit that the run has, unless the user chose one.
        if corpus and not (
            isinstance(data, HubDataset) and not data.revision and revision not in (None, corpus.revision)
        ):
            return corpus
        try:
            found = open_corpus(self.source, self.options, self._request.order.buffer_bytes, revision)
            return found if found.identity else None  # a function is only called for its identity
        except DataError:
            if corpus:
                raise
            return None

    @cached
    def _at_hand(self) -> dict[str, tuple[File, str | None]]:
        listing = self._whole.listing if self._whole else None
        if listing is None:
            return {}
        excluded = [(file, None) for file in listing.left_out]
        return {
            file.label: (file, format)
            for file, format in [*excluded, *zip(listing.files, listing.formats, strict=True)]
        }

    def _plan(self, group: GroupRecord) -> FilePlan:
        assert group.plan is not None
        if group.plan not in self._plans:
            self._plans[group.plan] = unpack_plan(group.plan)
        return self._plans[group.plan]

    def entries(self) -> list[Entry]:
        groups = [group for group in self._record.groups if group.plan]
        return [Entry(*row) for group in groups for row in zip(group.parts, *self._plan(group)[:3], strict=True)]

    def _open(self, group: GroupRecord) -> Corpus | None:
        if self.is_unchanged and self._record.groups[0].plan in (None, group.plan):
            return self._whole
        if group.plan is None:
            return None
        plan = self._plan(group)
        if not self.listed and self._record.needs_function:
            return None
        files = [self._find(label_in(self.root or "", name), size) for name, size in zip(*plan[:2], strict=True)]
        # A file that has left the source may have done so because it cannot be read.
        listed = {file for file, format in self._at_hand.values() if format}
        fingerprints = fingerprints_of(files, self.source.sequential, listed.__contains__)
        for part in edited(group.fingerprints, fingerprints, len(files)):
            files[part] = File(Missing(), files[part].label, files[part].size)
        return FileCorpus(self.source, self.options, Listing(files, plan.formats, fingerprints=fingerprints), plan)

    def _find(self, label: str, size: int) -> File:
        if label in self._at_hand and self._at_hand[label][0].size == size:
            return self._at_hand[label][0]
        with suppress(DataError):
            origin, files = Disk(label).find() if os.path.isabs(label) else ("", [])
            if origin == "file" and files[0].size == size:
                return files[0]
        return File(Missing(), label, size)
