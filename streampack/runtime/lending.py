"""Lanes that several ranks take blocks from. One of them builds the windows, and lends the others their blocks."""

from contextlib import suppress
from typing import Any

import numpy as np

from .._util.arrays import Array
from .._util.packed_json import pack_arrays, unpack_arrays
from ..blocks.packing.plan import PackingPlan
from ..blocks.phases import LaneWindows, start_of
from ..blocks.stats import Stats
from ..blocks.windows import Window
from ..order.bookmarks import Bookmarks, LaneId, next_block
from ..order.dealing import Deal
from ..state.codec import read_bookmarks, write_bookmarks
from .coordinator import PassCoordinator
from .lane import Lane

# One process hosts the store for the whole job, so a very large job lends only some of its lanes.
_MOST_PROCESSES_FED = 512  # the blocks that go through the store are at most those that so many processes train on
_MOST_TEXT = 2 << 30  # in one window of each lane that is lent


def lent_lanes(deal: Deal, buffer_bytes: int, processes: int) -> set[int]:
    """The ranks of one model count as one rank, but each of their processes sends and fetches by itself."""
    copies = max(1, processes // deal.ranks)
    most = min(_MOST_PROCESSES_FED * deal.lanes // (deal.ranks * copies), _MOST_TEXT // buffer_bytes)
    shared = [lane for lane in range(deal.lanes) if len(deal.holders(lane)) > 1] if deal.lanes % deal.ranks else []
    return set(shared[:most])


class Loans:
    """The windows from a slot on, as they go through the store. A borrower gets only its own blocks of each."""

    def __init__(self, coordinator: PassCoordinator, deal: Deal, rank: int, slot: int) -> None:
        self.coordinator, self._deal, self._rank, self._slot = coordinator, deal, rank, slot

    def first_block(self, lane: int) -> int:
        return next_block(self._slot, lane, self._deal.lanes)

    def lend(self, window: Window) -> None:
        mark, deal = window.bookmark, self._deal
        first = max(mark.first_block, self.first_block(mark.lane))
        if first >= window.end and not window.is_last:
            return
        places = np.arange(first, window.end) - mark.first_block
        takers = deal.takers((places + mark.first_block) * deal.lanes + mark.lane)
        facts = write_bookmarks([mark]), len(window.order), window.is_last, window.plan.width, [*window.plan.per_block]
        loans = {}
        for rank in set(deal.holders(mark.lane)) - {self._rank}:
            theirs = places[takers == rank]
            arrays = window.plan.fill(window.order[theirs]) | {"": theirs}
            loans[self._name(mark.lane, first, rank)] = facts, pack_arrays(arrays)
        self.coordinator.lend(mark.lane, loans)

    def fetch(self, lane: int, block: int) -> Window | None:
        """The window that goes on at this block, if it is there."""
        if not (loan := self.coordinator.loan(self._name(lane, block, self._rank))):
            return None
        (mark, size, is_last, width, per_block), arrays = loan[0], unpack_arrays(loan[1])
        places, values = arrays.pop(""), {name: arrays.pop(name) for name in per_block}
        rows = np.arange(count := len(places))
        order = np.full(size, count)  # another rank's block is out of range
        order[places] = rows
        columns = {name: _end_to_end(blocks) for name, blocks in arrays.items()}
        plan = PackingPlan(columns, width, rows * width, np.full(count, width), rows, np.ones_like(rows), values)
        return Window(read_bookmarks(mark)[0], plan, order, Stats(), is_last)

    def _name(self, lane: int, block: int, rank: int) -> str:
        return f"{self._deal.origin}/{lane}/{block}/{rank}"


def _end_to_end(blocks: Array) -> Array:
    return blocks.reshape(len(blocks) * blocks.shape[1], *blocks.shape[2:])


class BorrowedLane(Lane):
    """Its owner is a window ahead, so one request to the store brings each window, at the time that it is needed.

    A window that does not come soon is built here, and so is the next, until one is there in time. It is the same
    window either way, so the batches never depend on who was quicker.
    """

    def __init__(self, loans: Loans, lane: LaneId, bookmarks: Bookmarks, *rest: Any) -> None:
        """The rest is as for any lane."""
        super().__init__(iter(()), *rest)
        self._loans, self._lane, self._bookmarks = loans, lane, bookmarks
        self._is_on_its_own = False

    def prefetch(self) -> None:
        if self._is_on_its_own:
            super().prefetch()

    def _next_window(self) -> Window:
        coordinator, lane = self._loans.coordinator, self._lane
        block = max(self.known_blocks, self._loans.first_block(lane.number))
        for waited in coordinator.polls():
            with suppress(RuntimeError):
                if window := self._loans.fetch(lane.number, block):
                    self._windows, self._is_on_its_own = iter(()), False
                    return window
            if not self._is_on_its_own and waited >= coordinator.patience:
                start = start_of(self._spec, lane, block * lane.lanes, self._bookmarks, self._resources)
                windows = LaneWindows(self._spec, lane, start, self._resources)
                self._windows = filter(lambda window: window.end > block or window.is_last, windows)
                self._is_on_its_own = True
            self.prefetch()
            if self.coming and (self.coming.done() or waited > coordinator.timeout):
                break
        return super()._next_window()
