"""`PackedLoader`."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch

from .callers import find_callers
from .checks import check_count
from .dataset import PackedDataset, State
from .errors import warn_once
from .ranks import PEER_TIMEOUT
from .stream.stats import Stats


class PackedLoader:
    """Batches of a `PackedDataset`, built on background threads, with a state that fits any number of ranks.

    It is no DataLoader, because Accelerate rebuilds those and splits their data a second time.

    Args:
        dataset: What to batch. Each loader has its own position in it.
        batch_size: Blocks in this rank's batch.
        threads: How many tokenize. By default, this rank's share of the CPUs. It never changes the data.
        device: Where to move the batches.
        pin_memory: Put batches in pinned memory, so that they move to a GPU without blocking.
        steps: End each `for` loop after this many batches. The next one goes on from there.
        evaluation: Start each loop at the beginning of pass 0, with the same blocks and masks.
        peer_timeout: Seconds of silence after which a rank that is waited for counts as dead.
    """

    def __init__(
        self,
        dataset: PackedDataset,
        batch_size: int,
        *,
        threads: int | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        steps: int | None = None,
        evaluation: bool = False,
        peer_timeout: float = PEER_TIMEOUT,
    ) -> None:
        if not isinstance(dataset, PackedDataset):
            raise TypeError(f"PackedLoader takes a PackedDataset, not {type(dataset).__name__}")
        check_count("batch_size", batch_size)
        check_count("threads", threads, optional=True)
        check_count("steps", steps, optional=True)
        if pin_memory and not torch.accelerator.is_available():
            warn_once("pin_memory=True has no effect, as there is no accelerator")
            pin_memory = False
        self.dataset, self.batch_size = dataset, batch_size
        self._threads, self._steps, self._evaluation, self._peer_timeout = threads, steps, evaluation, peer_timeout
        self._device, self._pin_memory = None if device is None else torch.device(device), pin_memory
        self._progress = dataset._positions.add()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.dataset._positions.add(self._progress)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        callers = find_callers()
        if self._evaluation or callers.evaluates:
            self._progress.restart(0)
        else:
            self.dataset._positions.note_training(self._progress)
        self.dataset._begin(self._progress, False, self._threads, self._peer_timeout, callers.looks_ahead)
        return _Batches(self)

    @property
    def stats(self) -> Stats:
        """A copy of this rank's counts so far."""
        return copy.deepcopy(self._progress.stats)

    def set_epoch(self, epoch: int) -> None:
        """Select a pass. Does nothing if already in it, and never rewinds a state that was just loaded."""
        check_count("epoch", epoch, least=0)
        self._progress.select(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, in plain JSON types. One rank's serves all."""
        return self._progress.state()

    def load_state_dict(self, state: State) -> None:
        """Continue from a state, or from the list of all ranks' states. Raises StateError if it does not fit."""
        self._progress.load(state)

    def close(self) -> None:
        """End the background threads and free their memory. Iterating again starts new ones at the same position."""
        self._progress.close()

    def __enter__(self) -> "PackedLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _place(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value.pin_memory() if self._pin_memory else value
        return value if self._device is None else value.to(self._device, non_blocking=self._pin_memory)


class _Batches:
    """One loop. Not a generator: after an error, one of those would pass for a finished epoch."""

    def __init__(self, loader: PackedLoader) -> None:
        self._loader, self._count, self._has_ended = loader, 0, False

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> dict[str, Any]:
        loader, began = self._loader, time.perf_counter()
        progress = loader._progress
        if not self._has_ended:
            is_due = self._count != loader._steps
            batch: dict[str, Any] | None = progress.take(loader.batch_size) if is_due else None
            if batch is not None and (loader._device is not None or loader._pin_memory):
                batch = {name: loader._place(value) for name, value in batch.items()}
            progress.stats.wait_seconds += time.perf_counter() - began
            if batch is not None:
                self._count += 1
                return batch
            self._has_ended = True
            progress.end_loop()
        raise StopIteration
