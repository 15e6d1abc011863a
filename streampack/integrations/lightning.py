"""Lightning at a time limit. Resuming needs nothing from here: give Lightning a PackedLoader."""

import os
from typing import Any

from lightning.pytorch import Callback

from ..distributed.preemption import Preemption


class SaveOnPreemption(Callback):  # type: ignore[misc]
    """On SIGTERM or SIGUSR1, or ahead of `time_limit`, all ranks save to `path` after one optimizer step and stop.

    Args:
        path: The checkpoint's file.
        time_limit: Seconds from now; see `Preemption`.
    """

    def __init__(self, path: str | os.PathLike[str], time_limit: float | None = None) -> None:
        self._path, self._preemption = path, Preemption(time_limit)
        self._step = 0
        self.preempted = False

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._preemption.__enter__()  # after Lightning has set its own handlers, so that ours replace them
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if has_stepped and self._preemption.should_stop():
            trainer.save_checkpoint(self._path)
            self.preempted = trainer.should_stop = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._preemption.__exit__()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._preemption.__exit__()
