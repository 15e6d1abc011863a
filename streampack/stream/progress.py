"""A position that moves: the one place that says what a pass, `set_epoch` and a loaded state mean."""

import copy
import os
from typing import Any

from ..errors import StateError
from .bookmarks import Bookmarks, newest_before
from .consumer import Consumer
from .definition import Stream
from .loop import Loop
from .peers import Meeting
from .state import Position, read_states, write_state
from .stats import Stats


class Progress:
    def __init__(self, stream: Stream, lanes: int | None) -> None:
        self._stream, self._chosen_lanes, self._lanes = stream, lanes, lanes
        self.stats = Stats()
        self.pass_number = 0
        self._slot = 0  # after the last batch that was used
        self._bookmarks = Bookmarks()
        self._worker: list[int] | None = None
        self.has_moved = False  # since it was last put somewhere
        self.is_just_loaded = False
        self._epoch: int | None = None  # the last that was selected
        self._epochs_behind = 0  # how far the caller's count of epochs lags the passes
        self._loop: Loop | None = None
        self._consumer: Consumer | None = None
        self._meeting: Meeting | None = None
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loop": None, "_consumer": None, "_meeting": None}

    def fork(self) -> "Progress":
        """Another that stands at the same position and moves by itself."""
        other = copy.copy(self)
        other.stats, other._bookmarks = Stats(), copy.deepcopy(self._bookmarks)
        return other

    def close(self) -> None:
        """Stop reading ahead. The position stays."""
        if self._consumer:
            self._consumer.close()
        self._consumer = None

    def restart(self, pass_number: int) -> None:
        self.close()
        self.pass_number, self._slot, self._bookmarks, self._meeting = pass_number, 0, Bookmarks(), None
        self._worker, self.is_just_loaded, self.has_moved = None, False, False

    def select(self, epoch: int) -> None:
        """Go to the start of a pass, unless we are in it, or that would undo a resume.

        A resumed loop often counts its epochs from 0 again. Its numbers then stand for the passes from the loaded
        one on, for as long as they count up: taking them literally would repeat data.
        """
        last, self._epoch = self._epoch, epoch
        if self.is_just_loaded:
            self.count_from(self.pass_number)
        elif last is None or epoch - last not in (0, 1):
            self._epochs_behind = 0
        if epoch + self._epochs_behind != self.pass_number:
            self.restart(epoch + self._epochs_behind)

    def count_from(self, pass_number: int) -> None:
        """Let the epoch that was last selected stand for a pass that was resumed."""
        self._epochs_behind = 0 if self._epoch is None else max(0, pass_number - self._epoch)

    def load(self, states: Any) -> None:
        position = read_states(self._stream, states)
        if None not in (position.lanes, self._chosen_lanes) and position.lanes != self._chosen_lanes:
            raise StateError(
                f"This state belongs to another stream. What changed: lanes (was {position.lanes}, is "
                f"{self._chosen_lanes}). Leave lanes= out: the state keeps it."
            )
        self.restart(position.pass_number)
        self._slot, self._lanes, self._worker = position.slot, position.lanes or self._chosen_lanes, position.worker
        self._bookmarks, self.is_just_loaded = Bookmarks(position.bookmarks), True
        self.count_from(self.pass_number)  # torchdata loads only once the loop has begun, after `set_epoch`

    def state(self) -> dict[str, Any]:
        lanes = self._lanes or 0
        if self._meeting and self._process == os.getpid():
            held = self._consumer.lanes if self._consumer else ()
            for history in self._meeting.bookmarks(lane for lane in range(lanes) if lane not in held):
                if bookmark := newest_before(history, self._slot, lanes):
                    self._bookmarks.add(bookmark)
        found = (self._bookmarks.before(self._slot, lane, lanes) for lane in sorted(self._bookmarks.by_lane))
        bookmarks = [bookmark for bookmark in found if bookmark]
        return write_state(self._stream, Position(self.pass_number, self._slot, self._lanes, self._worker, bookmarks))

    def begin(self, loop: Loop) -> None:
        seat = loop.seat
        worker = [seat.index, seat.count] if seat.is_worker else None
        if self._worker not in (None, worker):
            raise StateError(
                f"This state is that of DataLoader worker {self._worker[0]} of {self._worker[1]} over all ranks, "
                "and fits only that one. Resume with the same ranks and workers, each rank from its own state. "
                "PackedLoader's state fits any."
            )
        if self._process != os.getpid():
            self._process, self._consumer, self._meeting = os.getpid(), None, None
        if self._consumer and self._loop and (self._loop.seat != seat or self._consumer.slot != self._slot):
            self.close()
        self._loop, self._worker = loop, worker

    def take(self, size: int) -> Any:
        """The next batch; or None, at the end of the pass, after which the next pass is due."""
        loop = self._loop
        assert loop is not None
        self.is_just_loaded = False
        try:
            consumer = self._consumer or self._open(loop)
            before = consumer.slot
            batch = consumer.take(size)
        except BaseException:
            self.close()  # its lanes may be past the position; another try starts from the bookmarks
            raise
        self._slot = before if batch is not None and loop.looks_ahead() else consumer.slot
        # Workers end one by one, so each stays in its pass until their loader starts another.
        if batch is None and not loop.seat.is_worker:
            self.restart(self.pass_number + 1)
        self.has_moved = True
        return batch

    def end_loop(self) -> None:
        """The loop has been told that it is over, so it will use the batch that it holds."""
        if self._consumer:
            self._slot = self._consumer.slot

    def _open(self, loop: Loop) -> Consumer:
        self._lanes = lanes = self._lanes or loop.seat.count
        consumer = Consumer(self._stream, self.pass_number, self._slot, lanes, loop, self._bookmarks, self.stats)
        self._consumer, self._meeting = consumer, consumer.meeting
        return consumer
