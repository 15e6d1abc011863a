"""What a dataset and its loaders share."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from .._util.arrays import Columns
from ..blocks.objectives.base import Labeler
from ..blocks.spec import StreamSpec
from ..config import Request
from ..errors import StateError, StreamPackError
from ..state import epochs
from ..state.resume import State, restore
from ..state.run import Position, Run
from . import cluster
from .automatic_helper import can_start_helpers
from .frameworks import refuse_accelerates_dataloader, require_lightning_callback
from .iterator import StreamIterator
from .leaks import expect_model
from .loop import Caller, Loop
from .ranks import ConsumerRank, Ranks
from .registry import IteratorRegistry
from .signals import SignalGuard
from .splits import NOTHING_POSTED, SplitLink, prepare_loop
from .start_log import StartLog
from .tensors import to_batches
from .workers import hide_workers_from_sources


class DatasetRuntime:
    """The working parts of a `PackedDataset`. They are no part of the public API."""

    def __init__(
        self,
        request: Request,
        lanes: int | None,
        allowed_changes: Collection[str],
        ranks: Ranks,
        mask_dtype: torch.dtype | None,
        link: SplitLink | None = None,
    ) -> None:
        self._given_lanes, self._allowed_changes = lanes, allowed_changes
        self._given, self._run = request, Run(request)
        self._link, self._followed = link, NOTHING_POSTED
        self.ranks, self.mask_dtype = ranks, mask_dtype
        self.registry = IteratorRegistry(Position(self._run, lanes))
        self._guard, self._start_log = SignalGuard(), StartLog()
        expect_model(request.stages.labeler)  # now, since a loop over DataLoader workers begins in other processes

    @property
    def run(self) -> Run:
        """As the last state or change has left it. The held-out side of a split follows its training side's."""
        if self._link and self._given.is_held_out and self._followed != (mark := self._link.mark):
            self._followed = mark
            if (request := self._link.follow(self._run.request)) is not self._run.request:
                self._run = Run(request)
                self.registry.load(Position(self._run, self._given_lanes))
        return self._run

    @property
    def request(self) -> Request:
        return self.run.request

    @property
    def spec(self) -> StreamSpec:
        return self.run.spec

    @property
    def is_evaluation(self) -> bool:
        """Whether the dataset is the held-out side of a split, all of whose passes are the same."""
        return self.request.order.is_evaluation

    def with_request(self, request: Request, link: SplitLink | None = None) -> "DatasetRuntime":
        """For a dataset that is made from this one."""
        lanes = None if request.order.is_evaluation else self._given_lanes
        ranks = Ranks(*(self.ranks.chosen or (None, None)))
        return DatasetRuntime(request, lanes, self._allowed_changes, ranks, self.mask_dtype, link or self._link)

    def position_in(self, state: State) -> Position:
        hide_workers_from_sources()
        return restore(self._given, state, self._given_lanes, self._allowed_changes)

    def restore(self, state: State) -> Position:
        self.go_on_with((position := self.position_in(state)).run)
        self._start_log.note_load()
        return position

    def go_on_with(self, run: Run) -> None:
        self._run = run
        if self._link and not self._given.is_held_out:
            self._link.post(run)

    def state(self) -> dict[str, Any]:
        """That of the one loop that has read the dataset for training."""
        own = self.registry.own
        if get_worker_info():
            hide_workers_from_sources()
            return own.state()
        if self.registry.workers_have_run:
            raise StateError(
                "DataLoader workers read their own copies of this dataset, so it does not know their position. "
                "Use PackedLoader, or torchdata's StatefulDataLoader and its state_dict()."
            )
        if (iterator := self.registry.in_use()) is not own and own.has_begun:  # torchdata may ask before any batch
            raise StateError(
                "Both a PackedLoader and another loop have begun to read this dataset, so it cannot tell which "
                "to save. Call state_dict() on the PackedLoader, or give each loop its own dataset."
            )
        return iterator.state()

    def new_iterator(self, counts_steps: bool) -> StreamIterator:
        """A position for a loader. The dataset's `set_epoch` and `load_state_dict` reach it."""
        return self.registry.new_iterator(counts_steps)

    def adopt(self, iterator: StreamIterator) -> None:
        """That of a loader that has been copied."""
        self.registry.add(iterator)

    def begin(self, iterator: StreamIterator, evaluates: bool, caller: Caller) -> None:
        """Begin a loop on this rank. An evaluation starts from the beginning, and training goes on where it is."""
        refuse_accelerates_dataloader()
        require_lightning_callback()
        prepare_loop(self.run)
        expect_model(self.request.stages.labeler)
        if evaluates:
            iterator.move(epochs.restart(iterator.standing, 0))
        else:
            self.registry.place(iterator)
        consumer = caller.ranks.begin_loop(self.spec.is_finite)
        present = self._presenter(caller, is_single=iterator is self.registry.own)  # the dataset's items are blocks
        join, threads = (
            partial(caller.ranks.join, consumer, caller.timeout),
            caller.threads or cluster.default_threads(),
        )
        may_move = caller.may_move and can_start_helpers() and cluster.default_threads() > 1  # a helper needs a CPU
        loop = Loop(consumer, threads, present, join, caller.looks_ahead, caller.helpers, caller.guards_loss, may_move)
        iterator.begin(self._with_start_log(loop, evaluates))
        if not evaluates or iterator is self.registry.own:
            self.registry.note_training(iterator)

    def begin_in_worker(self) -> Callable[[], Any]:
        """Gives the function that takes a block."""
        worker = get_worker_info()
        assert worker is not None
        refuse_accelerates_dataloader()  # a forked worker has its parent's stack
        self.ranks.check_replicas()
        rank, world_size = self.ranks.find(in_worker=True)
        is_in_group = world_size > 1 and self.ranks.has_group() and not self.is_evaluation
        if is_in_group and self.spec.is_finite:
            raise StreamPackError(
                "DataLoader workers cannot reach the other ranks, so the ranks would get different numbers of batches, "
                "and training would hang at the end of the pass. Use PackedLoader in place of the DataLoader. Or pass "
                "epochs=None and train for a fixed number of steps; a run that has begun needs allow_changes='epochs'."
            )
        hide_workers_from_sources()
        prepare_loop(self.run)
        note = self.registry.begin_worker_loop(worker.id, is_in_group)
        self._guard.install()
        consumer = ConsumerRank(rank * worker.num_workers + worker.id, world_size * worker.num_workers, is_worker=True)
        threads = cluster.default_threads(worker.num_workers)
        loop = Loop(consumer, threads, self._presenter(Caller(self.ranks), is_single=True))
        self.registry.own.begin(self._with_start_log(loop, self.is_evaluation))

        def take() -> Any:
            note((block := self.registry.own.take(1)) is None)
            return block

        return take

    def _with_start_log(self, loop: Loop, evaluates: bool) -> Loop:
        return loop if evaluates or loop.consumer.rank else replace(loop, on_open=self._start_log.begin)

    def _presenter(self, caller: Caller, is_single: bool) -> Callable[[Labeler, Columns, int], list[Any]]:
        # Not a method: a cycle through `self` would keep a dropped dataset's threads running.
        mask_dtype, start_log = self.mask_dtype or torch.float32, self._start_log

        def present(labeler: Labeler, fields: Columns, count: int) -> list[Any]:
            caller.ranks.check_unchanged()
            start_log.note_batch(caller.helpers)
            return caller.finish(to_batches(fields, count, labeler, mask_dtype, is_single))

        return present
