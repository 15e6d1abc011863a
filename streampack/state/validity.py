"""Whether a state's records make sense. A checksum shows damage, but anyone who edits a state can renew it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from .._util import limits
from ..blocks.backlog import rows_before, rows_of
from ..blocks.packing.documents import TO_THE_END
from ..blocks.packing.packers import PACKERS
from ..errors import StateError, StreamPackError
from ..formats.kinds import FORMATS
from ..formats.reader import WHOLE, Segment
from ..order.bookmarks import Cursor
from .records import GroupRecord, SavedState, SourceRecord, SpecRecord
from .snapshot import unpack_plan

_LARGEST = 1 << 56  # of any count, so that sums of them fit into NumPy's integers


@contextmanager
def parsing() -> Iterator[None]:
    """For code that reads nothing but a state, so that whatever goes wrong in it is the state's fault."""
    try:
        yield
    except (StreamPackError, MemoryError):
        raise
    except Exception as error:
        raise StateError(
            f"This state is corrupt, though it matches its checksum ({error!s:.200}). Use an earlier checkpoint."
        ) from error


def check(saved: SavedState) -> None:
    """Raises if a value has the wrong type or range, or refers to what is not there."""
    saved = msgspec.convert(msgspec.to_builtins(saved), SavedState)
    run, history, lanes = saved.run, saved.history, saved.lanes
    _counts("position", saved.slot, saved.tokens_before, saved.worker, history.tokens, history.gaps)
    _require("pass", saved.pass_number >= 0)
    _require("lanes", not (saved.slot or saved.bookmarks) if lanes is None else 0 < lanes <= limits.LANES)
    _require("worker", not saved.worker or saved.worker[0] < saved.worker[1])
    _counts("parts", run.first_parts, run.foreign_slots, run.unspread_slots, run.folds)
    _require("changes", len(run.specs) > len(run.folds) and _ascends(spec.first_slot for spec in run.specs))
    _require("changes", _ascends(len(spec.sources) for spec in run.specs))
    _require("changes", all(0 < one.phases <= limits.ITEMS and one.block_size for fold in run.folds for one in fold))
    for spec in run.specs:
        _check_spec(spec)
    sources = run.specs[-1].sources
    for source in sources:
        for group in source.groups:
            if group.plan is not None:
                _check_plan(group, source.root)
    if live := run.live:
        steps = [step for schedule in (*live.weights.values(), *live.scripts_weights.values()) for step in schedule]
        _require("weights", live.weights.keys() == live.scripts_weights.keys())
        _require("weights", all(tokens >= 0 and 0 <= weight <= limits.WEIGHT for tokens, weight in steps))
        _require("block_size", 0 <= (live.block_size or 0) <= limits.BLOCK_TOKENS)
    needed = [0] * sum(stretch.phases for fold in run.folds for stretch in fold)  # the cursors in each phase
    needed += [len(spec.sources) for spec in run.specs[len(run.folds) :] for _ in spec.thresholds]
    phases = len(needed)
    for mark in saved.bookmarks:
        _counts("bookmarks", mark.window, mark.first_block, mark.cursors_block, mark.leftover, mark.blocks)
        _require("bookmarks", 0 <= mark.lane < (lanes or 0) and 0 <= mark.phase < phases)
        _require("bookmarks", saved.slot > mark.lane or not mark.first_block)
        _require("bookmarks", len(mark.before) == len(mark.after) <= len(sources))
        _require("bookmarks", needed[mark.phase] <= len(mark.cursors) <= len(sources))
        leftovers = [number for number, cursor in enumerate(mark.cursors) for _ in rows_of(cursor.leftover)]
        _require("bookmarks", sorted(mark.leftover_sources) == leftovers)
        for cursor, source in zip(mark.cursors, sources, strict=False):
            _check_cursor(cursor, source, phases)


def _check_spec(spec: SpecRecord) -> None:
    settings = spec.settings
    _require("block_size", 0 < settings.block_size <= limits.BLOCK_TOKENS)
    _require("settings", settings.packing in PACKERS and settings.buffer_bytes > 0)
    _require("settings", settings.seed >= 0 and (settings.epochs is None or settings.epochs > 0))
    _require("weights", spec.thresholds[:1] == (0,) and _ascends(spec.thresholds) and spec.first_slot >= 0)
    for step in zip(spec.thresholds, *(source.weights for source in spec.sources), strict=True):
        _require("weights", any(step[1:]) and all(0 <= weight <= 1 for weight in step[1:]))
    for source in spec.sources:
        _require("files", bool(source.groups))
        for group in source.groups:
            _counts("files", group.first_part, group.rotation)
            _require("files", 0 <= group.part_count <= limits.FILES)


def _check_plan(group: GroupRecord, root: str | None) -> None:
    plan = unpack_plan(group.plan or "")
    _require("files", len(plan.names) == len(plan.sizes) == len(plan.formats) == group.part_count)
    _require("files", plan.step > 0 and set(plan.formats) <= FORMATS and max(plan.sizes, default=0) < _LARGEST)
    _require("files", "\0" not in "".join(plan.names) + (root or ""))
    _require("files", all(0 <= part < group.part_count for part in plan.surveyed))
    _counts("files", plan.step, plan.text[:2], list(plan.surveyed.values()))


def _check_cursor(cursor: Cursor, source: SourceRecord, phases: int) -> None:
    for group in cursor.groups:
        places = [replace(one, progress=abs(one.progress)) for one in group.open]
        _counts("cursors", group.epoch, group.opened, places)
    _require("cursors", len(cursor.groups) <= len(source.groups))
    for row in rows_before(cursor):
        (number, epoch, segment), edges = row.origin, row.spans
        msgspec.convert(tuple(segment), Segment)
        _counts("rows", number, epoch, row.ordinal, segment._replace(key=0), edges[::2])
        _require("rows", 0 <= row.phase < phases and segment.low <= segment.high <= WHOLE)
        spans = zip(edges[::2], edges[1::2], strict=True)
        _require("rows", all(end == TO_THE_END or max(1, start) <= end for start, end in spans))
        _require("rows", segment.part < source.groups[number].part_count)


def _counts(what: str, *values: Any) -> None:
    """Each number in these, at any depth, is a count."""
    for value in values:
        if isinstance(value, tuple | list | msgspec.Struct):
            _counts(what, *(astuple(value) if isinstance(value, msgspec.Struct) else value))
        elif isinstance(value, int):
            _require(what, 0 <= value < _LARGEST)


def _ascends(values: Iterable[int]) -> bool:
    return all(before <= after for before, after in pairwise(values))


def _require(what: str, holds: bool) -> None:
    if not holds:
        raise ValueError(f"what it says of its {what} cannot be")
