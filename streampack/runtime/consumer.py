"""The global order, as one rank or worker sees it."""

import weakref
from collections.abc import Callable
from functools import partial
from math import gcd, inf
from typing import Any, NamedTuple

import numpy as np

from .._util import threads
from ..blocks.phases import LaneWindows, start_of
from ..blocks.rendering import BY_SOURCE, REPETITIVE, TARGETS, TOKENS, WITHOUT_TARGETS, Blocks, mask_key
from ..blocks.stats import SourceStats, Stats
from ..blocks.windows import Window, filler
from ..corpus.resources import Resources
from ..errors import StreamPackError, warn_once
from ..order.bookmarks import Bookmarks, LaneId, next_block
from ..state.run import Position
from .helpers import HelperWindows
from .lane import Lane
from .loop import Loop

_MOST_SHARING = 4
_MOST_WINDOWS_AHEAD = 8
_RENDERED_VALUES = 1 << 18  # of a batch's largest field, at a time

_Found = list[tuple[range, Blocks]]  # runs of blocks, each with its rows among those that were asked for


class _Batch(NamedTuple):
    """A batch that is ready, with what handing it out adds to the position and the statistics."""

    presented: Any
    next_slot: int
    blocks: int
    counts: list[int]  # as in `Blocks`


class Consumer:
    """Makes batches from the slots of one pass, from `slot` on.

    With 3 lanes a, b, c and 2 ranks:

        slot    0   1   2   3   4   5   6  ...
        block   a0  b0  c0  a1  b1  c1  a2
        rank    0   1   0   1   0   1   0

    A step covers consecutive slots, so its blocks are the same however they are dealt to ranks.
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
        self.coordinator = loop.join(position)
        self._consumer = consumer = loop.consumer
        self._spec, self._lane_count, self._bookmarks, self._stats = spec, lanes, bookmarks, stats
        self._of_sources = [
            (BY_SOURCE + 2 * at, stats.sources.setdefault(each.name, SourceStats()))
            for at, each in enumerate(spec.active)
        ]
        pass_number *= not spec.order.is_evaluation
        self._present = loop.present
        self._filler: Blocks | None = None
        self._ready: list[_Batch] = []  # the next one is last
        self._ready_size = 0
        self._uncounted: dict[int, Stats] = {}  # of the windows entered, by the slot of their first block
        common = gcd(lanes, consumer.size)
        self._stride = consumer.size // common  # also how many consumers share each lane
        if self._stride > _MOST_SHARING:
            suitable = ", ".join(str(count) for count in range(1, lanes + 1) if lanes % count == 0)
            warn_once(
                f"{consumer.size} ranks or workers share {lanes} lane(s), so the text is tokenized {self._stride} "
                f"times over. The batches are right, but these numbers would suit better: {suitable}."
            )
        self._resources = resources = Resources(loop.threads, lanes_held=lanes // common)
        elsewhere = loop.helpers.begin(spec, loop.threads, lanes // common) if loop.helpers else None
        self.close: Callable[[], object] = weakref.finalize(self, _close, resources, elsewhere)
        windows_of = elsewhere.of if elsewhere else partial(LaneWindows, resources=resources)
        entered = weakref.WeakMethod(self._entered)  # no cycle, so that dropping a loader ends its threads at once
        self.lanes: dict[int, Lane] = {}
        for lane in range(consumer.rank % common, lanes, common):
            lane_id = LaneId(pass_number, lane, lanes, position.tokens_before)
            start = start_of(spec, lane_id, self.slot, bookmarks, resources)
            self.lanes[lane] = Lane(
                windows_of(spec, lane_id, start),
                resources,
                spec,
                mask_key(spec, pass_number, lane),
                lambda window: entered()(window),  # type: ignore[misc]
            )
        self._prefetch()

    @property
    def tokens_in_pass(self) -> int | None:
        """Once the pass has ended. None if other ranks hold some of the lanes, and cannot be asked."""
        if len(self.lanes) == self._lane_count:
            return self._spec.tokens_in(self._reach() + 1)
        slots = self.coordinator.length if self.coordinator else None
        return None if slots is None else self._spec.tokens_in(slots)

    def _reach(self) -> int:
        """The highest slot that our lanes are known to fill."""
        return max((lane.known_blocks - 1) * self._lane_count + number for number, lane in self.lanes.items())

    def take(self, size: int) -> Any:
        """The next batch, or None at the end of the pass.

        After a training step this code is no longer in the CPU's caches, and each call costs microseconds. So
        whatever can be is done for many batches at once.
        """
        if self.coordinator:
            self.coordinator.check_agreement()
        if not self.has_batch(size):
            self._count_windows(before=inf)
            return None
        batch, self.slot, blocks, counts = self._ready.pop()
        if self._uncounted:
            self._count_windows(before=self.slot)
        stats = self._stats
        stats.blocks += blocks
        stats.tokens += counts[TOKENS]
        stats.targets += counts[TARGETS]
        stats.padding += blocks * self._spec.blocks.block_size - counts[TOKENS]
        stats.blocks_without_targets += counts[WITHOUT_TARGETS]
        stats.repetitive_blocks += counts[REPETITIVE]
        for at, source in self._of_sources:
            source.tokens += counts[at + TOKENS]
            source.targets += counts[at + TARGETS]
        return batch

    def has_batch(self, size: int) -> bool:
        """Whether the pass has another. If so it is made ready, but the position stays."""
        if not self._ready or size != self._ready_size:
            self._ready, self._ready_size = self._make_batches(size)[::-1], size
        return bool(self._ready)

    def skip(self, size: int) -> bool:
        """Move past the next batch without making it. False at the end of the pass."""
        if self._ready and size == self._ready_size:
            _, self.slot, blocks, _ = self._ready.pop()
        else:
            self._ready = []
            found, end = (self._with_filler if self._consumer.keeps_filler else self._without_filler)(size, False)
            if not found:
                return False
            self.slot, blocks = end, sum(len(rows) for rows, _ in found)
        self._stats.skipped_blocks += blocks
        return True

    def _make_batches(self, size: int) -> list[_Batch]:
        """Only the very next batch may move a lane to another window, or meet the end of one."""
        config, step = self._spec.blocks, size * self._consumer.size
        at_hand = min(lane.known_blocks * self._lane_count + number for number, lane in self.lanes.items())
        values = size * config.block_size ** (2 if config.isolate == "mask" else 1)
        count = max(1, min((at_hand - self.slot) // step, _RENDERED_VALUES // values))
        found, end = (self._with_filler if self._consumer.keeps_filler else self._without_filler)(size * count)
        if not found:
            return []
        fields, counts = _merge(found)
        batches = []
        for index, sums in enumerate(np.add.reduceat(counts, np.arange(count) * size).tolist()):
            rows, next_slot = slice(index * size, (index + 1) * size), end - (count - 1 - index) * step
            batch = self._present({name: field[rows] for name, field in fields.items()})
            batches.append(_Batch(batch, next_slot, len(counts[rows]), sums))
        return batches

    def _with_filler(self, size: int, renders: bool = True) -> tuple[_Found, int]:
        """Our next `size` slots, and the slot after them."""
        slot, found = self.slot, self._find(self.slot, size, renders)
        if found or self._has_more(slot) or (self.coordinator and self.coordinator.has_block_from(slot)):
            for row in set(range(size)).difference(*(rows for rows, _ in found)):
                self._filler = self._filler or filler(self._spec)
                found.append((range(row, row + 1), self._filler))
        return found, slot + size * self._consumer.size

    def _without_filler(self, size: int, renders: bool = True) -> tuple[_Found, int]:
        """Our next `size` real blocks, and the slot after them."""
        found: _Found = []
        slot, passed, missing = self.slot, 0, size
        while missing and ((more := self._find(slot, missing, renders)) or self._has_more(slot)):
            found += [(range(rows.start + passed, rows.stop + passed, rows.step), blocks) for rows, blocks in more]
            slot += missing * self._consumer.size
            passed += missing
            missing -= sum(len(rows) for rows, _ in more)
        return found, slot

    def _find(self, slot: int, size: int, renders: bool) -> _Found:
        """The real blocks among our `size` slots from `slot` on."""
        consumer, period, found = self._consumer, len(self.lanes), []
        first = slot + (consumer.rank - slot) % consumer.size
        for offset in range(min(period, size)):
            block, lane = divmod(first + offset * consumer.size, self._lane_count)
            rows = range(offset, size, period)
            while rows and (blocks := self.lanes[lane].take(block, self._stride, len(rows), renders)):
                count = len(blocks.counts)
                found.append((rows[:count], blocks))
                rows, block = rows[count:], block + count * self._stride
        return found

    def _has_more(self, slot: int) -> bool:
        return any(lane.has(next_block(slot, number, self._lane_count)) for number, lane in self.lanes.items())

    def _count_windows(self, before: float) -> None:
        for slot in [slot for slot in self._uncounted if slot < before]:
            self._stats.add(self._uncounted.pop(slot))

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
        lane, lanes, consumer = window.bookmark.lane, self._lane_count, self._consumer
        self._bookmarks.add(window.bookmark)
        first_slot = window.bookmark.first_block * lanes + lane
        if first_slot >= self._first_slot and first_slot % consumer.size == consumer.rank:
            self._uncounted.setdefault(first_slot, Stats()).add(window.stats)
        if self.coordinator:
            if lane % consumer.size == consumer.rank:
                self.coordinator.publish_bookmarks(self._bookmarks.by_lane[lane])
            slots = sum(ours.known_blocks for ours in self.lanes.values()) * lanes // len(self.lanes)
            self.coordinator.publish_reach(
                self._reach(), all(ours.is_known_in_full for ours in self.lanes.values()), slots
            )


def _close(resources: Resources, elsewhere: HelperWindows | None) -> None:
    resources.close()
    if elsewhere:
        elsewhere.close()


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
