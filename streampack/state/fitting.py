"""Fitting a saved run to a dataset: it goes on as it was, or with a new phase, or not at all."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from ..errors import StateError, warn_once
from ..sources.corpus import Corpus
from ..sources.files import FileCorpus
from ..sources.names import name_in
from ..stream.ids import MOST_LATER_PARTS
from ..stream.request import ListedSource, Request
from ..stream.rules import RULES
from .changes import Change, changed_mixture, changed_options, changed_settings, check_allowed, listed_names
from .describing import describe_group, describe_settings, describe_source, idle_names, root_of
from .finding import SourceFinder
from .matching import match_sources
from .records import GroupRecord, PhaseRecord, SavedState, SourceRecord
from .run import ResumedRun, Run


def fit(request: Request, saved: SavedState, allowed: Collection[str]) -> Run:
    """Raises StateError if the dataset differs from the state's in a way that is not allowed."""
    fitting = _Fitting(request, saved)
    check_allowed(fitting.changes, allowed)
    phases, new = fitting.phases, fitting.new_phase
    if fitting.changes or fitting.has_lost_files():
        _check_own_lanes(saved)
        for change in fitting.changes:
            warn_once(f"the run changes after {saved.slot:,} blocks of pass {saved.pass_number}: {change.text}.")
        new = replace(new, gone=fitting.gone()) if saved.slot else new
        phases = (*phases, new) if saved.slot else (new,)
    else:  # names and folders may still have changed
        old = phases[-1]
        sources = (replace(now, epochs_read=was.epochs_read) for was, now in zip(old.sources, new.sources, strict=True))
        phases = (*phases[:-1], replace(old, sources=tuple(sources), idle=new.idle))
    return ResumedRun(request, replace(saved.run, phases=phases), fitting.finders)


class _Fitting:
    """Works out the phase that the dataset asks for, and how it differs from the state's last."""

    def __init__(self, request: Request, saved: SavedState) -> None:
        self._request, self._saved, self._rules = request, saved, RULES[saved.run.rules]
        self._old = old = saved.run.phases[-1]
        self._next_part = max(group.parts.stop for source in old.sources for group in source.groups)
        self.changes = list(changed_settings(request, old.settings))
        matches = match_sources(old.sources, request.sources)
        self.finders = [SourceFinder(request, self._rules, *pair) for pair in zip(matches, old.sources, strict=True)]
        sources = [self._carry_on(*pair) for pair in zip(old.sources, self.finders, strict=True)]
        taken = {listed.index for listed in matches if listed}
        sources += [self._add(listed) for listed in request.sources if listed.corpus and listed.index not in taken]
        settings, idle = describe_settings(request), idle_names(request)
        self.new_phase = PhaseRecord(settings, tuple(_named_apart(sources)), request.thresholds, saved.slot, idle=idle)
        self.changes += changed_mixture(old, self.new_phase)
        if self._next_part - saved.run.first_parts > MOST_LATER_PARTS:
            self.changes.append(Change(f"more than {MOST_LATER_PARTS:,} files were added"))

    @property
    def phases(self) -> tuple[PhaseRecord, ...]:
        """The state's, with the plans that a state of format 1 lacks."""

        def with_plans(phase: PhaseRecord) -> PhaseRecord:
            pairs = zip(phase.sources, self.new_phase.sources, strict=False)
            return replace(
                phase, sources=tuple(replace(old, groups=new.groups[: len(old.groups)]) for old, new in pairs)
            )

        return tuple(map(with_plans, self._saved.run.phases))

    def gone(self) -> frozenset[int]:
        """The parts that the pass has read from so far, and that can no longer be read."""
        phases, gone = self._saved.run.phases, set[int]()
        for number, (source, finder) in enumerate(zip(self._old.sources, self.finders, strict=False)):
            if any(number < len(phase.sources) and phase.sources[number].is_active for phase in phases):
                gone |= finder.gone(source.groups)
        return frozenset(gone)

    def has_lost_files(self) -> bool:
        """Whether files that left the run at its last change have been deleted while a lane still needs them."""
        last = len(self._saved.run.phases) - 1
        waiting = {mark.lane for mark in self._saved.bookmarks if mark.phase < last}
        waiting -= {mark.lane for mark in self._saved.bookmarks if mark.phase == last and not mark.needs_handover}
        return bool(waiting and self.gone() - self._old.gone)

    def _carry_on(self, old: SourceRecord, finder: SourceFinder) -> SourceRecord:
        listed, pass_number = finder.listed, self._saved.pass_number
        counted_pass, epochs = old.epochs_read
        epochs += (pass_number - counted_pass) * (self._old.settings.epochs or old.most_epochs or 0) * old.is_active
        old = replace(old, epochs_read=(pass_number, max(0, min(epochs, old.most_epochs or epochs))))
        if not (listed and listed.corpus and (whole := finder.whole())):
            return replace(
                old, name=listed.name if listed else old.name, weights=(0.0,) * len(self._request.thresholds)
            )
        of = f" of {listed.name}" if len(self._request.sources) > 1 else ""
        new = describe_source(listed, whole, groups=old.groups, root=finder.root)
        new = replace(new, epochs_read=old.epochs_read, removed=old.removed, replacing=old.replacing)
        self.changes += changed_options(old, new, of, "text" in (whole.listing.formats if whole.listing else ()))
        if finder.is_unchanged and not old.groups[0].plan:
            group = describe_group(whole, finder.root, old.groups[0].parts.start)
            finder.adopt(group, whole)
            return replace(new, groups=(group,))
        return new if finder.is_unchanged else self._with_new_files(old, new, finder, whole, of)

    def _with_new_files(
        self, old: SourceRecord, new: SourceRecord, finder: SourceFinder, whole: Corpus, of: str
    ) -> SourceRecord:
        facts = [
            f"was {old.files}, is {new.files}" if old.files != new.files else "their names, order or sizes, or the rows"
        ]
        facts += [f"revision was {old.revision}, is {new.revision}"] * (old.revision != new.revision)
        if not (whole.listing and old.groups[0].plan):
            remedy = (
                "This state is of format 1, which has no list of the files. Resume once with the files as they were, "
                "and save: that state can take the change. Source(on_error='skip-file') gets past a damaged file."
                if whole.listing and old.files.endswith("bytes")
                else "Only files can be told apart as old and new. Restore the rows, and add others as a new Source."
            )
            self.changes.append(Change(f"files{of} ({'; '.join(facts)})", remedy=remedy))
            return new
        found, root = finder.file_changes(), finder.root or ""
        added, removed = (
            {name_in(root, file.label) for file in found.added.files},
            {entry.name for entry in found.removed},
        )
        again = {name_in(root, found.added.files[index].label) for index in found.replacing}
        if not (added or removed):
            return new
        facts = (
            facts[old.files == new.files :]
            + listed_names("added", added - again)
            + listed_names("removed", removed - again)
        )
        facts += listed_names("read again from the start, so that rows may repeat:", again)
        self.changes.append(Change(f"files{of} ({'; '.join(facts)})", ("files",)))
        new = replace(new, removed=old.removed | {entry.part for entry in found.removed})
        if not added:
            return new
        corpus = FileCorpus(whole.source, whole.options, found.added, self._request.order.buffer_bytes)
        group = self._plan(finder, corpus, root)
        return replace(
            new, groups=(*old.groups, group), replacing=old.replacing | {group.parts[at] for at in found.replacing}
        )

    def _add(self, listed: ListedSource) -> SourceRecord:
        assert listed.corpus is not None
        record = describe_source(listed, listed.corpus, groups=(), root=root_of(listed.corpus))
        self.finders.append(finder := SourceFinder(self._request, self._rules, listed, record))
        group = self._plan(finder, finder.whole() or listed.corpus, record.root)
        return replace(record, groups=(group,), epochs_read=(self._saved.pass_number, 0))

    def _plan(self, finder: SourceFinder, corpus: Corpus, root: str | None) -> GroupRecord:
        group = describe_group(corpus, root, self._next_part)
        self._next_part = group.parts.stop
        finder.adopt(group, corpus)
        return group


def _named_apart(sources: list[SourceRecord]) -> Iterator[SourceRecord]:
    """A removed source gives up its name if another has taken it, as happens when the user gives no names."""
    taken = {source.name for source in sources if source.is_active}
    for number, source in enumerate(sources):
        yield (
            replace(source, name=f"{source.name}#{number}") if source.name in taken and not source.is_active else source
        )


def _check_own_lanes(saved: SavedState) -> None:
    if saved.worker and saved.slot and (saved.lanes or 0) % saved.worker[1]:
        raise StateError(
            f"This run's {saved.worker[1]} DataLoader workers share its {saved.lanes} lanes, and each stands at "
            "another place in them, so they cannot change at one slot. Resume without the change. A run that is to "
            "change needs a PackedLoader, or a number of lanes that is a multiple of its workers over all ranks."
        )
