"""One rank makes a look-up, and the others take its result from the store."""

import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import xxhash

from .._util.packed_json import pack, unpack
from .._util.threads import Pool, pause, report
from .store import Store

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
        heart, packed = Pool(1), ""
        heart.submit(self._beat, key)
        try:
            result = compute()
            packed = pack(result)
            return result
        finally:
            heart.close()
            self._store.put(f"{key}/result", packed if len(packed) <= _LARGEST_VALUE else "")

    def _beat(self, key: str) -> None:
        while True:
            self._store.put(f"{key}/alive", time.time())
            pause(_SILENCE / 10)

    def _wait(self, key: str) -> str | None:
        """The packed result, or None if the other rank has died. After its failure it is "", and each rank tries."""
        began = heard = time.monotonic()
        last = None
        while (now := time.monotonic()) - heard < _SILENCE:
            found = self._store.get([f"{key}/result", f"{key}/alive"])
            if f"{key}/result" in found:
                return str(found[f"{key}/result"])
            if found.get(f"{key}/alive") != last:
                last, heard = found.get(f"{key}/alive"), now
            report("waiting for the rank that looks up the files")
            pause(min(1.0, 0.01 + (now - began) / 10))
        return None
