"""What a dataset or a loader must do by itself when it is handed to a framework with no adapter in between.

Accelerate has no hook for data. It takes a DataLoader apart and passes over any other loader, without a word to either.
So two functions here look at the call stack, and nothing else in the package does. Lightning has a hook, which
`integrations.lightning` uses.
"""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ..errors import StateError, StreamPackError, warn_once
from ..state.codec import STATE_FILE
from .iterator import Batches


def refuse_accelerates_dataloader() -> None:
    """The dataset may lie in any wrapper, so only the stack shows that one of Accelerate's DataLoaders reads it."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "accelerate.data_loader":
        frame = frame.f_back
    if frame:
        raise StreamPackError(
            "Accelerate or the stock Trainer is reading this PackedDataset through a DataLoader. Its position would be "
            "missing from the checkpoints, and several ranks would train on a fraction of the data. Use "
            "streampack.PackedTrainer in place of Trainer, or give accelerator.prepare a PackedLoader in place of the "
            "DataLoader."
        )


def preparing_accelerator() -> Any:
    """The Accelerator whose `prepare` has called our caller, or None."""
    frame = sys._getframe(2)  # noqa: SLF001
    is_prepare = frame.f_code.co_name == "prepare" and frame.f_globals.get("__name__") == "accelerate.accelerator"
    return frame.f_locals["self"] if is_prepare else None


def require_lightning_callback() -> None:
    """Lightning finds our callback through the package's metadata, which a mere copy of the source lacks."""
    if ("lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules) and not _is_callback_installed():
        raise StreamPackError(
            "This program has imported Lightning, and this release of streampack is not installed, so Lightning cannot "
            "find the callback that keeps a loader's position exact. Run `pip install -e .` in streampack's folder."
        )


@cache
def _is_callback_installed() -> bool:
    return bool(entry_points(group="lightning.pytorch.callbacks_factory", name="streampack"))


class Prepared:
    """What `Accelerator.prepare` does for a DataLoader, done for a PackedLoader.

    It saves and loads the loader's position with the Accelerator's state, and tells `accumulate` where a loop ends.
    """

    def __init__(self, accelerator: Any, loader: Any, saves: bool) -> None:
        if accelerator.split_batches and accelerator.num_processes > 1:
            raise ValueError(
                "split_batches=True would have no effect, since a PackedLoader's batch_size is always one rank's. "
                "Leave it out, and in a new run divide the batch size by the number of ranks."
            )
        self.accelerator, self._loader = accelerator, loader
        self.lacks_position: Path | None = None  # the checkpoint that was loaded last, if it has none
        if saves:
            self._file = self._next_file()
            accelerator.register_save_state_pre_hook(self._save)
            accelerator.register_load_state_pre_hook(self._load)

    def follow(self, batches: Batches, is_just_loaded: bool) -> Iterator[dict[str, Any]]:
        """A program may also load the loader's state by itself."""
        if is_just_loaded:
            self.lacks_position = None
        if self.lacks_position:
            raise StateError(
                f"The checkpoint {self.lacks_position} has no position of this loader, so the data would begin again "
                "from its first batch. Call loader.skip(n) with the number of batches that the run has had, or "
                "loader.skip(0) if you want to begin again."
            )
        return _Followed(self.accelerator.gradient_state, batches)

    def _next_file(self) -> str:
        """For the next loader that is prepared. They are numbered in that order, as Accelerate's models are."""
        hooks = self.accelerator._save_model_state_pre_hook.values()  # noqa: SLF001 - it has no public list
        number = sum(isinstance(getattr(hook, "__self__", None), Prepared) for hook in hooks)
        return STATE_FILE.replace(".", f"_{number}.") if number else STATE_FILE

    @property
    def _is_registered(self) -> bool:
        """By the user, with `register_for_checkpointing`. Accelerate then saves it."""
        return any(one is self._loader for one in self.accelerator._custom_objects)  # noqa: SLF001

    def _save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator = self.accelerator
        on_each_node = accelerator.project_configuration.save_on_each_node
        if accelerator.is_local_main_process if on_each_node else accelerator.is_main_process:
            Path(folder, self._file).write_text(json.dumps(self._loader.state_dict()))

    def _load(self, models: Any, folder: str) -> None:
        if self._is_registered:
            return
        if Path(folder, self._next_file()).exists():
            warn_once(
                f"{folder} has the positions of more loaders than were prepared now, so a loader may get another's. "
                "That happens if a notebook's cell with `prepare` ran twice. Prepare the same loaders as then."
            )
        if (path := Path(folder, self._file)).exists():
            self._loader.load_state_dict(json.loads(path.read_text()))
        else:
            self.lacks_position = path.parent


class _Followed(Iterator[dict[str, Any]]):
    """One loop, which Accelerate takes for its active loader until the loop ends or is dropped."""

    remainder = -1  # so `gather_for_metrics` drops no row

    def __init__(self, gradient_state: Any, batches: Batches) -> None:
        self._state, self._batches = gradient_state, batches
        gradient_state._add_dataloader(self)  # noqa: SLF001 - as its own loaders do

    @property
    def end_of_dataloader(self) -> bool:
        return self._batches.is_over()

    def __next__(self) -> dict[str, Any]:
        try:
            return next(self._batches)
        except StopIteration:
            self._state._remove_dataloader(self)  # noqa: SLF001
            raise

    def __del__(self) -> None:
        with suppress(AttributeError):  # Accelerate's state has been reset
            self._state._remove_dataloader(self)  # noqa: SLF001
