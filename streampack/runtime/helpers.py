"""Building a loader's windows in a helper process, so that the training loop keeps the GIL to itself."""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from .._util.processes import Helper
from .._util.threads import cached
from ..blocks.phases import LaneWindows
from ..blocks.spec import SourceSpec, StreamSpec
from ..blocks.windows import Window
from ..corpus.assistants import Assistants
from ..corpus.functions import first_rows, result_for
from ..corpus.resources import Resources
from ..errors import StreamPackError
from ..formats.reader import RawRows
from ..order.bookmarks import Bookmark, LaneId
from ..tokenization.encoder import Encoder


class Helpers:
    """A loader's helper processes. They stay from one pass to the next, with their engine loaded."""

    def __init__(self, processes: int) -> None:
        if sys.platform != "linux":
            raise ValueError("processes= needs Linux. Leave it out: threads give the same batches.")
        self._processes = processes
        self._helper: Helper | None = None
        self._surroundings: object = None  # that the helper has inherited
        self.engine: str | None = None  # that made the first window of a lane

    def start(self, spec: StreamSpec) -> Helper:
        surroundings = os.getcwd(), dict(os.environ), list(sys.path)
        if self._helper is None or not self._helper.is_alive or surroundings != self._surroundings:
            self._helper, self._surroundings = Helper(), surroundings
            self._helper.share("tokenizer", spec.encoder, spec.tokenizer, spec.tokenizer.reference)
            self._helper.post(_start, spec.encoder, self._processes - 1)
        return self._helper

    def begin(self, spec: StreamSpec, threads: int, lanes_held: int) -> "HelperWindows":
        helper = self.start(spec)
        helper.forget("spec")  # the variables that its functions refer to may have changed
        helper.share("spec", spec)
        helper.post(_begin, threads, lanes_held)
        return HelperWindows(helper, spec, partial(setattr, self, "engine"))

    def close(self) -> None:
        if self._helper:
            self._helper.close()
        self._helper = None


class HelperWindows:
    """The windows of one consumer."""

    def __init__(self, helper: Helper, spec: StreamSpec, note_engine: Callable[[str], None]) -> None:
        self._helper, self._spec, self._note_engine = helper, spec, note_engine
        self._has_failed = False

    @cached
    def _is_checked(self) -> bool:
        check_trials(self._spec, self._helper.call(try_functions, self._spec))
        return True

    def of(self, spec: StreamSpec, lane: LaneId, start: Bookmark | None) -> Iterator[Window]:
        """As `LaneWindows`."""
        for number in count():
            try:
                _ = self._is_checked
                *window, engine = self._helper.call(_next_window, lane.number, None if number else (spec, lane, start))
            except BaseException:
                self._has_failed = True
                raise
            if engine:
                self._note_engine(engine)
            is_last = window[0].is_last
            yield window.pop()  # while suspended, this must keep no window alive
            if is_last:
                return

    def close(self) -> None:
        """A helper that is at work, or has failed, may be stuck. A new one is started when it is needed."""
        if self._helper.is_busy or self._has_failed:
            self._helper.close()


def loaded_engine(spec: StreamSpec) -> str | None:
    """The name of the one that this process tokenizes with. Token files need none."""
    encoders = (spec.encoder_of(source) for source in spec.active if not source.corpus.has_tokens)
    return next((encoder.engine.name for encoder in encoders if encoder.is_loaded), None)


class Trial(NamedTuple):
    """A source's first rows, and what its functions made of them in the helper."""

    rows: RawRows
    result: str


def try_functions(spec: StreamSpec) -> list[Trial | None]:
    """In the helper: one for each active source that runs Python on its rows."""
    return [Trial(rows, _result(each, rows)) if (rows := _first_rows(each)) else None for each in spec.active]


def check_trials(spec: StreamSpec, trials: list[Trial | None]) -> None:
    """Raise unless the user's functions give the same in the helper as here.

    A helper imports modules anew, so it lacks what the script has set in them.
    """
    for source, trial in zip(spec.active, trials, strict=True):
        if trial and trial.result != _result(source, trial.rows):
            raise StreamPackError(
                f"The text= function or the processor of {source.name} gives another result in a helper process than "
                "here. A helper imports your modules anew, so it does not see values that your script has set in them. "
                "Give the function those values as arguments, with functools.partial or a lambda, or pass processes=0."
            )


def _first_rows(source: SourceSpec) -> RawRows | None:
    runs_python = callable(source.corpus.options.text) or (source.processor and source.processor.convert)
    return first_rows(source.corpus) if runs_python else None


def _result(source: SourceSpec, rows: RawRows) -> str:
    return result_for(rows, source.corpus, source.processor.convert if source.processor else None)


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


def _next_window(number: int, start: tuple[StreamSpec, LaneId, Bookmark | None] | None) -> tuple[Window, str | None]:
    assert _resources is not None
    if start:
        _lanes[number] = LaneWindows(*start, _resources)
    return next(_lanes[number]), loaded_engine(start[0]) if start else None
