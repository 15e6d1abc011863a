"""From a position to a state and back."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..config import Request
from ..errors import StateError, warn_once
from . import schema1, schema2
from .position import Position
from .records import RunRecord, SavedState, SourceRecord, seal
from .resume import fit

State = Mapping[str, Any] | Sequence[Mapping[str, Any]]
STATE_FILE = "streampack_state.json"  # in a checkpoint folder
BATCH_FILE = "streampack_batch.json"  # beside it
_SCHEMAS = {schema1.VERSION: schema1, schema2.VERSION: schema2}


def save(position: Position) -> dict[str, Any]:
    where = position.pass_number, position.tokens_before, position.slot, position.worker, position.bookmarks
    return schema2.write(SavedState(position.run.record, position.lanes, *where, position.history))


def digest(run: RunRecord) -> int:
    """Equal on ranks that read the same run, wherever each has its copy of the files."""
    phases = [
        [
            phase.first_slot,
            phase.thresholds,
            sorted(phase.gone),
            vars(phase.settings),
            *map(_shared_by_ranks, phase.sources),
        ]
        for phase in run.phases
    ]
    return seal(run.rules, phases)


def _shared_by_ranks(source: SourceRecord) -> list[Any]:
    groups = [[group.parts.stop, group.count, group.repeats.start] for group in source.groups]
    return list((vars(source) | {"root": None, "groups": groups, "removed": sorted(source.removed)}).values())


def restore(request: Request, states: State, lanes: int | None, allowed_changes: Collection[str]) -> Position:
    """The position in one state, or in those that all ranks saved at the same step."""
    saved = _merge(list(map(read, states if isinstance(states, list | tuple) and states else [states])))
    if None not in (saved.lanes, lanes) and saved.lanes != lanes:
        raise StateError(
            f"This state belongs to another stream. What changed: lanes (was {saved.lanes}, is {lanes}). "
            "Leave lanes= out: the state keeps it."
        )
    run, tokens_before = fit(request, saved, allowed_changes), saved.tokens_before
    if tokens_before is None and len(saved.run.phases[-1].thresholds) == 1 < len(request.thresholds):
        tokens_before = 0
        warn_once(
            f"the state does not say how many tokens came before pass {saved.pass_number}, so the new weight schedule "
            "counts from the start of that pass."
        )
    history = saved.history._replace(changed_in=saved.pass_number) if run.has_changed else saved.history
    where = saved.pass_number, saved.slot, saved.worker, saved.bookmarks, tokens_before
    return Position(run, saved.lanes or lanes, *where, history)


def read(state: Any) -> SavedState:
    if not isinstance(state, Mapping) or type(state.get("version")) is not int:
        raise StateError("This is not a streampack state. Pass what state_dict() returned.")
    if state["version"] > max(_SCHEMAS):
        raise StateError(
            f"This state has format {state['version']}, from a newer streampack; this one reads up to "
            f"{max(_SCHEMAS)}. Upgrade streampack."
        )
    try:
        is_intact = _SCHEMAS[state["version"]].is_intact(state)
    except (LookupError, TypeError, ValueError):
        is_intact = False
    if not is_intact:
        raise StateError("This state is corrupt: it does not match its checksum. Use an earlier checkpoint.")
    saved: SavedState = _SCHEMAS[state["version"]].read(state)
    return saved


def _merge(states: list[SavedState]) -> SavedState:
    earliest = min(states, key=lambda state: (state.pass_number, state.slot))
    run = digest(earliest.run)
    for other in states:
        # Without a process group, a rank whose lanes have ended is already in the next pass.
        has_ended = (other.pass_number, other.slot) == (earliest.pass_number + 1, 0)
        if (other.lanes, other.worker) != (earliest.lanes, earliest.worker) or not (
            has_ended or digest(other.run) == run
        ):
            raise StateError("These states are not those of the ranks of one run.")
        if not has_ended and (other.pass_number, other.slot) != (earliest.pass_number, earliest.slot):
            raise StateError("These states were saved at different steps. Save after the same batch on every rank.")
    return replace(earliest, bookmarks=tuple(bookmark for state in states for bookmark in state.bookmarks))
