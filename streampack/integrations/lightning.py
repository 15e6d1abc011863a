"""Lightning's log of the data, and its time limit. Resuming needs nothing from here: give Lightning a PackedLoader."""

import os
from typing import Any

from lightning.pytorch import Callback

from ..loader import PackedLoader
from ..runtime.preemption import Preemption


class LogData(Callback):  # type: ignore[misc]
    """Gives the training loader's `metrics()` to Lightning's loggers, every `log_every_n_steps`."""

    _logged_step = 0

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        step, every, loader = trainer.global_step, trainer.log_every_n_steps, trainer.train_dataloader
        if step != self._logged_step and every and step % every == 0 and isinstance(loader, PackedLoader):
            self._logged_step = step
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(loader.metrics(), step=step - 1)  # Lightning's own log counts from 0


class SaveOnPreemption(LogData):
    """On SIGTERM or SIGUSR1, or ahead of `time_limit`, all ranks save to `path` after one optimizer step and stop.

    It also logs what `LogData` does.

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
        super().on_train_batch_end(trainer, *others)
        has_stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if has_stepped and self._preemption.should_stop():
            trainer.save_checkpoint(self._path)
            self.preempted = trainer.should_stop = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._preemption.__exit__()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._preemption.__exit__()
