"""Lightning's callbacks: one that it adds by itself to keep a loader's position exact, and two for users to add."""

# Lightning has no public way to ask what its loop has fetched or restored.
# ruff: noqa: SLF001

import os
import weakref
from functools import partial
from typing import Any

from .._util.checks import NOT_EMPTY, TIME_LIMIT, checked
from .._util.hints import FixedSettings
from ..dataset import PackedDataset
from ..errors import StreamPackError
from ..loader import PackedLoader
from ..runtime.replicas import replicas_in
from ..runtime.signals import Preemption

try:
    from lightning.pytorch import Callback
except ImportError:  # the same Trainer is also published under its older name
    from pytorch_lightning import Callback

_is_for_training: "weakref.WeakKeyDictionary[PackedLoader, bool]" = weakref.WeakKeyDictionary()


class KeepPosition(Callback):  # type: ignore[misc]
    """Makes a PackedLoader resume exactly, and validate on the same batches each time. It leaves other loaders alone.

    Every Lightning Trainer has it, through an entry point in pyproject.toml.
    """

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit" and _trains_on_ours(trainer.fit_loop):
            raise StreamPackError(
                "Lightning has begun to read the PackedLoader during setup, which is too early to keep its position "
                "exact. Ask for estimated_stepping_batches in a later hook, such as configure_optimizers."
            )
        # Lightning takes a loader's first batch before it tells any callback of the loader. Only the strategy hears.
        trainer.strategy.process_dataloader = partial(_process_dataloader, trainer)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        _load_unused_states(trainer.fit_loop)

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        _load_unused_states(trainer.fit_loop)  # a finished run does not start, but may be saved again


def _process_dataloader(trainer: Any, given: Any) -> Any:
    for loader in _loaders_in(given):
        if (mesh := getattr(trainer.strategy, "device_mesh", None)) is not None:
            loader.use_replicas(replicas_in(mesh))
        if loader.is_evaluation:
            continue
        if trainer.state.fn == "fit" and _is_for_training.setdefault(loader, trainer.training) != trainer.training:
            raise StreamPackError(
                "Lightning is using this PackedLoader for both training and validation, so training would repeat "
                "batches. Make a second PackedLoader for validation."
            )
        if trainer.training:
            fit_loop = weakref.ref(trainer.fit_loop)
            loader.expect_look_ahead(partial(_looks_ahead, fit_loop), partial(_held_batches, fit_loop))
        elif loader is given:
            given = loader.for_evaluation()
        else:
            raise StreamPackError(
                f"Lightning evaluates on a {type(given).__name__} that holds a PackedLoader, so each evaluation would "
                "see other batches. Pass evaluation=True to that PackedLoader."
            )
    return type(trainer.strategy).process_dataloader(trainer.strategy, given)


def _loaders_in(given: Any) -> list[PackedLoader]:
    """The object itself, or those that a wrapper of the user's has as attributes."""
    if isinstance(given, PackedLoader):
        return [given]
    parts = [given, *getattr(given, "__dict__", {}).values()]
    loaders = [part for part in parts if isinstance(part, PackedLoader)]
    if not loaders and any(isinstance(part, PackedDataset) for part in parts):
        raise StreamPackError(
            "Lightning is reading a PackedDataset without a PackedLoader, so a resume would skip or repeat data. Give "
            "it PackedLoader(dataset, batch_size) in place of the DataLoader."
        )
    return loaders


def _trains_on_ours(fit_loop: Any) -> bool:
    return fit_loop._combined_loader is not None and any(map(_loaders_in, fit_loop._combined_loader.flattened))


def _looks_ahead(fit_loop: "weakref.ref[Any]") -> bool:
    """Lightning holds one batch back to see the end coming, unless it has a length, as from limit_train_batches."""
    if (loop := fit_loop()) is None or (fetcher := loop._data_fetcher) is None:
        return False
    if (kind := type(fetcher).__name__) not in ("_PrefetchDataFetcher", "_DataLoaderIterDataFetcher"):
        raise StreamPackError(
            f"This Lightning release fetches batches through {kind}, and streampack does not know how far that "
            "reads ahead, so a resume could skip data. Use Lightning 2.6, or upgrade streampack."
        )
    return kind == "_PrefetchDataFetcher" and fetcher.length is None


def _held_batches(fit_loop: "weakref.ref[Any]") -> list[Any]:
    """The dicts in what it holds back. With several loaders, that is a list or a dict of batches."""
    loop: Any = fit_loop()
    found = list(loop._data_fetcher.batches)
    for part in found:
        found += part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
    return found


def _load_unused_states(fit_loop: Any) -> None:
    """Lightning reads the loaders' states from a checkpoint, but does not always hand them on.

    It leaves that out if the checkpoint is from the end of an epoch and `max_steps` is not set, or if the program has
    asked for `estimated_stepping_batches`. The data would then begin again from its first batch.
    """
    if (states := fit_loop._combined_loader_states_to_load) and _trains_on_ours(fit_loop):
        fit_loop._combined_loader._load_state_dicts(states)
        fit_loop._combined_loader_states_to_load = []
        if fit_loop._data_fetcher is not None:
            iter(fit_loop._data_fetcher)  # it drops the batch that it holds


class LogData(Callback):  # type: ignore[misc]
    """Gives the training loader's `metrics()` to Lightning's loggers, every `log_every_n_steps`."""

    _logged_step = 0

    def on_train_batch_end(self, trainer: Any, *others: Any) -> None:
        step, every, loader = trainer.global_step, trainer.log_every_n_steps, trainer.train_dataloader
        if step != self._logged_step and every and step % every == 0 and isinstance(loader, PackedLoader):
            self._logged_step = step
            for logger in trainer.loggers if trainer.is_global_zero else ():
                logger.log_metrics(loader.metrics(), step=step - 1)  # Lightning's own log counts from 0


class SaveOnPreemption(FixedSettings, LogData):
    """On SIGTERM or SIGUSR1, or ahead of `time_limit`, all ranks save to `path` after one optimizer step and stop.

    It also logs what `LogData` does.

    Afterwards, its attribute `preempted` says whether it stopped the run. If you wrap the loader in an iterable of your
    own, keep it as an attribute of that, and pass `state_dict` and `load_state_dict` on to it.

    Args:
        path: The checkpoint's file.
        time_limit: Seconds from now; see `Preemption`.
    """

    _is_closed = False

    @checked(path=NOT_EMPTY, time_limit=TIME_LIMIT)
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
