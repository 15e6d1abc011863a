"""The blocks of any step of a run, in one process, from a position before or after it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from math import inf

import numpy as np

from .._util.arrays import Array, Columns
from ..blocks.phases import LaneWindows
from ..blocks.rendering import mask_key, render
from ..blocks.spec import StreamSpec
from ..corpus.resources import Resources
from ..errors import StateError, warn_once
from ..order.bookmarks import Bookmarks, LaneId, next_block
from ..order.steps import UNKNOWN, real_slots, slot_after
from ..state.records import Jump
from ..state.run import Position

_MANY_WINDOWS = 20


def blocks_of_step(position: Position, step: int, sizes: Mapping[int, int], extra: str) -> tuple[StreamSpec, Columns]:
    """The real blocks of a step, which is counted from 1, and their stream.

    `sizes` has the blocks of a step over all ranks, from each step on at which that changed.
    """
    if position.worker:
        raise StateError("This is one DataLoader worker's state. Only a PackedLoader's tells the steps of a run.")
    if (lanes := position.lanes) is None:
        raise StateError(
            "This state was saved before the run's first batch, so it does not say how many lanes the run has. Use a "
            "later one, or pass lanes= the number of ranks that the run began with."
        )
    firsts = [first for first in sizes if first <= step]
    size, before = sizes[firsts[-1]], sum((end - first) * sizes[first] for first, end in pairwise([*firsts, step]))
    pass_number, place = _place_of(position, before, size)
    if position.run.spec.foreign_slots and (pass_number, place) < (
        position.pass_number,
        position.run.spec.foreign_slots,
    ):
        raise StateError(
            f"Step {step:,} was made by another release of streampack, whose batches differ from this one's. Use that "
            "release, and a checkpoint that it saved."
        )
    history = position.history
    # The gaps before a step follow from the lengths of the lanes, unless some were kept, or a change has filled some.
    is_mixed = history.closes_gaps and (history.keeps_gaps or (history.gaps and position.run.spec.earlier))
    if pass_number < position.pass_number:
        if pass_number <= position.history.changed_in or len(position.run.spec.thresholds) > 1:
            raise StateError(
                f"Step {step:,} lies in pass {pass_number}, and the run's settings or weights have changed since. "
                "Use a checkpoint from that pass, or from before it."
            )
        position = position.start_of(pass_number)
    while True:
        if len(firsts) > 1 and position.pass_number:
            raise StateError("This run has changed its batch size, so only the steps of its first pass can be found.")
        spec = _phase_at(position.run.spec, place, extra)
        found, lengths = _step_at(spec, position, place, size, history.closes_gaps and spec.is_finite)
        if is_mixed and spec.is_finite and (position.pass_number or len(found) < size or max(found) >= place + size):
            raise StateError(
                f"Step {step:,} lies after the end of a lane. This run was upgraded, changed late in a pass, or "
                "made partly without a process group, so the step's place is not known. To see its batch, load an "
                "earlier state into a PackedLoader, and call skip() with the number of batches in between."
            )
        if found:
            return spec, {name: np.concatenate([found[at][name] for at in sorted(found)]) for name in found[min(found)]}
        if not lengths.any() or spec.is_used_up(position.pass_number + 1, None):
            raise StateError(f"The run's data ends before step {step:,}.")
        slots = int(((lengths - 1) * lanes + np.arange(lanes) + 1).max())
        place = (place - (int(lengths.sum()) if history.closes_gaps else slots)) // size * size
        position = position.start_of(position.pass_number + 1, spec.tokens_in(slots))


def _step_at(
    spec: StreamSpec, position: Position, place: int, size: int, closes_gaps: bool
) -> tuple[dict[int, Columns], Array]:
    """The blocks by slot, and the lengths of the lanes that were seen to end. Each such end moves the step further."""
    lengths, slots = np.full(position.lanes or 1, UNKNOWN), range(place, place + size)
    while True:
        found = _blocks(spec, position, slots, lengths, checks_all=closes_gaps)
        real = real_slots(slot_after(place, lengths), size, lengths).tolist() if closes_gaps else list(found)
        if found.keys() >= set(real):
            return {slot: found[slot] for slot in real}, lengths
        slots = range(real[0], real[-1] + 1)


def _place_of(position: Position, blocks: int, size: int) -> tuple[int, int]:
    """The pass and the place in it after so many blocks were trained on. The last step of a pass may be a short one."""
    jumps = [Jump(0, 0, 0, 0), *position.history.jumps]
    if jumps[-1].to_pass != position.pass_number or any(a.to_pass != b.pass_number for a, b in pairwise(jumps)):
        raise StateError("This state does not say how long the earlier passes were, so its steps cannot be counted.")
    for before, jump in pairwise(jumps):
        if blocks < (length := jump.slot - before.to_slot):
            return before.to_pass, before.to_slot + blocks
        blocks -= length if jump.to_pass == jump.pass_number else -(-length // size) * size
    return jumps[-1].to_pass, jumps[-1].to_slot + blocks


def _phase_at(last: StreamSpec, slot: int, extra: str) -> StreamSpec:
    spec = next(spec for spec in reversed(last.so_far) if spec.first_slot <= slot)
    extras = tuple(dict.fromkeys([*spec.blocks.extras, extra])) if spec.stages.labeler.keeps_places else ()
    blocks = replace(spec.blocks, extras=extras)
    return replace(spec, blocks=blocks, stages=spec.objective.stages(spec.tokenizer, blocks))


def _blocks(spec: StreamSpec, position: Position, slots: range, lengths: Array, checks_all: bool) -> dict[int, Columns]:
    """By slot. It notes in `lengths` the lanes that it sees end. The lanes take turns, to spare memory."""
    lanes, found = position.lanes or 1, dict[int, Columns]()
    phases = len(spec.phases(position.tokens_before))
    for lane in sorted(range(lanes), key=lambda lane: (lane - slots.start) % lanes):
        wanted = range(next_block(slots.start, lane, lanes), next_block(slots.stop, lane, lanes))
        if lengths[lane] <= wanted.start or (found and not wanted and not checks_all):
            continue
        marks = [mark for mark in position.bookmarks if mark.lane == lane and mark.phase < phases]
        start = Bookmarks(marks).before(slots.start + lanes, lane, lanes)
        if wanted.start - (start.first_block if start else 0) > _MANY_WINDOWS * max(
            (m.blocks for m in marks if m.blocks), default=inf
        ):
            warn_once(
                "this step is far from the state's place, so the text up to it has to be read, which can take long. A "
                "checkpoint from shortly before the step is quickest."
            )
        lane_id, key = (
            LaneId(position.pass_number, lane, lanes, position.tokens_before),
            mask_key(spec, position.pass_number, lane),
        )
        with closing(Resources(threads=1)) as resources:
            for window in LaneWindows(spec, lane_id, start, resources):
                for block in range(max(wanted.start, window.bookmark.first_block), min(wanted.stop, window.end)):
                    rows = window.order[[block - window.bookmark.first_block]]
                    found[block * lanes + lane] = render(spec, window.plan, rows, key, np.array([block])).fields
                if window.is_last:
                    lengths[lane] = window.end
                if window.end >= max(wanted.stop, wanted.start + 1):
                    break
    return found
