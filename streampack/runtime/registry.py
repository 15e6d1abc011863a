"""The iterators of one dataset: its own, and one for each of its PackedLoaders."""

import weakref
from typing import Any

from ..errors import StateError, warn_once
from ..state import epochs
from ..state.epochs import Standing
from ..state.run import Position
from .iterator import StreamIterator
from .workers import WorkerChannel


class IteratorRegistry:
    """Passes the dataset's `set_epoch` and `load_state_dict` on to all its iterators, and to DataLoader workers."""

    def __init__(self, position: Position) -> None:
        self.own = StreamIterator(Standing(position))
        # Where a new loader starts. Only `set_epoch` and a state move it, so that `next(iter(dataset))` does not make
        # a later loader skip that block.
        self._start = Standing(position)
        self._channel = WorkerChannel()
        self._forget_loaders()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("own", "_start", "_channel")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_loaders()

    def _forget_loaders(self) -> None:
        self._of_loaders: weakref.WeakSet[StreamIterator] = weakref.WeakSet()
        self._in_training: weakref.WeakSet[StreamIterator] = weakref.WeakSet()
        self._latest = self.own  # kept for `in_use`, even if its loader is dropped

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
        self._start = epochs.select(self._start, epoch)
        for iterator in (self.own, *self._of_loaders):
            iterator.set_epoch(epoch)
        self._channel.post(self.own.standing.position.pass_number)

    def load(self, position: Position) -> None:
        self._start = epochs.load(self._start, position)
        for iterator in (self.own, *self._of_loaders):
            iterator.move(epochs.load(iterator.standing, position))
        self._channel.post_load(position.pass_number)

    def note_training(self, iterator: StreamIterator) -> None:
        if iterator is self.own:
            self._channel.post(iterator.standing.position.pass_number)
        self._in_training.add(iterator)
        self._latest, self._start = iterator, epochs.lend(self._start)

    def begin_worker_loop(self, worker: int) -> None:
        news = self._channel.check_in(worker)
        self.own.move(epochs.begin_worker_loop(self.own.standing, self._start, news))
        if news.is_repeat and worker == 0 and not self._start.position.run.spec.order.is_evaluation:
            warn_once("new DataLoader workers are repeating a pass in the same order. Call dataset.set_epoch(n).")

    def in_use(self) -> StreamIterator:
        """The one that a state of the dataset must mean."""
        moved = [iterator for iterator in {self.own, *self._in_training} if iterator.standing.has_moved]
        if len(moved) > 1:
            raise StateError(
                "Several loops have read this dataset, each to a position of its own, so it cannot tell which to "
                "save. Call state_dict() on the PackedLoader, or give each loop its own dataset."
            )
        return moved[0] if moved else self._latest
