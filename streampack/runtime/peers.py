"""What this process keeps in the store: a heartbeat, the passes that it has begun, and their keys."""

import atexit
import os
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from .._util.threads import STALL_SECONDS, Pool, pause
from .store import Store

HEARTBEAT_SECONDS = 1.0
RECENT_OPENINGS = 64

_PASSES_KEPT = 8  # after the slowest rank has gone past them
_BEATS_A_SWEEP = 5


@dataclass
class Visit:
    """One rank's part in one pass. It outlives a loop, since another loop may go through the same pass."""

    rank: int
    ranks: int
    keys: set[str] = field(default_factory=set)
    published: tuple[bool, int] = (False, -(1 << 62))
    number: int = 0  # of passes that this process had begun when it last joined this one
    users: WeakSet[Any] = field(default_factory=WeakSet)


class Peers:
    """This process's line to the others.

    torchrun's store outlives a restart of the workers. So what another rank says of itself counts only once its
    heartbeat has been seen to change.
    """

    def __init__(self, store: Store, process_rank: int) -> None:
        self.store, self.process_rank = store, process_rank
        self.openings: dict[str, None] = {}  # each place at which a loop has begun
        self._instances: Counter[str] = Counter()
        self._visits: dict[tuple[str, int], Visit] = {}
        self._passes = 0
        self.began = time.time()
        self._beating: set[str] = set()
        self._last_beats: dict[str, Any] = {}
        self._farewells: list[str] = []
        self._process = os.getpid()
        self._heart = Pool(1)
        atexit.register(self._wait_for_farewells)

    def name_stream(self, digest: str) -> str:
        """Two datasets can look alike and differ, in a text function say, so they are also counted."""
        self._instances[digest] += 1
        return f"{digest}.{self._instances[digest]}"

    def visit(self, name: str, rank: int, ranks: int, user: Any) -> Visit:
        self.store.forget()
        if (visit := self._visits.get((name, rank))) is None:
            visit, self._passes = Visit(rank, ranks), self._passes + 1
        visit.number = self._passes
        visit.users.add(user)
        self._visits[name, rank] = visit
        return visit

    def open(self, opening: str, rank: int) -> None:
        self.openings.pop(opening, None)
        self.openings[opening] = None
        self.store.put(f"openings/{rank}", list(self.openings)[-RECENT_OPENINGS:])

    def beat(self, rank: int, ranks: int) -> None:
        if not self._beating:
            self._heart.submit(self._keep_beating)
        self._beating = self._beating | {heartbeat_key(rank, ranks)}

    def _keep_beating(self) -> None:
        while True:
            for _ in range(_BEATS_A_SWEEP):
                for key in self._beating:
                    self.store.put(key, [time.time(), self._passes])
                pause(HEARTBEAT_SECONDS)
            with suppress(RuntimeError):
                self._sweep()

    def _sweep(self) -> None:
        """Delete our keys of the passes that every rank has long left."""
        visits = dict(self._visits)
        old = {
            at: visit for at, visit in visits.items() if not visit.users and visit.number + _PASSES_KEPT <= self._passes
        }
        keys = {
            heartbeat_key(rank, ranks) for ranks in {visit.ranks for visit in old.values()} for rank in range(ranks)
        }
        before, self._last_beats = self._last_beats, self.store.get(keys)
        fresh = [beat[1] for key, beat in self._last_beats.items() if before.get(key, beat) != beat]
        for at, visit in old.items() if len(fresh) == len(keys) else ():
            if not visit.users and visit.number + _PASSES_KEPT <= min(fresh):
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


def heartbeat_key(rank: int, ranks: int) -> str:
    return f"alive/{ranks}/{rank}"
