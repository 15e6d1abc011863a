"""What differs between a saved run and the dataset that is to go on with it."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from math import fsum, isclose
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from ..blocks.backlog import rows_before
from ..blocks.spec import EpochCount
from ..config import ListedSource, Request
from ..corpus.corpus import Corpus
from ..corpus.discovery import Listing
from ..corpus.exclusion import EXCLUDED
from ..corpus.files import FileCorpus
from ..corpus.names import label_in, name_in
from ..errors import StateError, warn_once
from ..formats.filters import MOST_SAVED, Saved, are_apart, describe, saved_form
from ..formats.options import Side
from ..order.bookmarks import Cursor
from ..storage.base import File
from ..storage.fingerprints import fingerprints_of
from ..tokenization.processors import FillInMiddle
from .records import FUNCTION, GroupRecord, SavedState, Settings, SourceRecord, SpecRecord, plain
from .relocate_files import FileChanges, SourceFinder
from .run import stages_for
from .snapshot import (
    describe_group,
    describe_settings,
    describe_source,
    root_of,
    separators_of,
    unpack_plan,
    with_date_of,
)

KINDS = ("weights", "sources", "files", "block_size", "packing", "epochs", "objective", "added_tokens", "filters")
_MOST_NAMES = 5
_RESUME_ONCE = "This state is of format 1, which has no list of the files. Resume once with the files as they were"

FileKey = tuple[str, int, str]  # a file's label and size, and the column that is read from it


class Change(NamedTuple):
    """One difference, in words."""

    text: str
    kinds: tuple[str, ...] = ()  # any of these in `allow_changes` permits it; with none, nothing does
    remedy: str = ""


def check_allowed(changes: list[Change], allowed: Collection[str]) -> None:
    refused = [change for change in changes if not set(change.kinds) & set(allowed)]
    if not refused:
        return
    if fixed := [change for change in refused if not change.kinds]:
        remedies = dict.fromkeys(
            change.remedy or "Restore that, or start a new run without the state." for change in fixed
        )
        remedy = f"A run cannot change {'that' if fixed == refused else 'all of that'}. {' '.join(remedies)}"
    else:
        needed = [kind for kind in KINDS if kind in {*allowed, *(change.kinds[0] for change in refused)}]
        remedy = (
            f"If you meant that, pass allow_changes={needed} to the PackedDataset, and the run goes on from this "
            "position with the change. Otherwise, restore it."
        )
    raise StateError(
        f"This state belongs to another stream. What changed: {'; '.join(c.text for c in refused)}. {remedy}"
    )


def changed_settings(request: Request, old: Settings) -> Iterator[Change]:
    new = describe_settings(request)
    if old.tokenizer != new.tokenizer and old.base_tokenizer == new.base_tokenizer:
        yield Change("the tokenizer's added tokens", ("added_tokens",))
    elif old.tokenizer != new.tokenizer:
        remedy = (
            "If only its added tokens differ, resume once with the old one, and save: that state can take the change."
        )
        yield Change("the tokenizer", remedy=f"Restore the tokenizer. {remedy}" * (old.base_tokenizer is None))
    for name in ("block_size", "packing", "epochs", "objective", "shuffle", "seed", "buffer_bytes"):
        if (was := getattr(old, name)) != (now := getattr(new, name)):
            yield Change(f"{name} (was {was!r}, is {now!r})", (name,) if name in KINDS and name != "objective" else ())
    if not _is_same_side(old.side, new.side):
        yield Change(f"the split (was {_side(old.side)}, is {_side(new.side)})")
    if old.objective != new.objective:
        return
    for name, now in new.objective_options.items():
        if (was := old.objective_options.get(name, plain(getattr(type(request.objective), name)))) != now:
            kinds = () if FUNCTION in (was, now) else ("objective",)
            yield Change(f"the objective's {name} (was {was!r}, is {now!r})", kinds)
    # Another packing may need other separators, so compare those that the old one would get now.
    if (separators := separators_of(stages_for(request, old)[1].packer.special)) != old.separators:
        remedy = "Those are the ids before and after a document. Pass the bos= and separator= that the run began with."
        yield Change(f"separators (were {list(old.separators)}, are {list(separators)})", remedy=remedy)


def changed_options(old: SourceRecord, new: SourceRecord, of: str, corpus: Corpus) -> Iterator[Change]:
    """A cursor counts rows, so nothing may change that decides what the rows are."""
    # The last three choose files, which are compared apart. But they also choose the members of an archive.
    ignored = ("sample_by",) * (not corpus.may_hold_text_files) + ("format", "split", "exclude") * (
        not corpus.may_hold_archives
    )
    if old.options.filters != new.options.filters:
        filters = describe(old.options.filters), describe(new.options.filters)
        yield Change("filters{} (were {}; are {})".format(of, *filters), ("filters",))
    for name, was in asdict(old.options).items():
        if was != (now := getattr(new.options, name)) and name not in (*ignored, "filters"):
            remedy = f"Pass Source(..., sample_by={was!r}), whose default depends on the packing."
            yield Change(f"{name}{of} (was {was!r}, is {now!r})", remedy=remedy * (name == "sample_by"))
    was, now = old.processor, new.processor
    if was and now and was["name"] == now["name"]:  # an option that the state leaves open may have any value
        was = now | was
    if was != now:
        # The window in use is built once more as it was, so its rows must be of the same kind as now.
        kinds = {(each or {}).get("name", FillInMiddle.name) for each in (was, now)}
        yield Change(f"the processor{of} (was {_named(was)}, is {_named(now)})", ("objective",) * (len(kinds) == 1))
    elif old.facts != new.facts:
        yield Change(f"the tokenizer's chat template{of}")
    if old.parses != new.parses:
        was, now = ("parse" if each.parses else "text" for each in (old, new))
        yield Change(f"special_tokens{of} (was {was!r}, is {now!r})", ("objective",))
    if old.most_epochs != new.most_epochs:
        yield Change(f"epochs of {new.name} (was {old.most_epochs}, is {new.most_epochs})", ("epochs",))


def changed_mixture(old: SpecRecord, new: SpecRecord) -> Iterator[Change]:
    """Adding or removing a source moves the others' shares too, so those are compared among themselves."""
    kept = []
    for number, source in enumerate(new.sources):
        was_active = old.reads(number)
        if was_active and source.is_active:
            kept.append(number)
        elif was_active:
            is_paused = source.name in new.idle
            text = f"the source {old.sources[number].name} was {'paused' if is_paused else 'removed'}"
            yield Change(text, ("weights", "sources") if is_paused else ("sources",))
        elif source.is_active:
            what = "brought back" if number < len(old.sources) else "added"
            text = f"the source {source.name} was {what}, with the weight {_schedule(new, number)}"
            yield Change(text, ("weights", "sources") if source.name in old.idle else ("sources",))
    is_same_mixture = (
        len(kept) == sum(source.is_active for source in old.sources) == sum(s.is_active for s in new.sources)
    )
    for tokens in {*old.thresholds, *new.thresholds} if kept else ():
        was, now = (_shares(spec, kept, tokens) for spec in (old, new))
        if was != now if is_same_mixture else not all(map(isclose, was, now)):
            before, after = (
                ", ".join(f"{new.sources[at].name} {_schedule(spec, at)}" for at in kept) for spec in (old, new)
            )
            yield Change(f"the weights (were {before}; are {after})", ("weights",))
            return


def listed_names(verb: str, names: Iterable[str]) -> list[str]:
    """Such as "added a, b and 7 more", or nothing."""
    found = sorted(names)
    more = f" and {len(found) - _MOST_NAMES:,} more" if len(found) > _MOST_NAMES else ""
    return [f"{verb} {', '.join(found[:_MOST_NAMES])}{more}"] if found else []


def _is_same_side(old: Side | None, new: Side | None) -> bool:
    return old.is_held_out == new.is_held_out and old.is_like(new) if old and new else old is new


def _side(side: Side | None) -> str:
    return f"the {'held-out' if side.is_held_out else 'training'} side of {side.describe()}" if side else "none"


def _named(processor: dict[str, Any] | None) -> str:
    options = ", ".join(
        f"{name}={value!r:.40}" for name, value in (processor or {}).items() if name != "name" and value is not None
    )
    return f"{processor['name']}({options})" if processor else "plain text"


def _shares(spec: SpecRecord, numbers: list[int], tokens: int) -> list[float]:
    step = sum(threshold <= tokens for threshold in spec.thresholds) - 1
    weights = [spec.sources[number].weights[step] for number in numbers]
    return [weight / (fsum(weights) or 1) for weight in weights]


def _schedule(spec: SpecRecord, number: int) -> str:
    weights = [f"{weight:.4g}" for weight in spec.sources[number].weights]
    steps = (f"{tokens:_}: {weight}" for tokens, weight in zip(spec.thresholds, weights, strict=True))
    return weights[0] if len(weights) == 1 else f"{{{', '.join(steps)}}}"


def match_sources(records: Sequence[SourceRecord], listed: Sequence[ListedSource]) -> list[ListedSource | None]:
    """For each of the run's sources, the one in the user's list, if it is there.

    Sources go by their names. But one is also recognised by its files, since taking it for a new source would repeat
    it. That covers a source that gets a name, and those without names, whose numbers shift when one is removed.
    """
    matches: list[ListedSource | None] = [None] * len(records)
    free = list(listed)
    tests: list[Callable[[SourceRecord, ListedSource], bool]] = [  # the surest first
        lambda record, source: record.name == source.source.name and _is_in_place(record, source),
        lambda record, source: record.name == source.name and _is_same(record, source),
        lambda record, source: record.name == source.source.name and source.corpus is None,
        _is_same,
        lambda record, source: record.name == source.name and _is_in_place(record, source),
        _is_in_place,
        lambda record, source: record.name == source.name and _has_same_rows(record, source),
        lambda record, source: _has_same_rows(record, source) and not os.path.isdir(record.root or ""),
        lambda record, source: record.name == source.source.name,
        lambda record, source: not known_files(record).isdisjoint(listed_files(source.corpus)),
        lambda record, source: record.name == source.name,
    ]
    for test in tests:
        for number, record in enumerate(records):
            # Under another filter the same files hold other rows, so then only the name can tell.
            likely = (one for one in free if one.name == record.name or record.options.filters == _filters_of(one))
            if matches[number] is None and (found := next((one for one in likely if test(record, one)), None)):
                matches[number] = found
                free = [one for one in free if one is not found]
    return matches


def known_files(record: SourceRecord, parts: Callable[[int], bool] = lambda part: True) -> set[FileKey]:
    """The files that a source of the run has had, where they were last seen."""
    plans = [(group.parts, unpack_plan(group.plan)) for group in record.groups if group.plan]
    rows = (row for numbers, plan in plans for row in zip(numbers, plan.names, plan.sizes, strict=True))
    return {
        (label_in(record.root or "", name), size, record.options.text)
        for part, name, size in rows
        if size and parts(part)
    }


def listed_files(corpus: Corpus | None) -> set[FileKey]:
    if not (corpus and corpus.listing):
        return set()
    return {(file.label, file.size, plain(corpus.options.given_text)) for file in corpus.listing.files}


def _has_same_rows(record: SourceRecord, source: ListedSource) -> bool:
    is_same_text = plain(source.options.given_text) == record.options.text
    return source.corpus is not None and is_same_text and source.corpus.identity == (record.digest, record.files)


def _is_in_place(record: SourceRecord, source: ListedSource) -> bool:
    return source.corpus is not None and _has_same_rows(record, source) and root_of(source.corpus) == record.root


def _is_same(record: SourceRecord, source: ListedSource) -> bool:
    return record.options.filters == _filters_of(source) and _is_in_place(record, source)


def _filters_of(source: ListedSource) -> Saved | None:
    return saved_form(source.options.filter)


class SourceDiff:
    """Makes a record and a finder for each source, and notes how they differ from those of the state's last spec."""

    def __init__(
        self,
        request: Request,
        saved: SavedState,
        excused: Collection[str],
        is_upgrade: bool,
        known: Sequence[SourceFinder] = (),
    ) -> None:
        """The files of the sources in `excused` may differ without that being a change. A running job has `known`."""
        self._request, self._saved, self._excused, self._is_upgrade = request, saved, excused, is_upgrade
        self._old = old = saved.run.specs[-1]
        self._joining: list[tuple[set[FileKey], Saved | None]] = []  # with their filters
        self.parts = max(group.parts.stop for source in old.sources for group in source.groups)
        self.changes: list[Change] = []
        self.has_other_files = False
        self.settled: set[str] = set()  # as in `Run`
        matches = match_sources(old.sources, request.sources)
        self.finders = [SourceFinder(request, *pair) for pair in zip(matches, old.sources, strict=True)]
        for finder, earlier in zip(self.finders, known, strict=False):
            finder.take_over(earlier)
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
        groups = tuple(replace(group, fingerprints=finder.fingerprints(group)) for group in groups)
        of = f" of {listed.name}" if len(self._request.sources) > 1 else ""
        new = replace(describe_source(listed, whole, groups, finder.root), removed=old.removed)
        new = with_date_of(old, new)
        if old.is_active and finder.is_unchanged and (self._saved.slot or any(self._saved.history.tokens)):
            self.settled.add(listed.name)
        self.changes += changed_options(old, new, of, whole)
        if old.is_active and self._saved.slot and finder.lacks_a_list():
            remedy = (
                "The state has only a digest of the old list, and the text that was read ahead cannot be found without "
                "it. Pass the old filters too, as Source(..., earlier_filters=...), with allow_changes='filters'."
            )
            self.changes.append(Change(f"a list of more than {MOST_SAVED:,} values in the filters{of}", remedy=remedy))
        return new if finder.is_unchanged else self._with_new_files(number, new, whole, of)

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
        self.has_other_files = True
        added, again = ({name_in(root, file.label) for file, _ in files} for files in (found.added, found.replacing))
        facts += listed_names("added", added) + listed_names("removed", {one.name for one in found.removed} - again)
        sizes = {(entry.size, entry.format) for entry in found.removed}
        renamed = {name_in(root, file.label) for file, format in found.added if (file.size, format) in sizes}
        facts += listed_names("as large as a removed file, so rows repeat if it was only renamed:", renamed)
        facts += listed_names("edited or put back, and so read again from the start, which may repeat rows:", again)
        if self._is_by_new_rules(found, whole.listing, old, new, root):
            warn_once(f"this release chooses other files{of} than the one that saved the state: {'; '.join(facts)}.")
        elif new.name not in self._excused:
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

    def _is_by_new_rules(
        self, found: FileChanges, now: Listing, old: SourceRecord, new: SourceRecord, root: str
    ) -> bool:
        """Whether the files are as they were, and only another release makes another choice among them."""
        if not self._is_upgrade or found.replacing or old.options.split != new.options.split:
            return False
        left_out = {(file.label, file.size) for file, reason in now.left_out.items() if reason != EXCLUDED}
        return all(file in now.unsplit for file, _ in found.added) and all(
            (label_in(root, entry.name), entry.size) in left_out for entry in found.removed
        )

    def _add(self, listed: ListedSource) -> SourceRecord:
        assert listed.corpus is not None
        record = describe_source(listed, listed.corpus, groups=(), root=root_of(listed.corpus))
        self.finders.append(finder := SourceFinder(self._request, listed, record))
        return replace(record, groups=(self._join(finder, finder.whole() or listed.corpus, record.root),))

    def _corpus_of(self, whole: Corpus, files: Sequence[tuple[File, str]]) -> Corpus:
        listing = Listing([file for file, _ in files], [format for _, format in files])
        listing = listing._replace(fingerprints=fingerprints_of(listing.files, whole.source.sequential))
        return FileCorpus(whole.source, whole.options, listing, self._request.order.buffer_bytes)

    def _join(self, finder: SourceFinder, corpus: Corpus, root: str | None) -> GroupRecord:
        """A new group. If it has files that left another source at an earlier change, their rows may repeat."""
        group = describe_group(self._request, corpus, root, self.parts)
        self.parts = group.parts.stop
        finder.adopt(group, corpus)
        files, saved = listed_files(corpus), saved_form(corpus.options.filter)
        self._joining += [(files, saved)] * bool(files)
        left = (_files_left(None, old) for old in self._old.sources if not are_apart(old.options.filters, saved))
        repeats = 0, int(bool(self._saved.slot) and not all(map(files.isdisjoint, left)))
        return replace(group, count=EpochCount(self._saved.pass_number), repeats=repeats)

    def _epochs_under_way(self, number: int, most_epochs: int | None) -> tuple[int, int]:
        """From the first epoch of a source that some lane is still in, to the last that any has begun."""
        if not self._saved.slot:
            return 0, 0
        source, epochs = self._old.sources[number], dict[int, list[int]]()
        kept = {at for at, group in enumerate(source.groups) if not source.removed.issuperset(group.parts)}
        for mark in sorted(self._saved.bookmarks, key=lambda mark: mark.window):
            cursor = mark.cursors[number] if number < len(mark.cursors) else Cursor()
            unbegun = [group.repeats[0] for group in source.groups[len(cursor.groups) :]]
            places = [*enumerate([*(at.epoch for at in cursor.groups), *unbegun])]
            places += [(row.origin.group, row.origin.epoch) for row in rows_before(cursor)]
            epochs[mark.lane] = [epoch for at, epoch in places if at in kept]
        by_lane = [epochs.get(lane) or [0] for lane in range(self._saved.lanes or 1)]
        # If the source has finished, the last epoch counts as under way, or the file's new rows would never be read.
        lasts = [limit - 1 for limit in (self._request.order.epochs, most_epochs) if limit]
        return min([*map(min, by_lane), *lasts]), max(map(max, by_lane)) + 1

    def _refuse_moves(self) -> None:
        """Each source keeps its own place, so a file that moves to another would be read again from its start."""
        for old, new in zip(self._old.sources, self.sources, strict=False):
            left = _files_left(old, new)
            taken = (left & files for files, saved in self._joining if not are_apart(old.options.filters, saved))
            if moved := {label for label, _, _ in set[FileKey]().union(*taken) - _files_read(new)}:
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


def _files_read(record: SourceRecord) -> set[FileKey]:
    """An edited file is among these, and also among those that have left."""
    return known_files(record, lambda part: part not in record.removed) if record.is_active else set()


def _lacks_plan(record: SourceRecord) -> bool:
    """Whether it is a source of files from a state of format 1."""
    return record.groups[0].plan is None and record.files.endswith("bytes")
