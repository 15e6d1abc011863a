"""What the ranks of one pass tell each other. None of it is a collective."""

import time
from collections.abc import Iterable
from contextlib import suppress
from statistics import fmean
from typing import Any

from .._util.threads import LONGEST_WAIT, STALL_SECONDS
from ..errors import StreamPackError, logger, warn_once
from ..order.bookmarks import Bookmark
from ..state.schema2 import read_bookmark, write_bookmark
from .peers import HEARTBEAT_SECONDS, RECENT_OPENINGS, Peers, heartbeat_key

_MOST_FILLER = 0.05
_LEAST_STEPS = 20  # in a shorter pass, the last step alone makes much filler


class PassCoordinator:
    """Lets the ranks of one pass share their bookmarks, and agree on where the pass ends.

    What they publish is a fact of the stream, so it never goes stale.
    """

    def __init__(self, peers: Peers, name: str, rank: int, ranks: int, timeout: float, slot: int | None) -> None:
        """`slot` is where all the ranks must begin, or None if they need not agree."""
        self._peers, self._store, self._name, self._rank, self._ranks = peers, peers.store, name, rank, ranks
        self._timeout = self._store.timeout = timeout
        self._visit = peers.visit(name, rank, ranks, self)
        self._reach = -1  # the highest slot known to be real
        self._is_final = False
        self._opening = None if slot is None else f"{name}/{slot}"
        self._next_check = 0.0
        self._disagreeing_since: float | None = None
        self._neighbours_beat: Any = None
        if self._opening:
            peers.open(self._opening, rank)
        peers.beat(rank, ranks)

    def _put(self, key: str, value: Any) -> None:
        self._visit.keys.add(f"{self._name}/{key}")
        self._store.put(f"{self._name}/{key}", value)

    def publish_bookmarks(self, bookmarks: list[Bookmark]) -> None:
        self._put(f"lane/{bookmarks[0].lane}", list(map(write_bookmark, bookmarks)))

    def bookmarks(self, lanes: Iterable[int]) -> list[Iterable[Bookmark]]:
        """For each of the lanes that has any: its published bookmarks, the newest first."""
        with suppress(RuntimeError):  # a state without them is slower to resume, and just as exact
            found = self._store.get(f"{self._name}/lane/{lane}" for lane in lanes)
            return [map(read_bookmark, reversed(history)) for history in found.values()]
        return []

    def publish_reach(self, slot: int, is_final: bool, real_slots: int) -> None:
        """Tell the highest real slot that we know of, and whether our lanes have no later one.

        `real_slots` is how many slots would be real if all lanes were as long as ours.
        """
        if (is_final, slot) > self._visit.published:
            self._visit.published = is_final, slot
            self._put(f"reach/{self._rank}", [is_final, slot, real_slots])

    def has_block_from(self, slot: int) -> bool:
        """Whether any lane has a block at or after the slot. Waits until the other ranks have said."""
        began = logged = time.monotonic()
        beats: dict[int, tuple[Any, float]] = {}
        while self._reach < slot and not self._is_final:
            try:
                awaited = self._read_reach()
                if self._reach >= slot or self._is_final:
                    break
                self.check_agreement()
                self._check_alive(awaited, beats, began)
            except RuntimeError as error:
                raise StreamPackError(f"Lost the other ranks while waiting for the end of the pass: {error}") from error
            now = time.monotonic()
            if now - logged > STALL_SECONDS:
                logged = now
                logger.warning("streampack: waited %.0f s for rank(s) %s to reach this step", now - began, awaited[:8])
            time.sleep(min(0.5, 0.001 + (now - began) / 10))
        if self._reach < slot:
            self._put(f"done/{self._rank}", True)
            self._peers.stay_for([f"{self._name}/done/{rank}" for rank in range(self._ranks)])
        return self._reach >= slot

    @property
    def length(self) -> int | None:
        """The slots in the pass, once all ranks have said where their lanes end."""
        return self._reach + 1 if self._is_final else None

    def _read_reach(self) -> list[int]:
        keys = [f"{self._name}/reach/{rank}" for rank in range(self._ranks)]
        found = self._store.get(keys)
        self._reach = max([self._reach, *(reach for _, reach, _ in found.values())])
        awaited = [rank for rank, key in enumerate(keys) if key not in found or not found[key][0]]
        self._is_final = not awaited
        if self._is_final and self._reach >= _LEAST_STEPS * self._ranks:
            _warn_of_filler(1 - fmean(real_slots for _, _, real_slots in found.values()) / (self._reach + 1))
        return awaited

    def _check_alive(self, awaited: list[int], beats: dict[int, tuple[Any, float]], began: float) -> None:
        keys = {rank: heartbeat_key(rank, self._ranks) for rank in awaited}
        found, now = self._store.get(keys.values()), time.monotonic()
        for rank, key in keys.items():
            if rank not in beats or beats[rank][0] != found.get(key):
                beats[rank] = found.get(key), now
            # One that has not beaten since we began may still be starting, so it gets longer.
            if now - beats[rank][1] > self._timeout * (1 if found.get(key, [0])[0] > self._peers.began else 4):
                raise StreamPackError(
                    f"Rank {rank} has given no sign of life for {now - beats[rank][1]:.0f} s, while this rank waits "
                    "for it at the end of the pass. It has died, or it does not iterate this loader: for a loader "
                    "on one rank alone, make the dataset with rank=0, world_size=1."
                )
        if now - began > max(LONGEST_WAIT, self._timeout):
            raise StreamPackError(f"Rank(s) {awaited[:8]} have not reached this step in {now - began:.0f} s.")

    def check_agreement(self) -> None:
        """Raise if the next rank has started something that we have not, and we something that it has not, for long."""
        if self._opening is None or (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + HEARTBEAT_SECONDS
        neighbour, ours = (self._rank + 1) % self._ranks, self._peers.openings
        keys = f"openings/{neighbour}", heartbeat_key(neighbour, self._ranks)
        found: dict[str, Any] = {}
        with suppress(RuntimeError):
            found = self._store.get(keys)
        theirs, beat = found.get(keys[0], []), found.get(keys[1])
        # A rank that is far ahead no longer lists where we are. It checks its own neighbour all the same.
        is_out_of_sight = len(theirs) == RECENT_OPENINGS and theirs[0] not in ours
        if self._opening in theirs:
            self._opening = None
        elif ours.keys() >= set(theirs) or is_out_of_sight:
            self._disagreeing_since = None
        elif self._disagreeing_since is None:
            self._disagreeing_since, self._neighbours_beat = now, beat
        elif now - self._disagreeing_since > self._timeout and beat != self._neighbours_beat:
            raise StreamPackError(
                f"Ranks {self._rank} and {neighbour} are not at the same place in the same stream, so data would be "
                "lost and repeated. Give every rank the same files, tokenizer, seed and settings, and load the "
                "same state on all of them."
            )


def _warn_of_filler(share: float) -> None:
    if share > _MOST_FILLER:
        warn_once(
            f"{share:.0%} of the blocks in this pass are filler, which is padding that teaches the model nothing. Some "
            "ranks ran out of text before the others, as happens when each gets only a few files. To avoid that, pass "
            "epochs=None and train for a fixed number of steps, or write the corpus as more and smaller files.",
            topic="filler",
        )
