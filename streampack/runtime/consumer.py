"""The global order, as one rank or worker sees it."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from math import inf
from typing import Any

import numpy as np
from msgspec import Struct

from .._util import threads
from .._util.arrays import Array
from ..blocks.phases import LaneWindows, start_of
from ..blocks.rendering import BY_SOURCE, REPETITIVE, TARGETS, TOKENS, WITHOUT_TARGETS, Blocks, mask_key
from ..blocks.stand_ins import needed_count, stand_in
from ..blocks.stats import SourceStats, Stats
from ..blocks.windows import Window, filler
from ..corpus.resources import Resources
from ..errors import StreamPackError, warn_once
from ..order.bookmarks import Bookmarks, LaneId, next_block
from ..order.dealing import Deal
from ..order.steps import real_slots, takers_of
from ..state.run import Position
from . import cluster
from .automatic_helper import AutomaticHelper
from .coordinator import PassCoordinator
from .helpers import HelperWindows
from .lane import Lane
from .lending import BorrowedLane, Loans, lent_lanes
from .loop import Loop
from .other_lanes import OtherLanes

_MOST_SHARING = 4
_MOST_WINDOWS_AHEAD = 8
_RENDERED_VALUES = 1 << 18  # of a batch's largest field, at a time

_UNMADE = Blocks({}, np.zeros(1))  # a block that is skipped

_Found = list[tuple[Sequence[int], Blocks]]  # runs of blocks, each with its rows among those that were asked for


class _Batch(Struct):
    """A batch that is ready, with what handing it out adds to the position and the statistics."""

    presented: Any
    next_slot: int
    blocks: int
    counts: list[int]  # as in `Blocks`
    gaps: int = 0  # slots without a block that its step has passed over
    repeated_tokens: int = 0  # these two if it has a stand-in
    dropped_tokens: int = 0


class Consumer:
    """Makes batches from the slots of one pass, from `slot` on.

    A step covers consecutive slots, so its blocks are the same however they are dealt to ranks, which
    `order.dealing` does. Once a lane has ended, a step passes over its slots, and the ranks share the other lanes'
    blocks, as `order.steps` shows.
    """

    def __init__(self, position: Position, loop: Loop, bookmarks: Bookmarks, stats: Stats) -> None:
        spec, pass_number, lanes = position.run.spec, position.pass_number, position.lanes
        assert lanes is not None
        if not position.slot and spec.is_used_up(pass_number, position.tokens_before):
            raise StreamPackError(
                f"Pass {pass_number} would be empty, because every source with a weight has been read as often as "
                "its Source(epochs=...) allows. End the training, or raise that limit and pass allow_changes='epochs'."
            )
        self.slot = self._first_slot = position.slot
        self.gaps = position.history.gaps
        self._position, self._guards_loss = position, loop.guards_loss
        self.coordinator = loop.join(position)
        self._consumer = consumer = loop.consumer
        self._spec, self._lane_count, self._bookmarks, self._stats = spec, lanes, bookmarks, stats
        self._of_sources = [
            (BY_SOURCE + 2 * at, stats.sources.setdefault(each.name, SourceStats()))
            for at, each in enumerate(spec.active)
        ]
        pass_number *= not spec.order.is_evaluation
        self._present, self._pass_number = partial(loop.present, spec.stages.labeler), pass_number
        any_lane = LaneId(pass_number, 0, lanes, position.tokens_before)
        sharing = self.coordinator if spec.is_finite else None
        self._others = OtherLanes(spec, any_lane, bookmarks, sharing) if sharing else None
        self._filler: Blocks | None = None
        self._ready: list[_Batch] = []  # the next one is last
        self._ready_size = 0
        self._uncounted: dict[int, Stats] = {}  # of the windows entered, by the slot of their first block
        self._last: tuple[_Batch, list[Stats]] | None = None  # what was counted last, if the caller looks ahead
        # Steps that pass over gaps have whole rounds of real blocks, so this origin stays the same through the pass.
        origin = self.slot - self.gaps if self._others else self.slot
        in_turn = consumer.is_worker and position.history.workers_take_turns
        self._deal = deal = Deal.of(lanes, consumer.size, origin, in_turn)
        loans = Loans(self.coordinator, deal, consumer.rank, self.slot) if self.coordinator else None
        lent = lent_lanes(deal, spec.order.buffer_bytes, cluster.find_rank()[1]) if loans else set()
        _warn_of_repeats(deal, lent)
        held = deal.lanes_of(consumer.rank)
        self._owned = {lane for lane in held if deal.owner(lane) == consumer.rank}
        self._resources = resources = Resources(loop.threads, lanes_held=len(held))
        elsewhere: HelperWindows | AutomaticHelper | None = None
        if loop.helpers:
            elsewhere = loop.helpers.begin(spec, loop.threads, len(held))
        elif loop.may_move:
            elsewhere = AutomaticHelper(spec, resources, len(held))
        self.close: Callable[[], object] = weakref.finalize(self, _close, resources, elsewhere, self.coordinator)
        windows_of = elsewhere.of if elsewhere else partial(LaneWindows, resources=resources)
        entered = weakref.WeakMethod(self._entered)  # no cycle, so that dropping a loader ends its threads at once
        self.lanes: dict[int, Lane] = {}
        for lane in sorted(held, key=lambda lane: lane not in self._owned):  # see `_find`
            lane_id, is_own, loan = any_lane._replace(number=lane), lane in self._owned, loans if lane in lent else None
            built = partial(_publish, sharing, loan) if is_own else partial(_publish, None, None)
            rest = resources, spec, mask_key(spec, pass_number, lane), built, lambda window: entered()(window)  # type: ignore[misc]
            if loan and not is_own:
                self.lanes[lane] = BorrowedLane(loan, lane_id, bookmarks, *rest)
            else:
                start = start_of(spec, lane_id, self.slot, bookmarks, resources)
                self.lanes[lane] = Lane(windows_of(spec, lane_id, start), *rest)
        self._prefetch()

    @property
    def keeps_gaps(self) -> bool:
        """Whether the slots of a lane that has ended become filler, because the ranks cannot reach each other."""
        return self._consumer.is_in_step and not self._others

    @property
    def tokens_in_pass(self) -> int | None:
        """Once the pass has ended. None if other ranks hold some of the lanes, and cannot be asked."""
        own = {number: lane.known_blocks for number, lane in self.lanes.items()}
        lengths = dict(enumerate(self._others.lengths.tolist())) if self._others else own
        if len(lengths) < self._lane_count:
            return None
        return self._spec.tokens_in(max((size - 1) * self._lane_count + lane + 1 for lane, size in lengths.items()))

    def take(self, size: int, may_return: bool = False) -> Any:
        """The next batch, or None at the end of the pass.

        After a training step this code is no longer in the CPU's caches, and each call costs microseconds. So
        whatever can be is done for many batches at once.
        """
        if self.coordinator:
            self.coordinator.note_batch(self.slot)
            self.coordinator.check_agreement()
        if not ((self._ready and size == self._ready_size) or self._has_batch(size)):
            self._count_windows(before=inf)
            return None
        batch = self._ready.pop()
        self.slot, self.gaps = batch.next_slot, self.gaps + batch.gaps
        windows = self._count_windows(before=self.slot) if self._uncounted else []
        self._count(batch.blocks, batch.counts, batch.repeated_tokens, batch.dropped_tokens)
        self._last = (batch, windows) if may_return else None
        return batch.presented

    def take_back(self) -> None:
        """The last batch will not be trained on, so it does not count."""
        assert self._last is not None
        batch, windows = self._last
        self._count(-batch.blocks, [-count for count in batch.counts], -batch.repeated_tokens, -batch.dropped_tokens)
        for window in windows:
            self._stats.add(window, times=-1)

    def wait_for_windows(self) -> None:
        """A helper that is closed while it works is ended, and the next one would have to load its engine."""
        for coming in (lane.coming for lane in self.lanes.values() if lane.coming):
            with suppress(Exception):
                threads.wait_for(coming, self._resources.pools, "no change")

    def _count(self, blocks: int, counts: list[int], repeated: int, dropped: int) -> None:
        stats = self._stats
        stats.blocks += blocks
        stats.tokens += counts[TOKENS]
        stats.targets += counts[TARGETS]
        stats.padding += blocks * self._spec.blocks.block_size - counts[TOKENS]
        stats.blocks_without_targets += counts[WITHOUT_TARGETS]
        stats.repetitive_blocks += counts[REPETITIVE]
        stats.repeated_tokens += repeated
        stats.dropped_tokens += dropped
        for at, source in self._of_sources:
            source.tokens += counts[at + TOKENS]
            source.targets += counts[at + TARGETS]

    def is_at_end(self) -> bool:
        """Whether the pass has no further batch. No lane moves past its next block, so one of any size can follow."""
        if self._ready or self._has_more(self.slot):
            return False
        if self._others:
            self._others.learn(self.slot, self.slot + self._lane_count)
            if len(real_slots(self.slot, 1, self._others.lengths)):
                return False
        return not self._has_batch(1)  # which tells the other ranks

    def _has_batch(self, size: int) -> bool:
        """Whether the pass has another. If so it is made ready, but the position stays."""
        if not self._ready or size != self._ready_size:
            self._ready, self._ready_size = self._make_batches(size)[::-1], size
        return bool(self._ready)

    def work_ahead(self, size: int) -> None:
        """Make the next batch ready, unless that would mean waiting for a window or for another rank."""
        if self.slot + size * self._consumer.size <= self._at_hand():
            self._has_batch(size)

    def skip(self, size: int) -> bool:
        """Move past the next batch without making it. False at the end of the pass."""
        if self._ready and size == self._ready_size:
            batch = self._ready.pop()
            self.slot, blocks, gaps = batch.next_slot, batch.blocks, batch.gaps
        else:
            self._ready = []
            found, end, gaps = self._next_blocks(size, renders=False)
            if not found:
                return False
            self.slot, blocks = end, sum(len(rows) for rows, _ in found)
        self.gaps += gaps
        self._stats.skipped_blocks += blocks
        return True

    def _make_batches(self, size: int) -> list[_Batch]:
        """Only the very next batch may move a lane to another window, or meet the end of one."""
        config, step = self._spec.blocks, size * self._consumer.size
        values = size * config.block_size ** (2 if config.isolate == "mask" else 1)
        count = max(1, min((self._at_hand() - self.slot) // step, _RENDERED_VALUES // values))
        found, end, gaps = self._next_blocks(size * count, renders=True)
        if not found:
            return []
        fields, counts = _merge(found)
        sums, slots = counts.reshape(count, size, -1).sum(axis=1), range(end - (count - 1) * step, end + 1, step)
        batches = list(map(_Batch, self._present(fields, count), slots, repeat(size), sums.tolist(), repeat(gaps)))
        lacks_targets = sums[:, needed_count(self._spec, fields)] == 0
        for index in () if self._guards_loss else np.flatnonzero(lacks_targets).tolist():
            rows = slice(index * size, (index + 1) * size)
            own = Blocks({name: field[rows] for name, field in fields.items()}, counts[rows])
            batches[index] = self._with_stand_in(own, size, slots[index], gaps)
        return batches

    def _with_stand_in(self, own: Blocks, size: int, next_slot: int, gaps: int) -> _Batch:
        """It takes the last place."""
        position, key = self._position, next_slot * self._consumer.size + self._consumer.rank
        tokens = (position.tokens_before or 0) + self._spec.tokens_in(next_slot)
        find = partial(stand_in, position.run.in_another_pass().spec, self._pass_number, tokens, key)
        block = threads.wait_for(self._resources.builder.submit(find), self._resources.pools, "no batch")
        fields = {name: np.concatenate([values[: size - 1], block.fields[name]]) for name, values in own.fields.items()}
        counts = np.concatenate([own.counts[: size - 1], block.counts])
        sums, faults = counts.sum(axis=0), [WITHOUT_TARGETS, REPETITIVE]
        sums[faults] = own.counts[:, faults].sum(axis=0)
        repeated, dropped = int(block.counts[0, TOKENS]), int(own.counts[size - 1 :, TOKENS].sum())
        (presented,) = self._present(fields, 1)
        return _Batch(presented, next_slot, len(counts), sums.tolist(), gaps, repeated, dropped)

    def _at_hand(self) -> int:
        """The first slot whose block may lie in another window, or may not exist."""
        ours = min(lane.known_blocks * self._lane_count + number for number, lane in self.lanes.items())
        return min(ours, self._others.at_hand) if self._others else ours

    def _next_blocks(self, size: int, renders: bool) -> tuple[_Found, int, int]:
        """Our blocks of the next step, the slot after it, and the gaps in it. There are none at the end of the pass."""
        end = self.slot + size * self._consumer.size
        if not self._consumer.is_in_step:
            found, end = self._own_real_blocks(size, renders)
            count, last = sum(len(rows) for rows, _ in found), max((rows[-1] for rows, _ in found), default=0)
            filled = found and self._with_filler(found, range(last + 1, last + 1 + size - count))
            return filled, end, (end - self.slot) // self._consumer.size - count
        if self._others and (self._at_hand() < end or not self._deal.is_round(self.slot)):
            return self._shared_blocks(self._others, size, renders)
        found = self._find(self._deal.slots(self._consumer.rank, self.slot, size), end, renders)
        return self._with_filler(found, range(size)) if found or self._has_more(self.slot) else [], end, 0

    def _with_filler(self, found: _Found, wanted: range) -> _Found:
        """So that every batch has the same shape."""
        for row in set(wanted).difference(*(rows for rows, _ in found)):
            self._filler = self._filler or filler(self._spec)
            found.append((range(row, row + 1), self._filler))
        return found

    def _shared_blocks(self, others: OtherLanes, size: int, renders: bool) -> tuple[_Found, int, int]:
        """The step has the next real blocks of all lanes, so it reaches further for each lane that is found to end."""
        assert self.coordinator is not None
        (rank, ranks, _), first, reached = self._consumer, self.slot, self.slot
        made: dict[int, Blocks] = {}
        while len(slots := real_slots(first, size * ranks, others.lengths)) and (end := int(slots[-1]) + 1) > reached:
            ours = reached + np.flatnonzero(self._deal.takers(np.arange(reached, end)) == rank)
            for rows, blocks in self._find(ours, end, renders):
                made |= {int(ours[row]): blocks.row(index) for index, row in enumerate(rows)}
            for number, lane in self.lanes.items():
                lane.has(next_block(end, number, self._lane_count) - 1)
            others.learn(first, reached := end)
        if not len(slots):
            self.coordinator.finish(self._lane_count, self._deal.owner)
            return [], first, 0
        taken = slots[takers_of(self._deal.takers(slots), ranks) == rank].tolist()
        if renders:
            if spare := made.keys() - taken:
                self.coordinator.offer({slot: made[slot] for slot in spare})
            made |= others.blocks(first, [slot for slot in taken if slot not in made])
        found: _Found = [(range(row, row + 1), made.get(slot, _UNMADE)) for row, slot in enumerate(taken)]
        return self._with_filler(found, range(size)), end, end - first - len(slots)

    def _own_real_blocks(self, size: int, renders: bool) -> tuple[_Found, int]:
        """Our next `size` real blocks, and the slot after them."""
        found: _Found = []
        slot, passed, missing = self.slot, 0, size
        while missing:
            end = slot + missing * self._consumer.size
            more = self._find(self._deal.slots(self._consumer.rank, slot, missing), end, renders)
            if not (more or self._has_more(slot)):
                break
            found += [([passed + row for row in rows], blocks) for rows, blocks in more]
            slot, passed = end, passed + missing
            missing -= sum(len(rows) for rows, _ in more)
        return found, slot

    def _find(self, slots: Array, end: int, renders: bool) -> _Found:
        """The real blocks among some of our slots before `end`.

        Our own lanes come first, and all of them move on to `end`, because other ranks may be waiting for them.
        """
        found: _Found = []
        numbers, lanes = np.divmod(slots, self._lane_count)
        for number, lane in self.lanes.items():
            rows = np.flatnonzero(lanes == number)
            while len(rows) and (blocks := lane.take(numbers[rows], renders)):
                found.append((rows[: len(blocks.counts)].tolist(), blocks))
                rows = rows[len(blocks.counts) :]
            if number in self._owned:
                lane.has(next_block(end, number, self._lane_count) - 1)
        return found

    def _has_more(self, slot: int) -> bool:
        return any(lane.has(next_block(slot, number, self._lane_count)) for number, lane in self.lanes.items())

    def _count_windows(self, before: float) -> list[Stats]:
        windows = [self._uncounted.pop(slot) for slot in list(self._uncounted) if slot < before]
        for window in windows:
            self._stats.add(window)
        return windows

    def _prefetch(self) -> None:
        """Build ahead for the lanes that will run out first. Doing so for many lanes would double their memory."""
        idle = [lane for lane in self.lanes.values() if not (lane.coming or lane.is_known_in_full)]
        room = _MOST_WINDOWS_AHEAD - sum(lane.coming is not None for lane in self.lanes.values())
        for lane in sorted(idle, key=lambda lane: lane.known_blocks)[: max(0, room)]:
            lane.prefetch()

    def _entered(self, window: Window) -> None:
        self._prefetch()
        if (
            waited := self._stats.wait_seconds
        ) > threads.STALL_SECONDS and self._resources.function_seconds > waited / 2:
            warn_once(
                f"training has waited {waited:.0f} s for data, and most of that went into a text= function or a "
                "processor. With PackedLoader(processes=2) or more, those run on several CPUs.",
                topic="slow function",
            )
        lane, lanes = window.bookmark.lane, self._lane_count
        self._bookmarks.add(window.bookmark)
        first_slot = window.bookmark.first_block * lanes + lane
        if first_slot >= self._first_slot and lane in self._owned:
            self._uncounted.setdefault(first_slot, Stats()).add(window.stats)
        if self._others:
            self._others.note(lane, window.end, window.is_last)
        if self.coordinator and lane in self._owned:
            self.coordinator.publish_bookmarks(self._bookmarks.by_lane[lane])


def _warn_of_repeats(deal: Deal, lent: set[int]) -> None:
    if deal.lanes % deal.ranks:
        times = sum(1 if lane in lent else len(deal.holders(lane)) for lane in range(deal.lanes)) / deal.lanes
        if times > _MOST_SHARING:
            suitable = ", ".join(str(count) for count in range(1, deal.lanes + 1) if deal.lanes % count == 0)
            warn_once(
                f"{deal.ranks} ranks or workers share {deal.lanes} lane(s), so the text is tokenized {times:.0f} "
                f"times over. The batches are right, but these numbers would suit better: {suitable}."
            )


def _publish(coordinator: PassCoordinator | None, loans: Loans | None, window: Window) -> None:
    """As soon as a window is built, so that the other ranks know of it before they need to."""
    if loans:
        loans.lend(window)
    if coordinator:
        coordinator.publish_length(window.bookmark.lane, window.end, window.is_last)


def _close(
    resources: Resources, elsewhere: HelperWindows | AutomaticHelper | None, coordinator: PassCoordinator | None
) -> None:
    resources.close()
    if elsewhere:
        elsewhere.close()
    if coordinator:
        coordinator.end_loans()


def _merge(found: _Found) -> Blocks:
    if len(found) == 1 and found[0][1].counts[0, TOKENS]:  # the filler is used again, so it is never handed out itself
        return found[0][1]
    size = sum(len(rows) for rows, _ in found)
    places = np.empty(size, np.int64)  # rows that were passed over leave no gap
    places[np.argsort([row for rows, _ in found for row in rows])] = np.arange(size)
    fields = {name: np.empty((size, *values.shape[1:]), values.dtype) for name, values in found[0][1].fields.items()}
    counts = np.empty((size, found[0][1].counts.shape[1]), np.int64)
    for rows, blocks in found:
        ours, places = places[: len(rows)], places[len(rows) :]
        counts[ours] = blocks.counts
        for name, values in blocks.fields.items():
            fields[name][ours] = values
    return Blocks(fields, counts)
