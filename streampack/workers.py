"""Life inside a DataLoader's worker processes, which hold copies of the dataset."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data._utils import worker as torch_worker

from .errors import StateError, warn_once
from .positions import Positions

_VERSION, _PASS, _RESUMED, _STARTED = range(4)
_MOST_WORKERS = 500
_NO_PASS = -1
_hidden: list[Any] = []


def _shared_zeros(size: int, dtype: torch.dtype) -> torch.Tensor:
    zeros = torch.zeros(size, dtype=dtype, device="cpu")  # whatever the default device is
    zeros.share_memory_()  # type: ignore[no-untyped-call]
    return zeros


# The signals that a Preemption in this process is handling, by number. Workers get it with the dataset.
guarded_signals = _shared_zeros(signal.NSIG, torch.bool)


class Mailbox:
    """Shared memory through which `set_epoch` reaches persistent workers, and the parent learns that any ran."""

    def __init__(self) -> None:
        self._shared = _shared_zeros(_STARTED + _MOST_WORKERS, torch.int64)
        self._version = 0
        self._guarded = guarded_signals
        self._has_looped = self._has_own_state = False
        self.post(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # type: ignore[no-untyped-call]

    @property
    def workers_have_run(self) -> bool:
        return bool((self._shared[_STARTED:] == self._version).any())

    def post(self, pass_number: int) -> None:
        """Announce the pass that the next loop is to make."""
        self._version += 1
        self._shared[_VERSION], self._shared[_PASS], self._shared[_RESUMED] = self._version, pass_number, _NO_PASS

    def post_load(self, pass_number: int) -> None:
        """Announce that a state was loaded: to the workers, or, where torchdata restores one, to their parent."""
        if this_worker():
            self._has_own_state, self._shared[_RESUMED] = True, pass_number
        else:
            self.post(_NO_PASS)

    def catch_up(self, positions: Positions) -> None:
        """In the parent: take account of what the workers have done since the last announcement."""
        resumed = int(self._shared[_RESUMED])
        for progress in (positions.own, positions.start) if self.workers_have_run else ():
            progress.restart(max(resumed, progress.pass_number))
            if resumed != _NO_PASS:
                progress.count_from(resumed)

    def begin_loop(self, positions: Positions, worker: int) -> None:
        """In a worker: choose the pass. Its prefetched batches are lost after `break`, so a loop never continues."""
        if not self._has_looped:
            positions.forget_parents_loop()
        started, progress = _STARTED + worker % _MOST_WORKERS, positions.own
        if self._has_looped:
            version, pass_number = self._shared[:_RESUMED].tolist()
            if version != self._version and pass_number == _NO_PASS:
                raise StateError("A loaded state cannot reach running persistent workers. Make a new DataLoader.")
            progress.restart(pass_number if version != self._version else progress.pass_number + 1)
            self._version = version
        elif self._shared[started] == self._version and not self._has_own_state:
            progress.restart(progress.pass_number)
            if worker == 0:
                warn_once("new DataLoader workers are repeating a pass in the same order. Call dataset.set_epoch(n).")
        self._shared[started], self._has_looped = self._version, True
        self._outlive_signals()

    def _outlive_signals(self) -> None:
        """A scheduler signals the whole process group; the parent needs its workers until it has saved."""

        def handle(number: int, frame: object) -> None:
            if not self._guarded[number]:
                os._exit(0)

        for number in self._guarded.nonzero().flatten().tolist():
            signal.signal(number, handle)


def this_worker() -> Any:
    """torch's description of this worker, or None in any other process; also while it is hidden."""
    return _hidden[0] if _hidden else torch_worker._worker_info


@contextmanager
def hidden_worker() -> Iterator[None]:
    """A user's iterable that sees a worker gives it only a part, and the lanes would then split that again."""
    _hidden.append(this_worker())  # a list, since loops can overlap
    torch_worker._worker_info = None
    try:
        yield
    finally:
        worker = _hidden.pop()
        torch_worker._worker_info = None if _hidden else worker
