"""One rank makes a look-up, and the others take its result from the store."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash

from .._util.packed_json import pack, unpack
from .._util.threads import pause, report
from .store import Listener, Store

_LARGEST_VALUE = 7 << 20  # torch's store drops a connection that sends more than 8 MB
_SILENCE = 20.0  # after which the rank that is looking something up counts as dead


class SharedLookups:
    """Whichever rank asks first does the work, so no rank has to take part. If it dies, another takes over.

    A process's second look-up of the same thing is shared with the others' second, since the answer may be new.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._process = store, os.getpid()
        self._asked: Counter[str] = Counter()

    def __call__(self, what: str, compute: Callable[[], Any]) -> Any:
        if os.getpid() != self._process:  # a forked child has no thread for the store
            return compute()
        self._asked[what] += 1
        key = f"lookup/{xxhash.xxh3_128_hexdigest(what.encode())}/{self._asked[what]}"
        turn, found = 0, None
        with suppress(RuntimeError):  # without the store, each rank does its own
            while self._store.add(f"{key}/{turn}/askers") > 1 and (found := self._wait(f"{key}/{turn}")) is None:
                turn += 1
        if found:
            return unpack(found)
        return self._compute(f"{key}/{turn}", compute)

    def _compute(self, key: str, compute: Callable[[], Any]) -> Any:
        packed = ""
        self._store.beat(f"{key}/alive")
        try:
            result = compute()
            packed = pack(result)
            return result
        finally:
            self._store.put(f"{key}/result", packed if len(packed) <= _LARGEST_VALUE else "")
            self._store.stop_beating(f"{key}/alive")

    def _wait(self, key: str) -> str | None:
        """The packed result, or None if the other rank has died. After its failure it is "", and each rank tries."""
        listener = Listener(self._store)
        while not (found := self._store.get([f"{key}/result"])):
            (heartbeat,) = listener.listen([f"{key}/alive"])
            if listener.silence(heartbeat) > _SILENCE:
                return None
            report("waiting for the rank that looks up the files")
            pause(min(1.0, 0.01 + (time.monotonic() - listener.began) / 10))
        return str(found[f"{key}/result"])
