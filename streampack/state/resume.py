"""Fitting a saved run to a dataset: it goes on as it was, or with a new phase, or not at all."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from ..config import Request
from ..corpus.ids import MOST_LATER_PARTS
from ..errors import StateError, warn_once
from .changes import Change, changed_mixture, changed_settings, changed_split, check_allowed
from .records import PhaseRecord, SavedState, SourceRecord
from .regrouping import Regrouping
from .relocate_files import SourceFinder
from .run import ResumedRun, Run
from .snapshot import describe_settings, idle_names


def fit(request: Request, saved: SavedState, allowed: Collection[str]) -> Run:
    """Raises StateError if the dataset differs from the state's in a way that is not allowed."""
    old = saved.run.phases[-1]
    found = Regrouping(request, saved)
    sources, idle = tuple(_named_apart(found.sources)), idle_names(request)
    new = PhaseRecord(describe_settings(request), sources, request.thresholds, saved.slot, idle=idle)
    changes = [
        *changed_settings(request, old.settings),
        *changed_split(request, old),
        *found.changes,
        *changed_mixture(old, new),
    ]
    if found.parts - saved.run.first_parts > MOST_LATER_PARTS:
        changes.append(Change(f"more than {MOST_LATER_PARTS:,} files were added"))
    check_allowed(changes, allowed)
    for change in changes:
        warn_once(f"the run changes after {saved.slot:,} blocks of pass {saved.pass_number}: {change.text}.")

    phases = tuple(_with_plans(phase, new) for phase in saved.run.phases)
    # It also takes a new phase if files that left at the last change were deleted while a lane still needs them.
    gone = _gone(saved, found.finders) if saved.slot and (changes or _is_in_handover(saved)) else old.gone
    if not changes and gone <= old.gone:  # names and folders may still differ
        phases = (*phases[:-1], replace(old, sources=sources, idle=idle))
    elif saved.slot:
        _check_own_lanes(saved)
        phases = (*phases, replace(new, gone=gone))
    else:
        phases = (new,)
    run = ResumedRun(request, replace(saved.run, phases=phases), found.finders)
    run.has_changed = bool(changes)
    return run


def _with_plans(phase: PhaseRecord, new: PhaseRecord) -> PhaseRecord:
    """With the plans that a state of format 1 lacks."""
    sources = []
    for old, now in zip(phase.sources, new.sources, strict=False):
        pairs = zip(old.groups, now.groups, strict=False)
        sources.append(replace(old, groups=tuple(replace(group, plan=planned.plan) for group, planned in pairs)))
    return replace(phase, sources=tuple(sources))


def _gone(saved: SavedState, finders: list[SourceFinder]) -> frozenset[int]:
    """The parts that the pass has read from so far, and that can no longer be read."""
    phases, gone = saved.run.phases, set[int]()
    for number, source in enumerate(phases[-1].sources):
        if any(phase.reads(number) for phase in phases):
            gone |= finders[number].gone(source.groups)
    return frozenset(gone)


def _is_in_handover(saved: SavedState) -> bool:
    last = len(saved.run.phases) - 1
    past_it = {mark.lane for mark in saved.bookmarks if mark.phase == last and not mark.needs_handover}
    return any(mark.phase < last and mark.lane not in past_it for mark in saved.bookmarks)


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
