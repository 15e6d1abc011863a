"""The positions in one dataset: its own, and one for each of its PackedLoaders."""

import weakref
from typing import Any

from .errors import StateError
from .stream.definition import Stream
from .stream.progress import Progress


class Positions:
    def __init__(self, stream: Stream, lanes: int | None) -> None:
        self.own = Progress(stream, lanes)
        # Only `set_epoch` and a state move this one, so a look at the first block costs no new loader that block.
        self.start = Progress(stream, lanes)
        self._of_loaders: weakref.WeakSet[Progress] = weakref.WeakSet()
        self._in_training: weakref.WeakSet[Progress] = weakref.WeakSet()
        self._latest = self.own  # kept for `in_use`, even if its loader is dropped

    def __getstate__(self) -> dict[str, Any]:
        return {"own": self.own, "start": self.start}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _of_loaders=weakref.WeakSet(), _in_training=weakref.WeakSet(), _latest=state["own"])

    @property
    def all(self) -> list[Progress]:
        return [self.own, self.start, *self._of_loaders]

    def add(self, progress: Progress | None = None) -> Progress:
        """A loader's position: a new one, or one that was copied along with the dataset."""
        progress = progress or self.start.fork()
        self._of_loaders.add(progress)
        return progress

    def note_training(self, progress: Progress) -> None:
        self._in_training.add(progress)
        self._latest = progress
        self.start.is_just_loaded = False

    def in_use(self) -> Progress:
        """The one that a state of the dataset must mean."""
        moved = [progress for progress in {self.own, *self._in_training} if progress.has_moved]
        if len(moved) > 1:
            raise StateError(
                "Several loops have read this dataset, each to a position of its own, so it cannot tell which to "
                "save. Call state_dict() on the PackedLoader, or give each loop its own dataset."
            )
        return moved[0] if moved else self._latest

    def forget_parents_loop(self) -> None:
        """In a new worker: what the parent took of this pass, by looking at a block say, is not ours to skip."""
        if self.own.has_moved:
            pass_number, self.own = self.own.pass_number, self.start.fork()
            if pass_number != self.own.pass_number:
                self.own.restart(pass_number)
