"""Background threads that can be cancelled and never keep the process alive.

`ThreadPoolExecutor` joins its threads at exit, so one stuck read would hold a finished job for ever.
"""

import atexit
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any, Generic, TypeVar

from ..errors import StallError, logger

T = TypeVar("T")
U = TypeVar("U")

STALL_SECONDS = 30.0  # a longer wait is logged
LONGEST_WAIT = 30 * 60.0  # without any sign of life; torch.distributed's own default
_EXIT_PATIENCE = 2.0
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_current = threading.local()


def lock_that_forks_wait_for() -> threading.Lock:
    """A forked child would inherit a held lock, but not the thread that is to release it."""
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_pools_lock = lock_that_forks_wait_for()


class Cancelled(BaseException):
    """Unwinds a task whose pool was closed. Not an Exception, so that no handler mistakes it for bad data."""


class Pool:
    """Up to `size` daemon threads that run tasks in the order given."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.activity = "starting"
        self.alive_at = time.monotonic()  # when one of its threads was last known to be working, or will wake up
        self.closed = threading.Event()
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._tasks = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()
        with _pools_lock:
            _pools.add(self)

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        self._tasks.put((future, function, arguments))
        if self.closed.is_set():
            raise Cancelled
        if len(self._threads) < self.size:
            thread = threading.Thread(target=self._work, name="streampack", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        if self._process == os.getpid():  # a forked child has the locks but not the threads
            self.closed.set()
            self._tasks.put(None)

    def join(self, deadline: float) -> None:
        """Wait for a closed pool's threads to end, but not past a `time.monotonic()` deadline."""
        for thread in self._threads if self._process == os.getpid() else ():
            thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        _current.pool = self
        while task := self._tasks.get():
            settle(*task)
            del task  # an idle thread must not keep a window alive
        self._tasks.put(None)  # for the next thread


def settle(future: "Future[T]", function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    """Call the function now, and leave its result or its error in the future."""
    try:
        pause(0)
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)


def pause(seconds: float) -> None:
    """Sleep. On a pool's thread this is a sign of life, and raises Cancelled as soon as that pool is closed."""
    pool: Pool | None = getattr(_current, "pool", None)
    if pool is None:
        if seconds:
            time.sleep(seconds)
        return
    pool.alive_at = max(pool.alive_at, time.monotonic() + seconds)
    if pool.closed.wait(seconds) if seconds else pool.closed.is_set():
        raise Cancelled


def report(activity: str) -> None:
    """Note what this thread is about to do, for the log of a stall. Also a point of cancellation."""
    if pool := getattr(_current, "pool", None):
        pool.activity = activity
        pause(0)


def last_sign_of_life() -> float:
    """Of any pool in this process."""
    with _pools_lock:
        return max(pool.alive_at for pool in _pools)


def relay(activity: str, alive_at: float) -> None:
    """On a pool's thread that waits for another process: note what that is doing, and when it last showed life."""
    if pool := getattr(_current, "pool", None):
        pool.activity, pool.alive_at = activity, max(pool.alive_at, alive_at)


def wait_for(future: "Future[T]", pools: Sequence[Pool], what: str, patience: float | None = None) -> T:
    """The result. A long wait is logged, and ends in a StallError once the pools show no life for `patience` seconds.

    `what` starts the message, as in "no batch".
    """
    began = logged = time.monotonic()
    patience = patience or LONGEST_WAIT
    while not wait([future], min(STALL_SECONDS, patience) / 4).done:
        now, activity = time.monotonic(), pools[0].activity
        if (silence := now - max(began, *(pool.alive_at for pool in pools))) > patience:
            raise StallError(
                f"Gave up on {activity}, which made no progress for {silence:.0f} s. Check that the storage answers, "
                "and that no function of yours is stuck."
            )
        if hasattr(_current, "pool"):  # whoever waits for this thread does the logging
            report(activity)
        elif now - logged >= STALL_SECONDS:
            logged = now
            logger.warning("streampack: %s for %.0f s; still %s", what, now - began, activity)
    return future.result()


def watched(action: Callable[[], T], activity: str, patience: float | None = None) -> T:
    """Run a call that may block on another thread, so that the wait for it can be logged and given up."""
    pool = Pool(1)
    pool.activity = activity
    try:
        return wait_for(pool.submit(action), [pool], "waiting", patience)
    finally:
        pool.close()


@contextmanager
def logging_stall(activity: str) -> Iterator[None]:
    """For a call that has a deadline of its own, and must stay on this thread."""
    message = "streampack: waiting for %.0f s; still %s"
    timer = threading.Timer(STALL_SECONDS, logger.warning, (message, STALL_SECONDS, activity))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def reading_alone(items: Iterator[T]) -> Iterator[T]:
    """The items, which are never None. While one is being made, `is_reading_alone()` is true on that thread."""
    while True:
        before, _current.is_alone = is_reading_alone(), True
        try:
            item = next(items, None)
        finally:
            _current.is_alone = before
        if item is None:
            return
        yield item


def is_reading_alone() -> bool:
    """Whether this thread is running a user's iterable, which must give all its rows and not a worker's part."""
    return getattr(_current, "is_alone", False)


def map_concurrently(function: Callable[[T], U], items: Iterable[T], threads: int = 16) -> list[U]:
    pool = Pool(threads)
    pool.activity = _current.pool.activity if hasattr(_current, "pool") else "reading"
    try:
        return [wait_for(future, [pool], "waiting") for future in [pool.submit(function, item) for item in items]]
    finally:
        pool.close()


def prefetch(items: Iterator[T], pool: Pool, count: int = 1) -> Iterator[T]:
    """The items, of which the next `count` are always in the making on a pool, from now on."""

    def several() -> tuple[list[T], Exception | None]:
        found: list[T] = []
        try:
            found.extend(islice(items, count))
        except Exception as error:  # it is raised in its place, after the items before it
            return found, error
        return found, None

    def results(coming: "Future[tuple[list[T], Exception | None]]") -> Iterator[T]:
        has_more = True
        while has_more:
            found, error = coming.result()
            if has_more := len(found) == count and not error:
                coming = pool.submit(several)
            yield from found
        if error:
            raise error

    return results(pool.submit(several))


@atexit.register
def _stop_all() -> None:
    # A thread that returns from native code while the interpreter shuts down can abort the process.
    pools = list(_pools)
    for pool in pools:
        pool.close()
    deadline = time.monotonic() + _EXIT_PATIENCE
    for pool in pools:
        pool.join(deadline)


class cached(Generic[T]):
    """`cached_property` without its lock, which before Python 3.12 all instances share, across a fork too."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
