"""The lanes that other ranks hold, in a pass that ends: how long they are, and the blocks that they can spare."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import chain
from typing import TypeVar

import numpy as np

from ..blocks.phases import LaneWindows, start_of
from ..blocks.rendering import Blocks, mask_key, render
from ..blocks.spec import StreamSpec
from ..blocks.windows import Window
from ..corpus.resources import Resources
from ..order.bookmarks import Bookmarks, LaneId
from ..order.steps import UNKNOWN
from .coordinator import PassCoordinator

T = TypeVar("T")


class OtherLanes:
    """The other ranks tell both through the store, but any rank can build any lane.

    So what does not come soon is made here. A rank that looks at a batch by itself then never waits for ranks that wait
    for it, and the batches never depend on who was quicker.
    """

    def __init__(self, spec: StreamSpec, lane: LaneId, bookmarks: Bookmarks, coordinator: PassCoordinator) -> None:
        """`lane` is any lane of the pass."""
        self._spec, self._lane, self._bookmarks, self._coordinator = spec, lane, bookmarks, coordinator
        self._numbers = np.arange(lane.lanes)
        self._known = np.zeros(lane.lanes, np.int64)  # these two cover our own lanes too
        self.lengths = np.full(lane.lanes, UNKNOWN)
        self._made = Bookmarks(())
        self._is_on_its_own = False  # whether the last answer had to be made here

    @property
    def at_hand(self) -> int:
        """The first slot that is not known to have a block."""
        return int((self._known * len(self._numbers) + self._numbers).min())

    def note(self, lane: int, blocks: int, is_all: bool) -> None:
        self._known[lane] = max(self._known[lane], blocks)
        if is_all:
            self.lengths[lane] = blocks

    def learn(self, first: int, end: int) -> None:
        """Find out which of the slots from `first` up to `end` have a block."""
        wanted = (end - self._numbers + len(self._numbers) - 1) // len(self._numbers)

        def ask(lanes: Collection[int]) -> dict[int, tuple[int, bool]]:
            told = self._coordinator.lengths(lanes).items()
            return {lane: (blocks, is_all) for lane, (blocks, is_all) in told if is_all or blocks >= wanted[lane]}

        def make(lanes: Collection[int], resources: Resources) -> dict[int, tuple[int, bool]]:
            for window in self._windows(lane := min(lanes), first, resources):
                if window.end >= wanted[lane]:
                    break
            return {lane: (window.end, window.is_last)}

        doubtful = np.flatnonzero((self._known < wanted) & (self.lengths == UNKNOWN)).tolist()
        for lane, answer in self._gather(doubtful, ask, make).items():
            self.note(lane, *answer)

    def blocks(self, first: int, slots: list[int]) -> dict[int, Blocks]:
        """By slot, for a step that begins at `first`."""

        def make(missing: Collection[int], resources: Resources) -> dict[int, Blocks]:
            lanes, found = len(self._numbers), dict[int, Blocks]()
            lane = min(missing) % lanes
            wanted = sorted(slot // lanes for slot in missing if slot % lanes == lane)
            key = mask_key(self._spec, self._lane.pass_number, lane)
            for window in self._windows(lane, first, resources):
                for block in (block for block in wanted if window.bookmark.first_block <= block < window.end):
                    place = window.order[[block - window.bookmark.first_block]]
                    found[block * lanes + lane] = render(self._spec, window.plan, place, key, np.array([block]))
                if window.end > wanted[-1]:
                    break
            return found

        return self._gather(slots, self._coordinator.blocks, make)

    def _windows(self, number: int, slot: int, resources: Resources) -> Iterator[Window]:
        """From the newest bookmark on, which may be from a state, from the lane's holder, or made here."""
        lane = self._lane._replace(number=number)
        ours = (marks.by_lane.get(number, ()) for marks in (self._bookmarks, self._made))
        bookmarks = Bookmarks(chain(*ours, *self._coordinator.bookmarks([number])))
        start = start_of(self._spec, lane, slot, bookmarks, resources, warns=False)
        for window in LaneWindows(self._spec, lane, start, resources):
            self._made.add(window.bookmark)
            yield window

    def _gather(
        self,
        keys: list[int],
        ask: Callable[[Collection[int]], dict[int, T]],
        make: Callable[[Collection[int], Resources], dict[int, T]],
    ) -> dict[int, T]:
        """An answer for each key, from the store or from a thread that makes them, whichever has it first."""
        missing, found = set(keys), dict[int, T]()
        making: Future[dict[int, T]] | None = None
        patience, self._is_on_its_own = 0 if self._is_on_its_own else self._coordinator.patience, False
        with closing(Resources(threads=1)) as resources:
            for waited in self._coordinator.polls():
                with suppress(RuntimeError):
                    found |= ask(missing)
                if making and making.done():
                    found, making, self._is_on_its_own = making.result() | found, None, True
                if not (missing := missing - found.keys()):
                    break
                if not making and waited >= patience:
                    making = resources.builder.submit(make, frozenset(missing), resources)
        return found
