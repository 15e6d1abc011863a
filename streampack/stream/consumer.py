"""The global order, as one rank or worker sees it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import numpy as np

from ..arrays import Columns
from ..errors import warn_once
from ..objectives.recipe import Blocks
from ..randomness import key_of
from .bookmarks import Bookmarks, next_block
from .definition import Stream
from .lane import Lane
from .mixing import Workers, tokenize
from .peers import Meeting
from .stats import Stats
from .windows import Window, windows

_MOST_SHARING = 4


@dataclass(frozen=True)
class Seat:
    """One of `count` consumers. It takes the slots g with g % count == index."""

    index: int
    count: int
    is_worker: bool = False

    @property
    def keeps_filler(self) -> bool:
        """Ranks move through the slots in step. A lone rank and a DataLoader's worker have nobody to match."""
        return self.count > 1 and not self.is_worker


class Consumer:
    """Makes batches from the slots of one pass, from `slot` on.

    With 3 lanes a, b, c and 2 ranks:

        slot    0   1   2   3   4   5   6  ...
        block   a0  b0  c0  a1  b1  c1  a2
        rank    0   1   0   1   0   1   0

    A step covers consecutive slots, so its blocks are the same however they are dealt to ranks.
    """

    def __init__(
        self,
        stream: Stream,
        position: tuple[int, int],
        lanes: int,
        seat: Seat,
        bookmarks: Bookmarks,
        stats: Stats,
        threads: int,
        meeting: Meeting | None,
    ) -> None:
        pass_number, self.slot = position
        self._stream, self._lane_count, self._seat, self._stats, self._meeting = stream, lanes, seat, stats, meeting
        self._bookmarks, self._first_slot = bookmarks, self.slot
        self._filler: Blocks | None = None
        common = gcd(lanes, seat.count)
        self._stride = seat.count // common  # also how many consumers share each lane
        if self._stride > _MOST_SHARING:
            suitable = ", ".join(str(count) for count in range(1, lanes + 1) if lanes % count == 0)
            warn_once(
                f"{seat.count} ranks or workers share {lanes} lane(s), so the text is tokenized {self._stride} times "
                f"over. The batches are right, but these numbers would suit better: {suitable}."
            )
        workers = Workers.start(threads)
        self.close: Callable[[], object] = weakref.finalize(self, workers.close)
        entered = weakref.WeakMethod(self._entered)  # no cycle, so that dropping a loader ends its threads at once
        self.lanes: dict[int, Lane] = {}
        for lane in range(seat.index % common, lanes, common):
            start = bookmarks.before(self.slot, lane, lanes)
            if start is None and next_block(self.slot, lane, lanes):
                warn_once(
                    "the state has no bookmark for some lanes, so they are replayed from the start of the pass. "
                    "That is exact, but slow. Without a process group, give load_state_dict all the ranks' states."
                )
            self.lanes[lane] = Lane(
                windows(stream, pass_number, lane, lanes, start, workers),
                workers.builder,
                stream.recipe,
                key_of(stream.order.seed, "masks", pass_number, lane),
                lambda window: entered()(window),  # type: ignore[misc]
            )

    def take(self, size: int) -> Columns | None:
        """The next batch, or None at the end of the pass."""
        if self._meeting:
            self._meeting.check_agreement()
        batch = self._take_with_filler(size) if self._seat.keeps_filler else self._take_real(size)
        if batch is None:
            return None
        stats, tokens = self._stats, sum(batch.tokens)
        stats.blocks += len(batch.tokens)
        stats.tokens += tokens
        stats.targets += sum(batch.targets)
        stats.padding += len(batch.tokens) * self._stream.shape.block_size - tokens
        return batch.fields

    def _take_with_filler(self, size: int) -> Blocks | None:
        found = self._find(size)
        if not found and not self._has_more() and not (self._meeting and self._meeting.has_block_from(self.slot)):
            return None
        self.slot += size * self._seat.count
        if unfilled := set(range(size)).difference(*(rows for rows, _ in found)):
            self._filler = self._filler or self._stream.recipe.filler(tokenize(self._stream, []))
            found += [(range(row, row + 1), self._filler) for row in unfilled]
        return _merge(found)

    def _take_real(self, size: int) -> Blocks | None:
        found: list[tuple[range, Blocks]] = []
        passed, missing = 0, size
        while missing and ((more := self._find(missing)) or self._has_more()):
            found += [(range(rows.start + passed, rows.stop + passed, rows.step), blocks) for rows, blocks in more]
            self.slot += missing * self._seat.count
            passed += missing
            missing -= sum(len(rows) for rows, _ in more)
        return _merge(found) if found else None

    def _find(self, size: int) -> list[tuple[range, Blocks]]:
        """The real blocks among our next `size` slots, each run of them with its rows in the batch."""
        seat, period, found = self._seat, len(self.lanes), []
        first = self.slot + (seat.index - self.slot) % seat.count
        for offset in range(min(period, size)):
            block, lane = divmod(first + offset * seat.count, self._lane_count)
            rows = range(offset, size, period)
            while rows and (blocks := self.lanes[lane].take(block, self._stride, len(rows))):
                count = len(blocks.tokens)
                found.append((rows[:count], blocks))
                rows, block = rows[count:], block + count * self._stride
        return found

    def _has_more(self) -> bool:
        return any(lane.has(next_block(self.slot, number, self._lane_count)) for number, lane in self.lanes.items())

    def _entered(self, window: Window) -> None:
        lane, lanes, seat = window.bookmark.lane, self._lane_count, self._seat
        self._bookmarks.add(window.bookmark)
        first_slot = window.bookmark.first_block * lanes + lane
        if first_slot >= self._first_slot and first_slot % seat.count == seat.index:
            self._stats.add(window.stats)
        if self._meeting:
            if lane % seat.count == seat.index:
                self._meeting.publish_bookmarks(self._bookmarks.by_lane[lane])
            reach = max((ours.known_blocks - 1) * lanes + number for number, ours in self.lanes.items())
            self._meeting.publish_reach(reach, all(ours.is_known_in_full for ours in self.lanes.values()))


def _merge(found: list[tuple[range, Blocks]]) -> Blocks:
    if len(found) == 1 and found[0][1].tokens[0]:  # the filler is used again, so it is never handed out itself
        return found[0][1]
    order = np.argsort([row for rows, _ in found for row in rows])
    parts = [blocks for _, blocks in found]
    return Blocks(
        {name: np.concatenate([part.fields[name] for part in parts])[order] for name in parts[0].fields},
        [count for part in parts for count in part.tokens],
        [count for part in parts for count in part.targets],
    )
