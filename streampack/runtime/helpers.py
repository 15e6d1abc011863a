"""Building a loader's windows in a helper process, so that the training loop keeps the GIL to itself."""

import os
import sys
from collections.abc import Iterator, Sequence
from itertools import count

from .._util.processes import Helper
from .._util.threads import cached
from ..blocks.function_checks import check_trials, try_functions
from ..blocks.phases import windows
from ..blocks.spec import StreamSpec
from ..blocks.windows import Window
from ..order.assistants import Assistants
from ..order.bookmarks import Bookmark, LaneId
from ..order.resources import Resources
from ..tokenization.encoder import Encoder


class Helpers:
    """A loader's helper processes. They stay from one pass to the next, with their engine loaded."""

    def __init__(self, processes: int) -> None:
        if sys.platform != "linux":
            raise ValueError("processes= needs Linux. Leave it out: threads give the same batches.")
        self._processes = processes
        self._helper: Helper | None = None
        self._user: HelperWindows | None = None
        self._surroundings: object = None  # that the helper has inherited

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_helper": None, "_user": None, "_surroundings": None}

    def start(self, spec: StreamSpec) -> Helper:
        surroundings = os.getcwd(), dict(os.environ), list(sys.path)
        is_taken = self._user is not None and not self._user.is_closed  # by another loop, which keeps it
        if self._helper is None or not self._helper.is_alive or is_taken or surroundings != self._surroundings:
            self._helper, self._user, self._surroundings = Helper(), None, surroundings
            self._helper.share("tokenizer", spec.encoder, spec.tokenizer, spec.tokenizer.reference)
            self._helper.post(_start, spec.encoder, self._processes - 1)
        return self._helper

    def begin(self, spec: StreamSpec, threads: int, lanes_held: int) -> "HelperWindows":
        helper = self.start(spec)
        helper.forget("spec")  # the variables that its functions refer to may have changed
        helper.share("spec", spec)
        helper.post(_begin, threads, lanes_held)
        self._user = HelperWindows(helper, spec)
        return self._user

    def close(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper = self._user = None


class HelperWindows:
    """The windows of one consumer."""

    def __init__(self, helper: Helper, spec: StreamSpec) -> None:
        self._helper, self._spec = helper, spec
        self._has_failed = self.is_closed = False

    @cached
    def _is_checked(self) -> bool:
        check_trials(self._spec, self._helper.call(try_functions, self._spec))
        return True

    def of(
        self, spec: StreamSpec, lane: LaneId, start: Bookmark | None, earlier: Sequence[Bookmark]
    ) -> Iterator[Window]:
        """As `phases.windows`."""
        for number in count():
            try:
                _ = self._is_checked
                window = [
                    self._helper.call(_next_window, lane.number, None if number else (spec, lane, start, earlier))
                ]
            except BaseException:
                self._has_failed = True
                raise
            is_last = window[0].is_last
            yield window.pop()  # while suspended, this must keep no window alive
            if is_last:
                return

    def close(self) -> None:
        """A helper that is at work, or has failed, may be stuck. A new one is started when it is needed."""
        self.is_closed = True
        if self._helper.is_busy or self._has_failed:
            self._helper.close()


# The rest runs in the helper.

_assistants: Assistants | None = None
_resources: Resources | None = None
_lanes: dict[int, Iterator[Window]] = {}


def _start(encoder: Encoder, assistants: int) -> None:
    global _assistants
    encoder.start_loading()
    _assistants = Assistants(assistants) if assistants else None


def _begin(threads: int, lanes_held: int) -> None:
    global _resources
    if _resources:
        _resources.close()
    if _assistants:
        _assistants.begin()
    _resources = Resources(threads, lanes_held, _assistants)
    _lanes.clear()


def _next_window(number: int, start: tuple[StreamSpec, LaneId, Bookmark | None, Sequence[Bookmark]] | None) -> Window:
    assert _resources is not None
    if start:
        _lanes[number] = windows(*start, _resources)
    return next(_lanes[number])
