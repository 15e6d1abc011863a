"""Moving a long run's reading and tokenizing to a helper process, when the user has not said where it is to run.

A thread that builds windows holds the GIL for about half of its time, and a loop that is busy in Python waits for all
of that. But a helper takes a second to start, and has an engine of its own in memory. So every run begins on threads:

    threads   [window 0][window 1][window 2][window 3]
    helper                        start, [window 2][window 3][window 4][window 5] ...
                                         compared by their checksums   handed out

A window follows from its bookmark, so the move changes no batch. If the helper fails, the threads go on from the last
bookmark.
"""

import io
import logging
import os
import sys
import time
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle

from .._util.processes import Helper
from .._util.threads import Pool, pause
from ..blocks.phases import LaneWindows
from ..blocks.spec import StreamSpec
from ..blocks.windows import Window
from ..corpus.resources import Resources
from ..errors import StreamPackError, _warned, logger
from ..order.bookmarks import Bookmark, LaneId
from ..storage.base import EditedFileError

LONG_RUN_SECONDS = 10.0  # that the windows have been ready before they were needed
LEAST_COST = 0.002  # the CPU time of building them, as a share of the run's time
_MOST_ROUNDS = 3  # of catching up in the background; the loop waits for what is then left
_OF_DATA = {"numpy", "tokenizers"}  # packages whose objects cannot hold any of the user's
_TRUSTED = {
    "streampack",
    "aiohttp",
    "cloudpickle",
    "msgspec",
    "sentencepiece",
    "tiktoken",
    "transformers",
    *sys.stdlib_module_names,
}


def can_start_helpers() -> bool:
    """In a frozen or embedded program, `sys.executable` would start that program once more."""
    is_python = os.path.basename(sys.executable or "").startswith("python") and not hasattr(sys, "frozen")
    return sys.platform == "linux" and is_python


class _Follower:
    """One lane, in a process that may not have built the windows before."""

    def __init__(self, spec: StreamSpec, lane: LaneId, start: Bookmark | None, resources: Resources) -> None:
        self._windows = LaneWindows(spec, lane, start, resources)
        self._last: Bookmark | None = None

    def catch_up(self, mark: Bookmark) -> None:
        while not self._last or self._last.window < mark.window:
            self._last = next(self._windows).bookmark
        if self._last != mark:
            raise StreamPackError(f"Window {mark.window} of lane {mark.lane} came out differently when built again.")

    def after(self, mark: Bookmark | None) -> Window:
        if mark:
            self.catch_up(mark)
        self._last = (window := next(self._windows)).bookmark
        return window


class AutomaticHelper:
    """The windows of one consumer. Apart from `of` and `close`, all of it runs on the thread that builds them."""

    def __init__(self, spec: StreamSpec, resources: Resources, lanes_held: int) -> None:
        self._spec, self._resources, self._lanes_held = spec, resources, lanes_held
        self._here: dict[LaneId, _Follower] = {}
        self._last: dict[LaneId, Bookmark | None] = {}  # of the lanes that go on
        self._helper: Helper | None = None
        self._background = Pool(1)
        self._catching_up: Future[None] | None = None
        self._rounds = self._behind = 0  # the second counts the windows since the last round began
        self._began, self._busy, self._cpu = time.monotonic(), 0.0, 0.0
        self._may_move, self.has_moved = True, False

    def of(self, spec: StreamSpec, lane: LaneId, start: Bookmark | None) -> Iterator[Window]:
        """As `LaneWindows`."""
        self._here[lane], self._last[lane] = _Follower(spec, lane, start, self._resources), None
        return iter(partial(self._next, lane), None)

    def close(self) -> None:
        self._background.close()
        if self._helper:
            self._helper.close()

    def _next(self, lane: LaneId) -> Window:
        if self._catching_up and self._catching_up.done():
            self._end_round(self._catching_up)
        window = (self.has_moved and self._from_helper(lane)) or self._from_here(lane)
        self._last[lane] = window.bookmark
        if window.is_last:
            del self._last[lane]
        if self._may_move and not self._catching_up and self._is_worth_moving():
            self._begin_round()
        return window

    def _from_here(self, lane: LaneId) -> Window:
        began, cpu = time.monotonic(), time.thread_time()
        if lane not in self._here:
            self._here[lane] = _Follower(self._spec, lane, self._last[lane], self._resources)
        window = self._here[lane].after(self._last[lane])
        self._busy, self._cpu = self._busy + time.monotonic() - began, self._cpu + time.thread_time() - cpu
        self._behind += 1
        return window

    def _from_helper(self, lane: LaneId) -> Window | None:
        assert self._helper is not None
        try:
            return self._helper.call(_window_after, lane, self._last[lane])
        except EditedFileError:  # only the helper knows what the file held
            raise
        except Exception as error:  # a fault of the data comes again here, but stale credentials do not
            self._stay(f"the helper process has failed. {error}", logging.WARNING)
            return None

    def _is_worth_moving(self) -> bool:
        """It is not for a loop that waits for its data anyway, nor for one that takes minutes over a window."""
        seconds = time.monotonic() - self._began
        is_long = seconds - self._busy >= LONG_RUN_SECONDS and self._cpu >= LEAST_COST * seconds
        return is_long and bool(self._last) and all(self._last.values())

    def _begin_round(self) -> None:
        """In a compressed file, the helper may take minutes to get to the place."""
        try:
            if not self._helper:
                _OwnCodeOnly(io.BytesIO()).dump(self._spec)
                self._helper = Helper()
                weakref.finalize(self._helper, self._resources.close)  # at exit, or its end would pass for a failure
                pause(0)  # `close` may have come too early to see it
                self._helper.post(_begin, self._spec, self._resources.threads, self._lanes_held, set(_warned))
            self._catching_up = self._background.submit(self._helper.call, _catch_up, dict(self._last))
            self._rounds, self._behind = self._rounds + 1, 0
        except Exception as error:
            self._stay(f"no helper process can do that. {error}")
        except BaseException:
            self.close()
            raise

    def _end_round(self, ended: "Future[None]") -> None:
        self._catching_up = None
        if error := ended.exception():
            self._stay(f"no helper process can do that. {error}")
        elif self._behind <= len(self._last) or self._rounds == _MOST_ROUNDS:
            logger.info("streampack: a helper process reads and tokenizes from here on. processes=0 prevents that.")
            self._here, self._may_move, self.has_moved = {}, False, True

    def _stay(self, reason: str, level: int = logging.INFO) -> None:
        logger.log(level, "streampack: this process goes on reading and tokenizing by itself, since %s", reason)
        self._may_move = self.has_moved = False
        self.close()


class _OwnCodeOnly(cloudpickle.Pickler):  # type: ignore[misc]
    """Refuses functions and objects of the user's. They may count their calls, or hold a model that is on a GPU."""

    def reducer_override(self, value: Any) -> Any:
        code = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
        package = (code.__module__ or "builtins").partition(".")[0]
        if package in _OF_DATA:
            return int, ()
        if package not in _TRUSTED:
            raise StreamPackError(f"It would have to run {code.__qualname__}. To allow that, pass processes=1.")
        return super().reducer_override(value)


# The rest runs in the helper.

_begun: tuple[StreamSpec, Resources]
_followers: dict[LaneId, _Follower] = {}


def _begin(spec: StreamSpec, threads: int, lanes_held: int, warned: Collection[str]) -> None:
    global _begun
    _begun = spec, Resources(threads, lanes_held)
    _warned.update(warned)
    with suppress(OSError):  # if memory runs out, Linux is to end this process, which the run can do without
        Path("/proc/self/oom_score_adj").write_text("1000")


def _catch_up(marks: dict[LaneId, Bookmark]) -> None:
    logger.disabled = True  # the threads have said all there is to say of these windows
    try:
        for lane, mark in marks.items():
            if lane not in _followers:
                _followers[lane] = _Follower(_begun[0], lane, mark, _begun[1])
            _followers[lane].catch_up(mark)
    finally:
        logger.disabled = False


def _window_after(lane: LaneId, mark: Bookmark) -> Window:
    _catch_up({lane: mark})
    return _followers[lane].after(mark)
