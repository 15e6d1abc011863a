"""From a state to a position: the run goes on as it was, or with a change, or not at all."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from ..config import Request
from ..corpus.ids import MOST_LATER_PARTS
from ..errors import StateError, logger, warn_once
from ..order.bookmarks import Bookmarks, next_block
from . import migrations
from .codec import digest, read, this_release, with_plans
from .diff import Change, SourceDiff, changed_mixture, changed_settings, check_allowed, match_sources
from .folding import folded
from .live import applied, still_in_force
from .records import LiveValues, SavedState, SourceRecord, SpecRecord
from .relocate_files import SourceFinder
from .run import Position, ResumedRun, Run
from .snapshot import describe_idle, describe_settings, measured_digests

State = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def restore(request: Request, states: State, lanes: int | None, allowed_changes: Collection[str]) -> Position:
    """The position in one state, or in those that all ranks saved at the same step."""
    saved = _read_together(states) if isinstance(states, list | tuple) and states else read(states)
    if None not in (saved.lanes, lanes) and saved.lanes != lanes:
        raise StateError(
            f"This state belongs to another stream. What changed: lanes (was {saved.lanes}, is {lanes}). "
            "Leave lanes= out: the state keeps it."
        )
    request = request.with_balanced(saved.run.balanced)
    saved = replace(saved, run=replace(saved.run, balanced=request.balanced))
    if live := saved.run.live:
        live = still_in_force(live, request, saved.run.specs[-1].sources)
        request, saved = applied(live, request), replace(saved, run=replace(saved.run, live=live))
    return _go_on(request, saved, lanes, allowed_changes)


def changed(position: Position, live: LiveValues) -> Position:
    """What a job with these values would make of a state that was saved at this position."""
    run, where = position.run, (position.pass_number, position.tokens_before, position.slot, position.worker)
    record = replace(run.record, live=live)
    saved = SavedState(record, position.lanes, *where, position.bookmarks, position.history, this_release())
    return _go_on(applied(live, run.request), saved, None, ("weights", "sources", "block_size"), run)


def _go_on(
    request: Request, saved: SavedState, lanes: int | None, allowed: Collection[str], running: Run | None = None
) -> Position:
    request = _with_saved_split(request, saved.run.specs[-1])
    if (
        saved.release != this_release() or _has_other_idle_text(request, saved.run.specs[-1])
    ) and not saved.shares_lanes:
        saved = _upgraded(saved)
    if saved.release in ("0.1", "0.2"):
        saved = migrations.with_todays_tokens(saved, request)
    matches = zip(saved.run.specs[-1].sources, match_sources(saved.run.specs[-1].sources, request.sources), strict=True)
    request = request.with_parsed({listed.name for old, listed in matches if listed and old.parses})
    was, now = saved.run.specs[-1].settings, describe_settings(request)
    if (was.tokenizer, was.stop) != (now.tokenizer, now.stop) and not saved.shares_lanes:
        saved = _upgraded(replace(saved, run=replace(saved.run, foreign_slots=saved.slot)))
    run, tokens_before = _fit(request, saved, allowed, running), saved.tokens_before
    if tokens_before is None and len(saved.run.specs[-1].thresholds) == 1 < len(request.thresholds):
        tokens_before = 0
        warn_once(
            f"the state does not say how many tokens came before pass {saved.pass_number}, so the new weight schedule "
            "counts from the start of that pass."
        )
    history = replace(saved.history, changed_in=saved.pass_number) if run.has_changed else saved.history
    where = saved.pass_number, saved.slot, saved.worker, saved.bookmarks, tokens_before
    return Position(run, saved.lanes or lanes, *where, history)


def _read_together(states: Sequence[Mapping[str, Any]]) -> SavedState:
    found = [(read(state), state) for state in states]
    earliest, state = min(found, key=lambda pair: (pair[0].pass_number, pair[0].slot))
    run = earliest.release, digest(earliest.run)
    for other, _ in found:
        # Without a process group, a rank whose lanes have ended is already in the next pass.
        has_ended = (other.pass_number, other.slot) == (earliest.pass_number + 1, 0)
        if (other.lanes, other.worker) != (earliest.lanes, earliest.worker) or not (
            has_ended or (other.release, digest(other.run)) == run
        ):
            raise StateError("These states are not those of the ranks of one run.")
        if not has_ended and (other.pass_number, other.slot) != (earliest.pass_number, earliest.slot):
            raise StateError("These states were saved at different steps. Save after the same batch on every rank.")
    # A migration chooses among a lane's bookmarks, so it must see all of them at once.
    return read({**state, "bookmarks": [entry for each in states for entry in each["bookmarks"]]})


def _with_saved_split(request: Request, old: SpecRecord) -> Request:
    if not request.side:
        return request
    matches = zip(old.sources, match_sources(old.sources, request.sources), strict=True)
    return request.with_held_out_rows_of(old.settings.side, {new.index: was.portion for was, new in matches if new})


def _has_other_idle_text(request: Request, old: SpecRecord) -> bool:
    """A run has no plan of a source with the weight 0, so it cannot tell which copies that one used to keep out."""
    now, known = measured_digests(request), {*old.idle_digests, *(one.name for one in old.sources if one.is_active)}
    is_new = not known.issuperset(describe_idle(request)["idle_digests"])
    return is_new or any(now.get(name) != digest for name, digest in old.idle_digests.items())


def _upgraded(saved: SavedState) -> SavedState:
    """Let each lane start again from its cursors, in case the window that is in use comes out differently."""
    bookmarks, lanes = Bookmarks(saved.bookmarks), saved.lanes or 1
    for lane in bookmarks.by_lane:
        if mark := bookmarks.before(saved.slot, lane, lanes):
            bookmarks.add(replace(mark, upgraded_at=next_block(saved.slot, lane, lanes)))
    return replace(saved, bookmarks=tuple(bookmarks))


def _fit(request: Request, saved: SavedState, allowed: Collection[str], running: Run | None) -> Run:
    """Raises StateError if the dataset differs from the state's in a way that is not allowed."""
    saved, excused = migrations.leave_first_release(saved, request) if saved.release == "0.1" else (saved, set())
    is_upgrade = saved.release not in (this_release(), "0.1")  # the migration has seen to that one's files
    old, found = (
        saved.run.specs[-1],
        SourceDiff(request, saved, excused, is_upgrade, running.finders if running else ()),
    )
    sources, idle = tuple(_named_apart(found.sources)), describe_idle(request)
    new = SpecRecord(describe_settings(request), sources, request.thresholds, saved.slot, **idle)
    changes = [*changed_settings(request, old.settings), *found.changes, *changed_mixture(old, new)]
    if found.parts - saved.run.first_parts > MOST_LATER_PARTS:
        changes.append(Change(f"more than {MOST_LATER_PARTS:,} files were added"))
    check_allowed(changes, allowed)
    for change in changes:
        log = partial(logger.info, "streampack: %s") if running else warn_once
        log(f"the run changes after {saved.slot:,} blocks of pass {saved.pass_number}: {change.text}.")

    specs, has_changed = (
        tuple(with_plans(spec, new) for spec in saved.run.specs),
        bool(changes or found.has_other_files),
    )
    # It is a change too if files that left at the last one were deleted while a lane still needs them.
    gone = _gone(saved, found.finders) if saved.slot and (has_changed or _lags_behind(saved)) else old.gone
    if not has_changed and gone <= old.gone:  # names and folders may still differ
        settings = replace(old.settings, base_tokenizer=new.settings.base_tokenizer, stop=new.settings.stop)
        specs = (*specs[:-1], replace(old, settings=settings, sources=sources, **idle))
    elif saved.slot:
        _check_own_lanes(saved)
        specs = (*specs, replace(new, gone=gone))
    else:
        specs = (new,)
    run = ResumedRun(request, folded(replace(saved.run, specs=specs), saved.lanes or 1), found.finders, found.settled)
    run.has_changed = has_changed
    if running:
        run.take_over(running)
    # A source that has been read keeps its rows, whatever they are.
    joining = found.finders[len(old.sources) if saved.slot or saved.pass_number else 0 :]
    run.unchecked = [one.listed.corpus for one in joining if one.listed and one.listed.corpus]
    return run


def _gone(saved: SavedState, finders: list[SourceFinder]) -> frozenset[int]:
    """The parts that the pass has read from so far, and that can no longer be read."""
    specs, gone = saved.run.specs, set[int]()
    for number, source in enumerate(specs[-1].sources):
        if any(spec.reads(number) for spec in specs):
            gone |= finders[number].gone(source.groups)
            gone.update(part for group in source.groups if finders[number].lacks_a_list() for part in group.parts)
    return frozenset(gone)


def _lags_behind(saved: SavedState) -> bool:
    """Whether some lane's newest bookmark is from before the last change."""
    first_phase = sum(len(spec.thresholds) for spec in saved.run.specs[len(saved.run.folds) : -1])
    first_phase += sum(stretch.phases for fold in saved.run.folds for stretch in fold)
    return any(marks[-1].phase < first_phase for marks in Bookmarks(saved.bookmarks).by_lane.values())


def _named_apart(sources: list[SourceRecord]) -> Iterator[SourceRecord]:
    """A removed source gives up its name if another has taken it, as happens when the user gives no names."""
    taken = {source.name for source in sources if source.is_active}
    for number, source in enumerate(sources):
        yield (
            replace(source, name=f"{source.name}#{number}") if source.name in taken and not source.is_active else source
        )


def _check_own_lanes(saved: SavedState) -> None:
    if saved.worker and saved.shares_lanes:
        raise StateError(
            f"This run's {saved.worker[1]} DataLoader workers share its {saved.lanes} lanes, and each stands at "
            "another place in them, so they cannot change at one slot. Resume without the change. A run that is to "
            "change needs a PackedLoader, or a number of lanes that is a multiple of its workers over all ranks."
        )
