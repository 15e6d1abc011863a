"""Life inside a DataLoader's worker processes, which hold copies of the dataset."""

from typing import Any

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from .._util.threads import is_reading_alone
from ..state.epochs import WorkerNews
from .signals import shared_zeros

_VERSION, _PASS, _RESUMED, _STARTED = range(4)
_MOST_WORKERS = 500
_NO_PASS = -1
_ALONE = {"id": 0, "num_workers": 1, "seed": 0}


class WorkerChannel:
    """Shared memory through which `set_epoch` reaches persistent workers, and the parent learns that any ran.

    It only carries the news. What they mean is decided in `state.epochs`.
    """

    def __init__(self) -> None:
        self._shared = shared_zeros(_STARTED + _MOST_WORKERS, torch.int64)
        self._version = 0
        self._has_looped = self._has_own_state = False
        self.post(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # type: ignore[no-untyped-call]

    @property
    def workers_have_run(self) -> bool:
        """Since the last announcement."""
        return bool((self._shared[_STARTED:] == self._version).any())

    @property
    def resumed_pass(self) -> int | None:
        """The pass of a state that torchdata has loaded into the workers since then."""
        return None if (resumed := int(self._shared[_RESUMED])) == _NO_PASS else resumed

    def post(self, pass_number: int) -> None:
        """Announce the pass that the next loop is to make."""
        self._version += 1
        self._shared[_VERSION], self._shared[_PASS], self._shared[_RESUMED] = self._version, pass_number, _NO_PASS

    def post_load(self, pass_number: int) -> None:
        """Announce that a state was loaded: to the workers, or, where torchdata restores one, to their parent."""
        if get_worker_info():
            self._has_own_state, self._shared[_RESUMED] = True, pass_number
        else:
            self.post(_NO_PASS)

    def check_in(self, worker: int) -> WorkerNews:
        """In a worker, as one of its loops begins."""
        started = _STARTED + worker % _MOST_WORKERS
        version, pass_number = self._shared[:_RESUMED].tolist()
        if not self._has_looped:
            news = WorkerNews(True, is_repeat=int(self._shared[started]) == self._version and not self._has_own_state)
        elif version == self._version:
            news = WorkerNews(False)
        elif pass_number == _NO_PASS:
            return WorkerNews(False, has_parent_loaded=True)
        else:
            news, self._version = WorkerNews(False, selected_pass=pass_number), version
        self._shared[started], self._has_looped = self._version, True
        return news


class _WorkerInfo:
    """torch's description of this worker, except that a source's own iterable is told that it is the only one.

    An iterable that sees several workers gives each only a part, and the lanes would then split that again. Other
    datasets in the worker run at the same time on another thread, and must still see the truth.
    """

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return _ALONE[name] if name in _ALONE and is_reading_alone() else getattr(self._real, name)


def hide_workers_from_sources() -> None:
    """Call before a source is read in what may be a worker."""
    if (info := get_worker_info()) and not isinstance(info, _WorkerInfo):
        torch_worker._worker_info = _WorkerInfo(info)  # type: ignore[assignment]  # noqa: SLF001 - torch has no hook
