"""What the ranks of one pass tell each other. None of it is a collective."""

import atexit
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any
from weakref import WeakSet

from .._util.threads import LONGEST_WAIT, STALL_SECONDS, Pool, pause
from ..errors import StreamPackError, logger, warn_once
from ..order.bookmarks import Bookmark
from ..state.codec import read_bookmarks, write_bookmarks
from .store import HEARTBEAT_SECONDS, Listener, Store

_RECENT_OPENINGS = 64
_PASSES_KEPT = 8  # after the slowest rank has gone past them
_SWEEP_SECONDS = 5.0
_MOST_FILLER = 0.05
_LEAST_STEPS = 20  # in a shorter pass, the last step alone makes much filler


@dataclass
class Visit:
    """One rank's part in one pass. It outlives a loop, since another loop may go through the same pass."""

    ranks: int
    keys: set[str] = field(default_factory=set)
    published: tuple[bool, int] = (False, -(1 << 62))
    number: int = 0  # of passes that this process had begun when it last joined this one
    users: WeakSet[Any] = field(default_factory=WeakSet)

    def is_long_before(self, passes: int) -> bool:
        return not self.users and self.number + _PASSES_KEPT <= passes


class Peers:
    """What this process keeps in the store: a heartbeat, the passes that it has begun, and their keys."""

    def __init__(self, store: Store, process_rank: int) -> None:
        self.store, self.process_rank = store, process_rank
        self.openings: dict[str, None] = {}  # each place at which a loop has begun
        self._instances: Counter[str] = Counter()
        self._visits: dict[tuple[str, int], Visit] = {}
        self._passes = 0
        self.began = time.time()
        self._heartbeats: set[str] = set()  # one for each rank and world size that it has had
        self._farewells: list[str] = []
        self._process = os.getpid()
        Pool(1).submit(self._keep_sweeping)
        atexit.register(self._wait_for_farewells)

    def name_stream(self, digest: str) -> str:
        """Two datasets can look alike and differ, in a text function say, so they are also counted."""
        self._instances[digest] += 1
        return f"{digest}.{self._instances[digest]}"

    def visit(self, name: str, rank: int, ranks: int, user: Any) -> Visit:
        self.store.forget()
        if (visit := self._visits.get((name, rank))) is None:
            visit, self._passes = Visit(ranks), self._passes + 1
        visit.number = self._passes
        visit.users.add(user)
        self._visits[name, rank] = visit
        self._heartbeats.add(_heartbeat_key(rank, ranks))
        for key in self._heartbeats.copy():
            self.store.beat(key, note=self._passes)
        return visit

    def open(self, opening: str, rank: int) -> None:
        self.openings.pop(opening, None)
        self.openings[opening] = None
        self.store.put(f"openings/{rank}", list(self.openings)[-_RECENT_OPENINGS:])

    def _keep_sweeping(self) -> None:
        """Delete our keys of the passes that every rank has long left."""
        listener = Listener(self.store)
        while True:
            pause(_SWEEP_SECONDS)
            old = {at: visit for at, visit in self._visits.copy().items() if visit.is_long_before(self._passes)}
            sizes = {visit.ranks for visit in old.values()}
            with suppress(RuntimeError):
                heartbeats = listener.listen([_heartbeat_key(rank, size) for size in sizes for rank in range(size)])
                slowest = min((beat.note if beat.changed_at > listener.began else 0 for beat in heartbeats), default=0)
                for at, visit in old.items():
                    if visit.is_long_before(slowest):
                        del self._visits[at]
                        self.store.delete(visit.keys)

    def stay_for(self, keys: list[str]) -> None:
        """Rank 0 may host the store, so it must not exit before the others have read the end of the pass."""
        if self.process_rank == 0:
            self._farewells = keys

    def _wait_for_farewells(self) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        with suppress(RuntimeError):
            while os.getpid() == self._process and len(self.store.get(self._farewells)) < len(self._farewells):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.02)


def _heartbeat_key(rank: int, ranks: int) -> str:
    return f"alive/{ranks}/{rank}"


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
        self._neighbour = Listener(self._store)
        if self._opening:
            peers.open(self._opening, rank)

    def _put(self, key: str, value: Any) -> None:
        self._visit.keys.add(f"{self._name}/{key}")
        self._store.put(f"{self._name}/{key}", value)

    def publish_bookmarks(self, bookmarks: list[Bookmark]) -> None:
        self._put(f"lane/{bookmarks[0].lane}", [write_bookmarks([mark]) for mark in bookmarks])

    def bookmarks(self, lanes: Iterable[int]) -> list[Iterable[Bookmark]]:
        """For each of the lanes that has any: its published bookmarks, the newest first. They are decoded lazily."""
        with suppress(RuntimeError):  # a state without them is slower to resume, and just as exact
            found = self._store.get(f"{self._name}/lane/{lane}" for lane in lanes)
            return [(read_bookmarks(text)[0] for text in reversed(history)) for history in found.values()]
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
        listener = Listener(self._store)
        while self._reach < slot and not self._is_final:
            try:
                awaited = self._read_reach()
                if self._reach >= slot or self._is_final:
                    break
                self.check_agreement()
                self._check_alive(awaited, listener)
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

    def _check_alive(self, awaited: list[int], listener: Listener) -> None:
        heartbeats = listener.listen([_heartbeat_key(rank, self._ranks) for rank in awaited])
        for rank, heartbeat in zip(awaited, heartbeats, strict=True):
            # One that has not beaten since we began may still be starting, so it gets longer.
            patience = self._timeout * (1 if heartbeat.sent_at > self._peers.began else 4)
            if (silence := listener.silence(heartbeat)) > patience:
                raise StreamPackError(
                    f"Rank {rank} has given no sign of life for {silence:.0f} s, while this rank waits "
                    "for it at the end of the pass. It has died, or it does not iterate this loader: for a loader "
                    "on one rank alone, make the dataset with rank=0, world_size=1."
                )
        if (waited := time.monotonic() - listener.began) > max(LONGEST_WAIT, self._timeout):
            raise StreamPackError(f"Rank(s) {awaited[:8]} have not reached this step in {waited:.0f} s.")

    def check_agreement(self) -> None:
        """Raise if the next rank has started something that we have not, and we something that it has not, for long."""
        if self._opening is None or (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + HEARTBEAT_SECONDS
        neighbour, ours = (self._rank + 1) % self._ranks, self._peers.openings
        try:
            theirs = self._store.get([f"openings/{neighbour}"]).get(f"openings/{neighbour}", [])
            (heartbeat,) = self._neighbour.listen([_heartbeat_key(neighbour, self._ranks)])
        except RuntimeError:  # only a rank that has to wait needs the store
            return
        # A rank that is far ahead no longer lists where we are. It checks its own neighbour all the same.
        is_out_of_sight = len(theirs) == _RECENT_OPENINGS and theirs[0] not in ours
        if self._opening in theirs:
            self._opening = None
        elif ours.keys() >= set(theirs) or is_out_of_sight:
            self._disagreeing_since = None
        elif self._disagreeing_since is None:
            self._disagreeing_since = time.monotonic()
        elif now - self._disagreeing_since > self._timeout and heartbeat.changed_at > self._disagreeing_since:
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
