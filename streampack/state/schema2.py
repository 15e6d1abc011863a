"""Writing and reading a state of format 2.

It has the very keys of format 1, and its lists hold no dicts. torch.distributed.checkpoint loads into the keys of a
fresh state, so with any other keys it could not load a checkpoint of format 1. `settings` and `sources` describe the
last phase, and all that is new lies in `seal`:

    [checksum, [tokens trained before this pass, the history ...], the rest of the run as JSON, each plan of files ...]

That library may also take each key from another rank, so each entry of `bookmarks` has a checksum of its own. An entry
holds a lane's bookmarks of one phase: [their integers, compressed; the checksum].
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._util.packed_json import pack, unpack
from ..blocks.spec import EpochCount
from ..order.bookmarks import Bookmark, Cursor, GroupCursor, SegmentCursor, Tally
from .records import GroupRecord, History, Jump, PhaseRecord, RunRecord, SavedState, SourceRecord, seal
from .schema1 import SETTING_KEYS, SOURCE_KEYS, read_settings, rows_of

VERSION = 2
_POSITION_KEYS = ("version", "pass", "slot", "lanes", "worker")


class _Written(NamedTuple):
    """The part of a state that is the same at every step."""

    last_phase: str  # `settings` and `sources`, as JSON
    rest: list[str]
    checksum: int


_written: WeakKeyDictionary[RunRecord, _Written] = WeakKeyDictionary()


def is_intact(state: Mapping[str, Any]) -> bool:
    checksum, past, *rest = state["seal"]
    return checksum == _seal(state, past, seal(state["settings"], state["sources"], rest)) and all(
        mark[-1] == seal(state["pass"], state["lanes"], mark[:-1]) for mark in state["bookmarks"]
    )


def write(saved: SavedState) -> dict[str, Any]:
    if (written := _written.get(saved.run)) is None:
        written = _written[saved.run] = _write_run(saved.run)
    state: dict[str, Any] = {
        "version": VERSION,
        "pass": saved.pass_number,
        "slot": saved.slot,
        "lanes": saved.lanes,
        "worker": saved.worker and list(saved.worker),
        **json.loads(written.last_phase),
    }
    past = [
        saved.tokens_before,
        list(saved.history.tokens),
        list(map(list, saved.history.jumps)),
        saved.history.changed_in,
        saved.history.closes_gaps,
    ]
    state["seal"] = [_seal(state, past, written.checksum), past, *written.rest]
    groups = groupby(saved.bookmarks, lambda mark: (mark.lane, mark.phase))
    marks = ([pack(list(map(write_bookmark, group)))] for _, group in groups)
    state["bookmarks"] = [[*mark, seal(saved.pass_number, saved.lanes, mark)] for mark in marks]
    return state


def read(state: Mapping[str, Any]) -> SavedState:
    _, (tokens_before, tokens, jumps, *history), text, *plans = state["seal"]
    run = json.loads(text)
    run["phases"][-1] |= {"settings": state["settings"], "sources": state["sources"]}
    return SavedState(
        RunRecord(run["rules"], run["first_parts"], tuple(_read_phase(phase, plans) for phase in run["phases"])),
        state["lanes"],
        state["pass"],
        tokens_before,
        state["slot"],
        state["worker"] and tuple(state["worker"]),
        tuple(read_bookmark(mark) for entry in state["bookmarks"] for mark in unpack(entry[0])),
        History(tuple(tokens), tuple(Jump(*jump) for jump in jumps), *history),
    )


def _seal(state: Mapping[str, Any], past: list[Any], of_run: int) -> int:
    return seal([state[key] for key in _POSITION_KEYS], past, of_run)


def _write_run(run: RunRecord) -> _Written:
    plans = [group.plan for source in run.phases[-1].sources for group in source.groups if group.plan]
    phases = [_write_phase(phase, plans) for phase in run.phases]
    last = {key: phases[-1].pop(key) for key in ("settings", "sources")}
    text = json.dumps({"rules": run.rules, "first_parts": run.first_parts, "phases": phases}, separators=(",", ":"))
    return _Written(json.dumps(last), [text, *plans], seal(last["settings"], last["sources"], [text, *plans]))


def _write_phase(phase: PhaseRecord, plans: list[str]) -> dict[str, Any]:
    settings = {key: getattr(phase.settings, key) for key in (*SETTING_KEYS, "separators")}
    settings["objective"] = [phase.settings.objective, *phase.settings.objective_options.items()]
    return {
        "settings": settings,
        "sources": {key: [_value(source, key) for source in phase.sources] for key in SOURCE_KEYS},
        "first_slot": phase.first_slot,
        "thresholds": phase.thresholds,
        "gone": _ranges(phase.gone),
        "idle": phase.idle,
        "more": [
            {
                "groups": [_write_group(group, plans) for group in source.groups],
                "root": source.root,
                "most_epochs": source.most_epochs,
                "removed": _ranges(source.removed),
                "options": source.options,
            }
            for source in phase.sources
        ],
    }


def _value(source: SourceRecord, key: str) -> Any:
    """A weight is a number, or a list with one for each stage of a schedule."""
    if key == "weight":
        return source.weights[0] if len(source.weights) == 1 else source.weights
    return getattr(source, key)


def _read_phase(phase: Mapping[str, Any], plans: list[str]) -> PhaseRecord:
    sources = []
    for row, more in zip(rows_of(phase["sources"]), phase["more"], strict=True):
        weight = row.pop("weight")
        record = SourceRecord(
            weights=tuple(weight) if isinstance(weight, list) else (weight,),
            groups=tuple(_read_group(group, plans) for group in more["groups"]),
            root=more["root"],
            most_epochs=more["most_epochs"],
            removed=_members(more["removed"]),
            options=more["options"],
            **row,
        )
        sources.append(record)
    rest = tuple(phase["thresholds"]), phase["first_slot"], _members(phase["gone"]), tuple(phase["idle"])
    return PhaseRecord(read_settings(phase["settings"]), tuple(sources), *rest)


def _write_group(group: GroupRecord, plans: list[str]) -> list[int | None]:
    plan = None if group.plan is None else plans.index(group.plan)
    return [group.parts.start, group.parts.stop, plan, *group.count, group.repeats.start, group.repeats.stop]


def _read_group(values: list[Any], plans: list[str]) -> GroupRecord:
    start, stop, plan, pass_number, epochs, *repeats = values
    return GroupRecord(
        range(start, stop), None if plan is None else plans[plan], EpochCount(pass_number, epochs), range(*repeats)
    )


def _ranges(numbers: Iterable[int]) -> list[list[int]]:
    runs = (list(run) for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]))
    return [[run[0][1], run[-1][1] + 1] for run in runs]


def _members(ranges: list[list[int]]) -> frozenset[int]:
    return frozenset(chain.from_iterable(range(start, stop) for start, stop in ranges))


def write_bookmark(mark: Bookmark) -> list[int]:
    integers = [mark.lane, mark.window, mark.first_block, mark.leftover, mark.checksum, mark.cursors_block, mark.phase]
    integers += [mark.blocks, len(mark.before), len(mark.cursors), *chain(*mark.before, *mark.after)]
    for cursor in mark.cursors:
        integers += [cursor.stage, cursor.tokens, cursor.bytes, len(cursor.groups)]
        for group in cursor.groups:
            integers += [group.epoch, group.opened, group.origin, len(group.open)]
            integers += [number for open in group.open for number in (open.position, open.ordinal, open.progress)]
    return integers


def read_bookmark(integers: Sequence[int]) -> Bookmark:
    lane, window, first_block, leftover, checksum, cursors_block, phase, blocks, tallies, count = integers[:10]
    rest = iter(integers[10:])
    before, after = (tuple(Tally(*islice(rest, 2)) for _ in range(tallies)) for _ in range(2))
    cursors = tuple(_read_cursor(rest) for _ in range(count))
    return Bookmark(lane, window, first_block, leftover, checksum, cursors, cursors_block, phase, before, after, blocks)


def _read_cursor(rest: Iterator[int]) -> Cursor:
    stage, tokens, size, count = islice(rest, 4)
    groups = []
    for _ in range(count):
        epoch, opened, origin, segments = islice(rest, 4)
        groups.append(
            GroupCursor(epoch, opened, tuple(SegmentCursor(*islice(rest, 3)) for _ in range(segments)), origin)
        )
    return Cursor(tuple(groups), stage, tokens, size)
