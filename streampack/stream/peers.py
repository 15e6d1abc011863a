"""What ranks tell each other through the process group's key-value store. None of it is a collective."""

import atexit
import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ..errors import StreamPackError, logger
from ..threads import Pool, pause
from .bookmarks import Bookmark
from .lane import STALL_SECONDS

_HEARTBEAT_SECONDS = 1.0
_LONGEST_WAIT = 30 * 60.0  # for a rank that is alive; torch.distributed's own default


class Peers:
    """This process's line to the others. torch reports a store that has gone as a RuntimeError."""

    def __init__(self, store: Any, process_rank: int) -> None:
        self.store, self.process_rank = store, process_rank
        self.openings: list[str] = []
        self._instances: Counter[str] = Counter()
        self._present: set[str] = set()
        self._beating: set[str] = set()
        self._farewells: list[str] = []
        self._process = os.getpid()
        self._heart = Pool(1)
        atexit.register(self._wait_for_farewells)

    def name_stream(self, digest: str) -> str:
        """Two datasets can look alike and differ, in a text function say, so they are also counted."""
        self._instances[digest] += 1
        return f"{digest}.{self._instances[digest]}"

    def put(self, key: str, value: Any) -> None:
        with suppress(RuntimeError):  # only a rank that has to wait needs to know
            self.store.set(f"streampack/{key}", json.dumps(value))

    def get(self, keys: Iterable[str]) -> dict[str, Any]:
        """The values that are there. Asking the store for one that is not would block."""
        full = {f"streampack/{key}": key for key in keys}
        if doubtful := [key for key in full if key not in self._present]:
            are_all_there = self.store.check(doubtful)
            self._present.update(key for key in doubtful if are_all_there or self.store.check([key]))
        there = [key for key in full if key in self._present]
        values = self.store.multi_get(there) if there else []
        return {full[key]: json.loads(value) for key, value in zip(there, values, strict=True)}

    def beat(self, key: str) -> None:
        if not self._beating:
            self._heart.submit(self._keep_beating)
        self._beating = self._beating | {key}

    def _keep_beating(self) -> None:
        while True:
            for key in self._beating:
                self.put(key, time.time())
            pause(_HEARTBEAT_SECONDS)

    def stay_for(self, keys: list[str]) -> None:
        """Rank 0 may host the store, so it must not exit before the others have read the end of the pass."""
        if self.process_rank == 0:
            self._farewells = keys

    def _wait_for_farewells(self) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        with suppress(RuntimeError):
            while os.getpid() == self._process and len(self.get(self._farewells)) < len(self._farewells):
                if time.monotonic() > deadline:
                    return
                time.sleep(0.02)


class Meeting:
    """The ranks in one pass of one stream. What they publish is a fact of the stream, so it never goes stale."""

    def __init__(self, peers: Peers, name: str, rank: int, ranks: int) -> None:
        self._peers, self._name, self._rank, self._ranks = peers, name, rank, ranks
        self._timeout = 0.0
        self._published = (False, -(1 << 62))
        self._reach = -1  # the highest slot known to be real
        self._is_final = False
        self._opening: str | None = None
        self._next_check = 0.0
        self._disagreeing_since: float | None = None

    def join(self, slot: int, is_finite: bool, must_agree: bool, timeout: float) -> None:
        self._timeout = timeout
        if is_finite:
            self._peers.beat(f"alive/{self._ranks}/{self._rank}")
        if must_agree:
            self._opening = f"{self._name}/{slot}"
            if self._opening not in self._peers.openings:
                self._peers.openings = [*self._peers.openings[-63:], self._opening]
            self._peers.put(f"openings/{self._rank}", self._peers.openings)

    def publish_bookmarks(self, bookmarks: list[Bookmark]) -> None:
        self._peers.put(f"{self._name}/lane/{bookmarks[0].lane}", [bookmark.to_integers() for bookmark in bookmarks])

    def bookmarks(self, lanes: Iterable[int]) -> list[Iterable[Bookmark]]:
        """For each of the lanes that has any: its published bookmarks, the newest first."""
        with suppress(RuntimeError):  # a state without them is slower to resume, and just as exact
            found = self._peers.get(f"{self._name}/lane/{lane}" for lane in lanes)
            return [map(Bookmark.from_integers, reversed(history)) for history in found.values()]
        return []

    def publish_reach(self, slot: int, is_final: bool) -> None:
        """Tell the highest real slot that we know of, and whether our lanes have no later one."""
        if (is_final, slot) > self._published:
            self._published = is_final, slot
            self._peers.put(f"{self._name}/reach/{self._rank}", self._published)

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
            self._peers.put(f"{self._name}/done/{self._rank}", True)
            self._peers.stay_for([f"{self._name}/done/{rank}" for rank in range(self._ranks)])
        return self._reach >= slot

    def _read_reach(self) -> list[int]:
        keys = [f"{self._name}/reach/{rank}" for rank in range(self._ranks)]
        found = self._peers.get(keys)
        self._reach = max([self._reach, *(reach for _, reach in found.values())])
        awaited = [rank for rank, key in enumerate(keys) if key not in found or not found[key][0]]
        self._is_final = not awaited
        return awaited

    def _check_alive(self, awaited: list[int], beats: dict[int, tuple[Any, float]], began: float) -> None:
        keys = {rank: f"alive/{self._ranks}/{rank}" for rank in awaited}
        found, now = self._peers.get(keys.values()), time.monotonic()
        for rank, key in keys.items():
            if rank not in beats or beats[rank][0] != found.get(key):
                beats[rank] = found.get(key), now
            # One that has never beaten may still be starting, so it gets longer.
            if now - beats[rank][1] > self._timeout * (1 if key in found else 4):
                raise StreamPackError(
                    f"Rank {rank} has given no sign of life for {now - beats[rank][1]:.0f} s, while this rank waits "
                    "for it at the end of the pass. It has died, or it does not iterate this loader: for a loader "
                    "on one rank alone, make the dataset with rank=0, world_size=1."
                )
        if now - began > max(_LONGEST_WAIT, self._timeout):
            raise StreamPackError(f"Rank(s) {awaited[:8]} have not reached this step in {now - began:.0f} s.")

    def check_agreement(self) -> None:
        """Raise if the next rank has started something that we have not, and we something that it has not, for long."""
        if self._opening is None or (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _HEARTBEAT_SECONDS
        neighbour = (self._rank + 1) % self._ranks
        theirs: list[str] = []
        with suppress(RuntimeError):
            theirs = next(iter(self._peers.get([f"openings/{neighbour}"]).values()), [])
        if self._opening in theirs:
            self._opening = None
        elif set(theirs) <= set(self._peers.openings):
            self._disagreeing_since = None
        elif self._disagreeing_since is None:
            self._disagreeing_since = now
        elif now - self._disagreeing_since > self._timeout:
            raise StreamPackError(
                f"Ranks {self._rank} and {neighbour} are not at the same place in the same stream, so data would be "
                "lost and repeated. Give every rank the same files, tokenizer, seed and settings, and load the "
                "same state on all of them."
            )
