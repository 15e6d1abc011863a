"""What `Accelerator.prepare` does for a DataLoader, done for a PackedLoader."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import StateError, warn_once
from ..runtime.iterator import Batches
from ..state.saving import STATE_FILE


class Prepared:
    """Saves and loads a loader's position with the Accelerator's state, and tells `accumulate` where a loop ends."""

    def __init__(self, accelerator: Any, loader: Any, saves: bool) -> None:
        if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
            if not loader.dataset.runtime.ranks.chosen:
                warn_once("with tensor or context parallelism, give the PackedDataset the data rank and world_size.")
        elif accelerator.split_batches and accelerator.num_processes > 1:
            warn_once("split_batches=True has no effect on a PackedLoader, whose batch_size is always one rank's.")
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
        return _Followed(self.accelerator.gradient_state, batches, self._loader)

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

    def __init__(self, gradient_state: Any, batches: Batches, loader: Any) -> None:
        self._state, self._batches, self._loader = gradient_state, batches, loader
        gradient_state._add_dataloader(self)  # noqa: SLF001 - as its own loaders do

    @property
    def end_of_dataloader(self) -> bool:
        return self._batches.is_over(self._loader.batch_size)

    def __next__(self) -> dict[str, Any]:
        try:
            return next(self._batches)
        except StopIteration:
            self._state._remove_dataloader(self)  # noqa: SLF001
            raise

    def __del__(self) -> None:
        with suppress(AttributeError):  # Accelerate's state has been reset
            self._state._remove_dataloader(self)  # noqa: SLF001
