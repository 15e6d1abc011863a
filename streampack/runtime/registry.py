"""The iterators of one dataset: its own, and one for each of its PackedLoaders."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from ..errors import StateError, StreamPackError
from ..state import epochs
from ..state.epochs import Standing
from ..state.run import Position, ResumedRun
from .iterator import StreamIterator
from .workers import WorkerChannel

_LOOK_BATCHES = 8  # a loader that stops within so many has only looked at the data


class IteratorRegistry:
    """Passes the dataset's `set_epoch` and `load_state_dict` on to all its iterators, and to DataLoader workers."""

    def __init__(self, position: Position) -> None:
        self.own = StreamIterator(Standing(position))
        self._start = Standing(position)  # where `set_epoch` and a state have put the dataset
        self._channel = WorkerChannel()
        self._forget_training()
        self._forget_loaders()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("own", "_start", "_channel", "_leader", "_reached", "_looks")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_loaders()

    def _forget_loaders(self) -> None:
        self._of_loaders: weakref.WeakSet[StreamIterator] = weakref.WeakSet()
        self._in_training: weakref.WeakSet[StreamIterator] = weakref.WeakSet()
        self._latest = self.own  # kept for `in_use`, even if its loader is dropped

    def _forget_training(self) -> None:
        self._leader: StreamIterator | None = None  # the latest to train since `_start` was chosen
        self._reached: Standing | None = None  # by the loops before that one
        self._looks = 0  # the batches that those took, since the last one that ran to its end

    @property
    def workers_have_run(self) -> bool:
        return self._channel.workers_have_run

    @property
    def is_read_by_loaders(self) -> bool:
        return self._latest is not self.own or bool(set(self._in_training) - {self.own})

    def new_iterator(self, counts_steps: bool) -> StreamIterator:
        return self.add(StreamIterator(self._start, counts_steps))

    def add(self, iterator: StreamIterator) -> StreamIterator:
        self._of_loaders.add(iterator)
        return iterator

    def set_epoch(self, epoch: int) -> None:
        if self._channel.workers_have_run:
            self.own.move(epochs.follow_workers(self.own.standing, self._channel.resumed_pass))
            self._start = epochs.follow_workers(self._start, self._channel.resumed_pass)
        self._start = start = epochs.select(self._start, epoch)
        run = self._leader.standing.position.run if self._leader else None
        if isinstance(run, ResumedRun) and run.record.live and not start.position.slot:  # a new loader keeps a change
            self._start = start._replace(position=replace(start.position, run=run.in_another_pass()))
        self._forget_training()
        for iterator in (self.own, *self._of_loaders):
            iterator.set_epoch(epoch)
        self._channel.post(self.own.standing.position.pass_number)

    def load(self, position: Position) -> None:
        self._start = epochs.load(self._start, position)
        self._forget_training()
        for iterator in (self.own, *self._of_loaders):
            iterator.load(position)
        self._channel.post_load(position.pass_number)

    def place(self, iterator: StreamIterator) -> None:
        """Put a new loop's iterator where the last loop has stopped, or a loader made for each epoch would repeat it.

        A look at the data does not count, so that it costs the training nothing, and one rank can take it alone.
        """
        leader = self._leader
        if leader and (leader.has_ended_loop or self._looks + self._looks_of(leader) > _LOOK_BATCHES):
            self._reached = leader.standing._replace(has_moved=False)
        if not (iterator.is_new or (iterator is self.own and not iterator.standing.position.slot)):
            return
        standing = iterator.standing if leader is iterator else self._reached or iterator.standing
        if not get_worker_info():  # workers ask for themselves, since their loop may be the latest
            standing = epochs.after_pass(standing, self._channel.used_pass)
        iterator.move(standing)

    def _looks_of(self, iterator: StreamIterator) -> int:
        """The dataset hands out single blocks, and does not know how many of them make a batch."""
        return 0 if iterator is self.own else iterator.batches

    def note_training(self, iterator: StreamIterator) -> None:
        if iterator is self.own:
            self._channel.post(iterator.standing.position.pass_number)
        if (leader := self._leader) and leader is not iterator:
            self._looks = 0 if leader.has_ended_loop else self._looks + self._looks_of(leader)
        self._in_training.add(iterator)
        self._latest, self._leader, self._start = iterator, iterator, epochs.lend(self._start)

    def begin_worker_loop(self, worker: int, has_other_ranks: bool) -> Callable[[bool], None]:
        """Gives what the worker is to call after each block, with whether its pass has ended."""
        news = self._channel.check_in(worker)
        if has_other_ranks and news.used_pass is not None and not news.is_finished:
            raise StreamPackError(
                "New DataLoader workers have begun, and the earlier ones had not finished their pass. They cannot ask "
                "the other ranks which pass comes next. Call dataset.set_epoch(n) before each loop, on every rank."
            )
        if news.is_first_loop:
            self.place(self.own)
        self.own.move(epochs.begin_worker_loop(self.own.standing, self._start, news))
        return self._channel.begin(worker, self.own.standing.position.pass_number)

    def in_use(self) -> StreamIterator:
        """The one that a state of the dataset must mean."""
        moved = [iterator for iterator in {self.own, *self._in_training} if iterator.standing.has_moved]
        if len(moved) > 1:
            raise StateError(
                "Several loops have read this dataset, each to a position of its own, so it cannot tell which to "
                "save. Call state_dict() on the PackedLoader, or give each loop its own dataset."
            )
        return moved[0] if moved else self._latest
