"""What a dataset and its loaders share."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .._util.arrays import Columns
from ..blocks.spec import StreamSpec
from ..config import Request
from ..errors import warn_once
from ..state.position import Position
from ..state.run import Run
from ..state.saving import State, restore
from . import cluster
from .helpers import Helpers
from .iterator import StreamIterator
from .loop import Loop
from .ranks import ConsumerRank, Ranks
from .registry import IteratorRegistry
from .signals import SignalGuard
from .store import PEER_TIMEOUT
from .tensors import to_batch
from .workers import hide_workers_from_sources


class DatasetRuntime:
    """The working parts of a `PackedDataset`. Loaders and integrations use them; they are no part of the public API."""

    def __init__(
        self,
        request: Request,
        lanes: int | None,
        allowed_changes: Collection[str],
        ranks: Ranks,
        mask_dtype: torch.dtype | None,
    ) -> None:
        self._given_lanes, self._allowed_changes = lanes, allowed_changes
        self.request = request
        self.run = Run(request)  # as the state that was loaded last has it
        self.ranks, self.mask_dtype = ranks, mask_dtype
        self.registry = IteratorRegistry(Position(self.run, lanes))
        self._guard = SignalGuard()

    @property
    def spec(self) -> StreamSpec:
        return self.run.spec

    def with_request(self, request: Request) -> "DatasetRuntime":
        """For a dataset that is made from this one."""
        lanes = None if request.order.is_evaluation else self._given_lanes
        return DatasetRuntime(
            request, lanes, self._allowed_changes, Ranks(*(self.ranks.chosen or (None, None))), self.mask_dtype
        )

    def position_in(self, state: State) -> Position:
        hide_workers_from_sources()
        return restore(self.request, state, self._given_lanes, self._allowed_changes)

    def restore(self, state: State) -> Position:
        position = self.position_in(state)
        self.run = position.run
        return position

    def begin(
        self,
        iterator: StreamIterator,
        is_single: bool,
        threads: int | None = None,
        timeout: float = PEER_TIMEOUT,
        looks_ahead: Callable[[], bool] = lambda: False,
        helpers: Helpers | None = None,
    ) -> None:
        """Begin a loop on this rank. With `is_single`, it gives blocks that have no batch dimension."""
        consumer = self.ranks.begin_loop(self.spec.is_finite)
        join = partial(self.ranks.join, consumer, timeout)
        threads = threads or cluster.default_threads()
        iterator.begin(Loop(consumer, threads, self._presenter(is_single), join, looks_ahead, helpers))

    def begin_in_worker(self) -> None:
        worker = get_worker_info()
        assert worker is not None
        rank, world_size = self.ranks.find(in_worker=True)
        if world_size > 1 and self.spec.is_finite and worker.id == 0:
            warn_once(
                "with DataLoader workers, ranks can get different numbers of batches, and training then hangs at the "
                "end of the pass. Use PackedLoader, or epochs=None and a fixed number of steps."
            )
        hide_workers_from_sources()
        self.registry.begin_worker_loop(worker.id)
        self._guard.install()
        consumer = ConsumerRank(rank * worker.num_workers + worker.id, world_size * worker.num_workers, is_worker=True)
        threads = cluster.default_threads(worker.num_workers)
        self.registry.own.begin(Loop(consumer, threads, self._presenter(is_single=True)))

    def _presenter(self, is_single: bool) -> Callable[[Columns], dict[str, Any]]:
        # Not a method: a cycle through `self` would keep a dropped dataset's threads running.
        ranks, labeler, mask_dtype = self.ranks, self.spec.stages.labeler, self.mask_dtype or torch.float32

        def present(fields: Columns) -> dict[str, Any]:
            ranks.check_unchanged()
            return to_batch(fields, labeler, mask_dtype, is_single)

        return present
