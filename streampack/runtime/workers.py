"""Life inside a DataLoader's worker processes, which hold copies of the dataset."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info
from torch.utils.data._utils import worker as torch_worker

from .._util.threads import is_reading_alone
from ..state.epochs import WorkerNews
from .signals import shared_zeros

_VERSION, _PASS, _RESUMED, _LOOPS, _STARTED = range(5)
_MOST_WORKERS = 500
_NO_PASS = -1
_LOOK_BLOCKS = 256  # a worker makes about three batches ahead, so a look at one batch costs it fewer than this
_LOOKED, _USED, _FINISHED = range(3)
_ALONE = {"id": 0, "num_workers": 1, "seed": 0}


class _WorkersLoop(NamedTuple):
    """What the first worker of a loop leaves for the workers of the next."""

    version: int  # of the parent's announcement
    seed: int  # which the workers of one loop have in common
    pass_number: int
    progress: int  # _LOOKED, _USED or _FINISHED


class WorkerChannel:
    """Shared memory through which `set_epoch` reaches persistent workers, and the parent learns that any ran.

    It only carries the news. What they mean is decided in `state.epochs`.
    """

    def __init__(self) -> None:
        self._shared = shared_zeros(_STARTED + _MOST_WORKERS, torch.int64)
        self._joined = shared_zeros(_MOST_WORKERS, torch.int64)  # the number of each worker's last loop
        # The last two loops. The count of loops moves on only when the newer one is written in full.
        self._loops = shared_zeros(2 * len(_WorkersLoop._fields), torch.int64).view(2, -1)
        self._version = 0
        self._number = 0  # in a worker: of the loop before its own
        self._has_looped = self._has_own_state = False
        self.post(0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for tensor in (self._shared, self._joined, self._loops):
            tensor.share_memory_()  # type: ignore[no-untyped-call]

    @property
    def workers_have_run(self) -> bool:
        """Since the last announcement."""
        return bool((self._shared[_STARTED:] == self._version).any())

    @property
    def resumed_pass(self) -> int | None:
        """The pass of a state that torchdata has loaded into the workers since then."""
        return None if (resumed := int(self._shared[_RESUMED])) == _NO_PASS else resumed

    @property
    def used_pass(self) -> int | None:
        """The pass that workers have last trained on since then."""
        return self._news_of(int(self._shared[_LOOPS])).used_pass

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
            news = self._after_earlier_workers(worker)
        elif version == self._version:
            news = WorkerNews(False)
        elif pass_number == _NO_PASS:
            return WorkerNews(False, has_parent_loaded=True)
        else:
            news, self._version = WorkerNews(False, selected_pass=pass_number), version
        self._shared[started], self._has_looped = self._version, True
        return news

    def begin(self, worker: int, pass_number: int) -> Callable[[bool], None]:
        """In a worker, once it has chosen its pass. Gives what it is to call after each block, and at the end."""
        blocks, number = count(), self._number + 1
        if worker:
            return lambda has_ended: None
        row, is_first = self._loops[number % 2].numpy(), self._loop(number - 1).version != self._version
        row[:] = self._version, _seed_of_loop(), pass_number, _LOOKED if is_first and not self._has_own_state else _USED
        self._shared[_LOOPS] = number

        def note(has_ended: bool) -> None:
            if has_ended or next(blocks) == _LOOK_BLOCKS:
                row[-1] = _FINISHED if has_ended else _USED

        return note

    def _after_earlier_workers(self, worker: int) -> WorkerNews:
        """All workers of a loop come to the same news, whether they begin before its first worker or after."""
        self._number, place = int(self._shared[_LOOPS]), worker % _MOST_WORKERS
        if worker and self._loop(self._number).seed == _seed_of_loop() and self._joined[place] != self._number:
            self._number -= 1  # the latest loop is our own
        self._joined[place] = self._number + 1
        return WorkerNews(True) if self._has_own_state else self._news_of(self._number)

    def _news_of(self, number: int) -> WorkerNews:
        if (last := self._loop(number)).version != self._version or last.progress == _LOOKED:
            return WorkerNews(True)
        return WorkerNews(True, last.pass_number, last.progress == _FINISHED)

    def _loop(self, number: int) -> _WorkersLoop:
        return _WorkersLoop(*self._loops[number % 2].tolist())


def _seed_of_loop() -> int:
    info = get_worker_info()
    assert info is not None
    return hash((info.seed - info.id, info.num_workers))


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
