"""The job's key-value store, which may be slow, frozen or gone, and the ranks' heartbeats in it."""

import json
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .._util.threads import Pool, pause
from ..errors import logger

T = TypeVar("T")

PEER_TIMEOUT = 30.0
HEARTBEAT_SECONDS = 1.0


class Store:
    """torch's calls to a store block for as long as its host is frozen, so they run on a thread of their own.

    A store that is gone or does not answer gives a RuntimeError.
    """

    def __init__(self, connect: Callable[[], Any]) -> None:
        self.timeout = PEER_TIMEOUT
        self._connect = connect
        self._store: Any = None
        self._thread, self._lock = Pool(1), threading.Lock()
        self._stuck: Future[Any] | None = None  # a call that was given up on
        self._unsent: dict[str, str | None] = {}  # None deletes the key
        self._present: set[str] = set()
        self._heart, self._heart_lock = Pool(1), threading.Lock()
        self._beating: dict[str, Any] = {}  # the notes, by key

    def put(self, key: str, value: Any) -> None:
        """What cannot be sent now goes with the next call. Only a rank that has to wait needs to know."""
        self.put_all({key: value})

    def put_all(self, values: Mapping[str, Any]) -> None:
        self._unsent.update({f"streampack/{key}": json.dumps(value) for key, value in values.items()})
        with suppress(RuntimeError):
            self._call(lambda store: None)

    def delete(self, keys: Iterable[str]) -> None:
        self._unsent.update(dict.fromkeys(f"streampack/{key}" for key in keys))
        self.forget()

    def get(self, keys: Iterable[str]) -> dict[str, Any]:
        """The values that are there."""
        full = {f"streampack/{key}": key for key in keys}

        def get(store: Any) -> dict[str, Any]:
            # Asking for a key that is not there would block.
            there = self._present.intersection(full)
            if doubtful := [key for key in full if key not in there]:
                are_all_there = store.check(doubtful)
                there.update(key for key in doubtful if are_all_there or store.check([key]))
                self._present.update(there)
            values = store.multi_get(list(there)) if there else []
            return {full[key]: json.loads(value) for key, value in zip(there, values, strict=True)}

        return self._call(get) if full else {}

    def add(self, key: str) -> int:
        """Count up by one, and give the new count."""
        return int(self._call(lambda store: store.add(f"streampack/{key}", 1)))

    def settle(self, key: str, value: Any) -> Any:
        """The key's value, which is that of the first process to propose one."""
        return json.loads(self._call(lambda store: store.compare_set(f"streampack/{key}", "", json.dumps(value))))

    def forget(self) -> None:
        """Keys that were seen may have been deleted since."""
        self._present = set()

    def beat(self, key: str, note: Any = None) -> None:
        """Rewrite the key every HEARTBEAT_SECONDS from now on, which shows a `Listener` that this process lives."""
        with self._heart_lock:
            was_idle, self._beating[key] = not self._beating, note
            if was_idle:
                self._heart.submit(self._keep_beating)

    def stop_beating(self, key: str) -> None:
        with self._heart_lock:
            self._beating.pop(key, None)

    def _keep_beating(self) -> None:
        while beating := self._beating.copy():
            for key, note in beating.items():
                self.put(key, [time.time(), note])
            pause(HEARTBEAT_SECONDS)

    def _call(self, action: Callable[[Any], T]) -> T:
        with self._lock:
            if self._stuck is None or self._stuck.done():
                began = time.monotonic()
                future: Future[T] = self._thread.submit(self._run, action)
                if wait([future], self.timeout).done:
                    return future.result()
                self._stuck = future
                logger.warning(
                    "streampack: the job's key-value store has not answered for %.0f s. The process that hosts it, "
                    "which is rank 0 or the launcher, may be frozen.",
                    time.monotonic() - began,
                )
        raise RuntimeError("the job's key-value store does not answer")

    def _run(self, action: Callable[[Any], T]) -> T:
        store = self._store = self._store or self._connect()
        for key in list(self._unsent):
            value = self._unsent.pop(key)
            if value is None:
                store.delete_key(key)
            else:
                store.set(key, value)
        return action(store)


class Heartbeat(NamedTuple):
    """What a listener knows of one key."""

    sent_at: float = -math.inf  # by the sender's wall clock
    note: Any = None
    # torchrun's store outlives a restart of the workers, so only a value that was seen to change is known to be new.
    changed_at: float = -math.inf  # by `time.monotonic()`


class Listener:
    """Follows the heartbeats of other processes, from its creation on."""

    def __init__(self, store: Store) -> None:
        self._store, self.began = store, time.monotonic()
        self._heard: dict[str, Heartbeat] = {}

    def listen(self, keys: Collection[str]) -> list[Heartbeat]:
        """The latest of each, in the order of the keys."""
        found, now = self._store.get(keys), time.monotonic()
        for key in keys:
            sent_at, note = found.get(key, (-math.inf, None))
            if sent_at != self._heard.setdefault(key, Heartbeat(sent_at, note)).sent_at:
                self._heard[key] = Heartbeat(sent_at, note, now)
        return [self._heard[key] for key in keys]

    def silence(self, heartbeat: Heartbeat) -> float:
        """The seconds for which it has not changed, as far as this listener knows."""
        return time.monotonic() - max(self.began, heartbeat.changed_at)
