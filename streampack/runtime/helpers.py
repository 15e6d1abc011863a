"""Building a loader's windows in a helper process, so that the training loop keeps the GIL to itself."""

import sys
from collections.abc import Iterator, Sequence
from itertools import count

from .._util.processes import Helper
from ..stream.assistants import Assistants
from ..stream.bookmarks import Bookmark, LaneId
from ..stream.phases import windows
from ..stream.resources import Resources
from ..stream.spec import StreamSpec
from ..stream.windows import Window
from ..tokenization.encoder import Encoder


class Helpers:
    """A loader's helper processes. They stay from one pass to the next, with their engine loaded."""

    def __init__(self, processes: int) -> None:
        if sys.platform != "linux":
            raise ValueError("processes= needs Linux. Leave it out: threads give the same batches.")
        self._processes = processes
        self._helper: Helper | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_helper": None}

    def start(self, spec: StreamSpec) -> Helper:
        if self._helper is None or not self._helper.is_alive:
            self._helper = Helper()
            self._helper.share("tokenizer", spec.encoder, spec.tokenizer, spec.tokenizer.reference)
            self._helper.post(_start, spec.encoder, self._processes - 1)
        return self._helper

    def begin(self, spec: StreamSpec, threads: int, lanes_held: int) -> "HelperWindows":
        helper = self.start(spec)
        helper.share("spec", spec)
        helper.post(_begin, threads, lanes_held)
        return HelperWindows(helper)

    def close(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper = None


class HelperWindows:
    """The windows of one consumer."""

    def __init__(self, helper: Helper) -> None:
        self._helper, self._has_failed = helper, False

    def of(
        self, spec: StreamSpec, lane: LaneId, start: Bookmark | None, earlier: Sequence[Bookmark]
    ) -> Iterator[Window]:
        """As `phases.windows`."""
        for number in count():
            try:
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
    _resources = Resources(threads, lanes_held, _assistants)
    _lanes.clear()


def _next_window(number: int, start: tuple[StreamSpec, LaneId, Bookmark | None, Sequence[Bookmark]] | None) -> Window:
    assert _resources is not None
    if start:
        _lanes[number] = windows(*start, _resources)
    return next(_lanes[number])
