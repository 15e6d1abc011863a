"""The threads and the memory that all the lanes of a process share. Nothing here changes the order."""

from collections.abc import Callable
from typing import Protocol
from weakref import WeakKeyDictionary

from .._util.threads import Pool, pause
from .assistants import Assistants

_NETWORK_THREADS = 64
_BYTES_FETCHED_AHEAD = 16 << 20
_MOST_HEAVY_READERS = 32
_HEAD_START = 3.0  # seconds, for the first windows


class _Reader(Protocol):
    """Something that can give up its buffers, and will open again by itself."""

    def close(self) -> None: ...


class Resources:
    """One thread reads and packs for all the lanes, so that no user's function runs twice at once."""

    def __init__(self, threads: int, lanes_held: int = 1, assistants: Assistants | None = None) -> None:
        self.threads, self.assistants = threads, assistants
        self.tokenizes_slowly = False  # going by the last job
        self.function_seconds = 0.0  # that the user's Python code has taken on the thread that reads
        self.builder, self.tokenizers, self.network = Pool(1), Pool(threads), Pool(_NETWORK_THREADS)
        self.pools = self.builder, self.tokenizers, self.network
        self._background, self._tasks = Pool(1), set[str]()  # its work is no sign that a batch is coming
        self.bytes_ahead = _BYTES_FETCHED_AHEAD // lanes_held  # that one lane may fetch before it needs them
        self._heavy: WeakKeyDictionary[_Reader, int] = WeakKeyDictionary()  # with their lanes, the longest unused first

    def later(self, name: str, task: Callable[[], None]) -> None:
        """Run a long task that nothing waits for, once for each name. Closing cancels it, and its errors are lost."""
        if not self._tasks:
            self._background.submit(pause, _HEAD_START)
        if name not in self._tasks:
            self._tasks.add(name)
            self._background.submit(task)

    def note_use(self, reader: _Reader, lane: int) -> None:
        """Count a reader that holds much memory. Above the limit, other lanes' readers are closed for now."""
        self._heavy.pop(reader, None)
        self._heavy[reader] = lane
        if (excess := len(self._heavy) - _MOST_HEAVY_READERS) > 0:
            for other in [other for other, owner in self._heavy.items() if owner != lane][:excess]:
                del self._heavy[other]
                other.close()

    def close(self) -> None:
        for pool in (*self.pools, self._background):
            pool.close()
