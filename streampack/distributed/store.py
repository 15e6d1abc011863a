"""The process group's key-value store."""

import atexit
import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from .._util.threads import STALL_SECONDS, Pool, pause

HEARTBEAT_SECONDS = 1.0


class PeerStore:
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
            pause(HEARTBEAT_SECONDS)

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
