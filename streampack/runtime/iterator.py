"""A position that moves."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msgspec import structs

from ..blocks.stats import SourceProgress, Stats
from ..errors import StateError
from ..order.bookmarks import Bookmark, Bookmarks, next_block, worth_saving
from ..state import epochs
from ..state.codec import save
from ..state.epochs import Standing
from ..state.records import Jump
from ..state.run import Position, progress_at
from .consumer import Consumer
from .coordinator import PassCoordinator
from .loop import Loop


class StreamIterator:
    """Hands out the batches from a position on. Where it goes between passes is decided in `state.epochs`."""

    def __init__(self, standing: Standing, counts_steps: bool = False) -> None:
        self.stats, self._counts_steps = Stats(), counts_steps
        self._standing = standing  # its slot and bookmarks lag behind those below
        self._slot = standing.position.slot  # after the last batch that was used
        self._gaps = standing.position.history.gaps
        self._bookmarks = Bookmarks(standing.position.bookmarks)
        self._loop: Loop | None = None
        self._consumer: Consumer | None = None
        self._coordinator: PassCoordinator | None = None
        self._held_lanes: frozenset[int] = frozenset()  # by the latest consumer
        self._process = os.getpid()
        self.batches = 0  # that it has handed out
        self.has_ended_loop = self._is_placed = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loop": None, "_consumer": None, "_coordinator": None}

    @property
    def standing(self) -> Standing:
        if self._slot != self._standing.position.slot:
            history = structs.replace(self._standing.position.history, gaps=self._gaps)
            self._update(slot=self._slot, bookmarks=tuple(self._bookmarks), history=history)
        return self._standing

    @property
    def has_begun(self) -> bool:
        """Whether it knows the circumstances of a loop."""
        return self._loop is not None

    @property
    def is_new(self) -> bool:
        """Whether nothing has yet said where it is to stand."""
        return not (self._is_placed or self._standing.has_moved)

    def stay(self) -> None:
        self._is_placed = True

    def load(self, position: Position) -> None:
        self.move(epochs.load(self.standing, position))
        self.stay()

    def move(self, standing: Standing) -> None:
        """Take on the result of an epoch rule."""
        if standing.position is not self._standing.position:
            self.close()
            self._slot, self._bookmarks = standing.position.slot, Bookmarks(standing.position.bookmarks)
            self._gaps, self._coordinator, self._held_lanes = standing.position.history.gaps, None, frozenset()
        self._standing = standing

    def set_epoch(self, epoch: int) -> None:
        self._leave_for(epochs.select(self.standing, epoch, self._counts_steps))
        self.stay()

    def progress(self, asks_others: bool = True) -> dict[str, SourceProgress]:
        """Other ranks' bookmarks count only while they are up to date."""
        marks: Iterable[Bookmark] = self._bookmarks
        if asks_others and self._coordinator:
            self._fetch_bookmarks()
        elif self._held_lanes:
            marks = (mark for mark in marks if mark.lane in self._held_lanes)
        return progress_at(self._standing.position, self._slot, marks)

    def skip(self, size: int, batches: int) -> int:
        """How many batches were left in the pass to skip."""
        assert self._loop is not None
        self._standing = epochs.skip_batches(self._standing)
        try:
            consumer = self._consumer or self._open(self._loop)
            first = consumer.slot - consumer.gaps
            skipped = next((count for count in range(batches) if not consumer.skip(size)), batches)
        except BaseException:
            self.close()
            raise
        if skipped:
            position, self._slot, self._gaps = self._standing.position, consumer.slot, consumer.gaps
            jump = Jump(position.pass_number, first, position.pass_number, self._slot - self._gaps)
            self._update(history=position.history.with_jump(jump))
        return skipped

    def _leave_for(self, standing: Standing) -> None:
        """Take on a rule that may begin another pass, and note in the history what this one has had."""
        old, new = self._standing.position, standing.position
        if new is not old and not new.run.spec.order.is_evaluation:
            history = old.history.with_jump(Jump(old.pass_number, self._slot - self._gaps, new.pass_number, new.slot))
            tokens = tuple(source.tokens for source in self.progress().values())[: len(old.run.spec.sources)]
            history = structs.replace(history, tokens=tokens, gaps=0)
            standing = standing._replace(position=replace(new, history=history))
        self.move(standing)

    def _fetch_bookmarks(self) -> None:
        """Those of the lanes that other ranks hold."""
        if self._coordinator and self._process == os.getpid():
            lanes, held = self._standing.position.lanes or 0, self._consumer.lanes if self._consumer else ()
            for history in self._coordinator.bookmarks(lane for lane in range(lanes) if lane not in held):
                for bookmark in worth_saving(history, self._slot, lanes):
                    self._bookmarks.add(bookmark)

    def state(self) -> dict[str, Any]:
        self._fetch_bookmarks()
        position = self._standing.position
        bookmarks = tuple(self._bookmarks.to_save(self._slot, position.lanes or 0))
        history = structs.replace(position.history, gaps=self._gaps)
        return save(replace(position, slot=self._slot, bookmarks=bookmarks, history=history))

    @property
    def next_slot(self) -> int:
        """After the batch that the caller holds, if it looks ahead."""
        return self._consumer.slot if self._consumer else self._slot

    def position_now(self) -> Position:
        """As its state has it, but with more of the older bookmarks, which later states choose from."""
        self._fetch_bookmarks()
        position = self.standing.position
        lanes = position.lanes or 1
        used = (mark for mark in self._bookmarks if mark.first_block < next_block(self._slot, mark.lane, lanes))
        return replace(position, bookmarks=tuple(used))

    def change(self, position: Position) -> None:
        """Go on at the same place, in a run that has changed. A batch that the caller holds is void."""
        if self._consumer and self.next_slot != self._slot:
            self._consumer.take_back()
            self.batches -= 1
        if self._consumer and self._loop and self._loop.helpers:
            self._consumer.wait_for_windows()
        self.move(self.standing._replace(position=position))
        self.stay()

    def close(self) -> None:
        """Stop reading ahead. The position stays."""
        if self._consumer:
            self._consumer.close()
        self._consumer = None

    def begin(self, loop: Loop) -> None:
        consumer, saved_by = loop.consumer, self._standing.position.worker
        worker = (consumer.rank, consumer.size) if consumer.is_worker else None
        if saved_by and saved_by != worker:
            raise StateError(
                f"This state is that of DataLoader worker {saved_by[0]} of {saved_by[1]} over all ranks, "
                "and fits only that one. Resume with the same ranks and workers, each rank from its own state. "
                "PackedLoader's state fits any."
            )
        if self._process != os.getpid():
            self._process, self._consumer, self._coordinator = os.getpid(), None, None
        if self._consumer and self._loop and (self._loop.consumer != consumer or self._consumer.slot != self._slot):
            self.close()
        self._loop, self.has_ended_loop = loop, False
        self._update(worker=worker)

    def take(self, size: int) -> Any:
        """The next batch; or None, at the end of the pass, after which the next pass is due."""
        loop = self._loop
        assert loop is not None
        if self._standing.is_just_loaded or not self._standing.has_moved:
            self._standing = epochs.take_batch(self._standing)
        try:
            consumer = self._consumer or self._open(loop)
            before, looks_ahead = (consumer.slot, consumer.gaps), loop.looks_ahead()
            batch = consumer.take(size, may_return=looks_ahead)
        except BaseException:
            self.close()  # its lanes may be past the position; another try starts from the bookmarks
            raise
        self._slot, self._gaps = before if batch is not None and looks_ahead else (consumer.slot, consumer.gaps)
        self.batches += batch is not None
        if batch is None:
            self._leave_for(epochs.end_pass(self.standing, consumer.tokens_in_pass))
        return batch

    def is_at_end(self) -> bool:
        """Within a loop: whether the pass has no further batch."""
        assert self._loop is not None
        try:
            return (self._consumer or self._open(self._loop)).is_at_end()
        except BaseException:
            self.close()
            raise

    def work_ahead(self, size: int) -> None:
        with suppress(Exception):  # it stays within the lanes' windows, so the error comes again when the batch is due
            if self._consumer:
                self._consumer.work_ahead(size)

    def end_loop(self) -> None:
        """The loop has been told that it is over, so it will use the batch that it holds."""
        self.has_ended_loop = True
        if self._consumer:
            self._slot, self._gaps = self._consumer.slot, self._consumer.gaps

    def _open(self, loop: Loop) -> Consumer:
        loop.on_open(self.standing.position)
        self._standing.position.run.check_sources()
        self._update(lanes=(lanes := self._standing.position.lanes or loop.consumer.size))
        self._consumer = consumer = Consumer(position := self.standing.position, loop, self._bookmarks, self.stats)
        if lanes > 1 and position.run.spec.is_finite:
            noted = {"keeps_gaps" if consumer.keeps_gaps else "closes_gaps": True}
            self._update(history=structs.replace(position.history, **noted))
        self._coordinator, self._held_lanes = consumer.coordinator, frozenset(consumer.lanes)
        return consumer

    def _update(self, **changes: Any) -> None:
        self._standing = self._standing._replace(position=replace(self._standing.position, **changes))


class Batches(Iterator[dict[str, Any]]):
    """One `for` loop. Not a generator: after an error, one of those would pass for a finished epoch."""

    def __init__(self, iterator: StreamIterator, take: Callable[[], Any], most: int | None = None) -> None:
        self._iterator, self._take, self._most = iterator, take, most
        self._count, self._has_ended = 0, False

    def is_over(self) -> bool:
        """Whether the batch that it gave last was its last."""
        return self._has_ended or self._count == self._most or self._iterator.is_at_end()

    def __next__(self) -> dict[str, Any]:
        if not self._has_ended:
            began = time.perf_counter()
            batch: dict[str, Any] | None = None if self._count == self._most else self._take()
            self._iterator.stats.wait_seconds += time.perf_counter() - began
            if batch is not None:
                self._count += 1
                return batch
            self._has_ended = True
            self._iterator.end_loop()
        raise StopIteration
