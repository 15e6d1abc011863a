"""`PackedLoader`."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import inf
from threading import TIMEOUT_MAX
from typing import Any, NoReturn, SupportsFloat

import torch
from torch.distributed.device_mesh import DeviceMesh

from ._util.checks import BLOCK_SIZE, FROM_0, PROCESSES, THREADS, WEIGHT, Between, check_batch, checked
from ._util.hints import FixedSettings, NoLength, refuse_loader_options
from .blocks.stats import SourceProgress, Stats
from .dataset import PackedDataset
from .errors import ArgumentError, StreamPackError, warn_once
from .runtime.context_parallel import ContextPart
from .runtime.device import Copier, Copy
from .runtime.frameworks import Prepared, preparing_accelerator
from .runtime.helpers import Helpers
from .runtime.iterator import Batches
from .runtime.leaks import expect_model
from .runtime.loop import Caller
from .runtime.replicas import Replicas, is_whole_in_evaluation, replicas_in, replicas_under
from .runtime.splits import prepare_loop
from .runtime.store import PEER_TIMEOUT
from .state.live import describe, with_change
from .state.records import LiveValues
from .state.resume import State, changed

_BATCHES_BEFORE_A_STEP = 16  # that a loop may look at, or gather for accumulation


class PackedLoader(FixedSettings):
    """Takes the place of torch's DataLoader for a `PackedDataset`. Its batches go straight into a transformers model.

    Use it in a `for` loop, or call `next(loader)`. It works ahead in the background, and its state fits any number of
    ranks. All batches have the same shape, since the last one of a pass is filled up with padding. It is no subclass of
    DataLoader, because Accelerate rebuilds those and splits their data a second time.

    Args:
        dataset: What to batch. A new loader goes on where the last one that trained on it has stopped.
        batch_size: Blocks in this rank's batch.
        mesh: The job's `DeviceMesh`, if a model is split over several ranks. Ranks along a dimension such as "dp" or
            "fsdp" get different batches, and along "tp", "pp" or "sp" the same ones. Along "cp", each gets its part of
            every block. Trainer, Accelerate and Lightning supply the mesh by themselves.
        threads: How many threads may tokenize, where one would be slow. By default, this rank's share of the CPUs. It
            never changes the data.
        processes: So many helper processes read and tokenize, in place of this one. It never changes the data. By
            default a long run moves to one helper, on Linux, if the rank has two CPUs and the dataset runs no Python
            code of yours. 0 keeps all the work in this process.
        device: Where to move the batches. To a CUDA device they are copied ahead, from pinned memory. That is untested
            on a GPU.
        pin_memory: Put batches in pinned memory, so that your own copy to a GPU need not block.
        steps: End each `for` loop after this many batches. The next one goes on from there.
        evaluation: Start each loop at the beginning of pass 0, with the same blocks and masks.
        peer_timeout: Seconds of silence after which a rank that is waited for counts as dead.
    """

    _settable, _made_from = ("batch_size",), (PackedDataset,)

    @checked(threads=THREADS, processes=PROCESSES, device=FROM_0, peer_timeout=Between(0, inf, is_above=True))
    def __init__(
        self,
        dataset: PackedDataset,
        batch_size: int,
        *,
        mesh: DeviceMesh | None = None,
        threads: int | None = None,
        processes: int | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool = False,
        steps: int | None = None,
        evaluation: bool = False,
        peer_timeout: float = PEER_TIMEOUT,
        **_others: Any,
    ) -> None:
        refuse_loader_options(_others)
        try:
            device = None if device is None else torch.device(device)
        except (RuntimeError, ValueError) as error:
            raise ArgumentError(f"torch does not take device={device!r}: {error}") from None
        if pin_memory and not torch.accelerator.is_available():
            warn_once("pin_memory=True has no effect, as there is no accelerator")
            pin_memory = False
        self._dataset, self._runtime, self._guards_loss = dataset, dataset.runtime, False
        self._threads, self._processes, self._steps = threads, processes, steps
        self._peer_timeout = min(peer_timeout, TIMEOUT_MAX / 4)  # a thread cannot wait for longer
        self._copier = Copier(device, pin_memory)
        self._ranks = dataset.ranks
        self._context: ContextPart | None = None
        self._batches_until_attention = inf
        self._is_evaluation = evaluation or self._runtime.is_evaluation
        # Not `_iterator`: Lightning takes an attribute of that name for a DataLoader's, and clears it.
        self._position = self._runtime.new_iterator(counts_steps=steps is not None)
        self.use_replicas(None if mesh is None else replicas_in(mesh))
        self.batch_size = batch_size
        self._reset_surroundings()
        if self._helpers:
            self._helpers.start(dataset.spec)
        else:
            dataset.start_engine()

    def _reset_surroundings(self) -> None:
        """The parts that a copy of the loader does not take along."""
        self._prepared: Prepared | None = None
        self._batches: Iterator[dict[str, Any]] | None = None  # the loop that `next` is in
        self._looks_ahead: Callable[[], bool] = lambda: False
        self._held_batches: Callable[[], list[Any]] | None = None  # these two are for a caller that looks ahead
        self._last: dict[str, Any] | None = None
        self._helpers = Helpers(self._processes) if self._processes else None
        if self._helpers:
            weakref.finalize(self, self._helpers.close)  # the dataset may remember the position for longer

    @property
    def dataset(self) -> PackedDataset:
        return self._dataset

    @property
    def batch_size(self) -> int:
        """The blocks in this rank's batch. You can set it between steps, on every rank. A state does not hold it."""
        return self._batch_size

    @batch_size.setter
    @checked()
    def batch_size(self, batch_size: int) -> None:
        check_batch("batch_size", batch_size, self.dataset.spec.blocks.block_size)
        self._batch_size = batch_size

    __len__ = NoLength()

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"PackedLoader({self.dataset!r}, batch_size={self.batch_size})"

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`Accelerator.prepare` asks for our class and then passes over us, so this is the one sign that it gives."""
        accelerator = preparing_accelerator()
        if accelerator and not (self._prepared and self._prepared.accelerator is accelerator):
            self._prepared = Prepared(accelerator, self, not self.is_evaluation)
            self.use_replicas(replicas_under(accelerator), self.is_evaluation and is_whole_in_evaluation(accelerator))
            if self._copier.device is None and accelerator.device_placement:
                self._copier = Copier(accelerator.device, False)
                self._position.close()  # it may hold batches that are ready
        return type(self)

    @property
    def drop_last(self) -> NoReturn:
        """Accelerate's `skip_first_batches` asks for it, to make a DataLoader in our place."""
        raise AttributeError(
            "A PackedLoader has no drop_last, since it drops no token. If skip_first_batches has asked for it, leave "
            "that call out: after accelerator.load_state, a prepared PackedLoader stands at the next batch already. To "
            "move on by further batches, call loader.skip(n)."
        )

    def __getstate__(self) -> dict[str, Any]:
        left = "_prepared", "_batches", "_looks_ahead", "_held_batches", "_last", "_helpers"
        return vars(self) | dict.fromkeys(left)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._runtime.adopt(self._position)
        self._reset_surroundings()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._begin(self.is_evaluation)
        batches = Batches(self._position, self._take, self._steps)
        return self._prepared.follow(batches, self._position.standing.is_just_loaded) if self._prepared else batches

    def __next__(self) -> dict[str, Any]:
        """The next batch, for a loop that counts steps. Where a `for` loop would end, it raises StopIteration, once."""
        self._batches = self._batches or iter(self)
        if (batch := next(self._batches, None)) is None:
            self._batches = None
            raise StopIteration(
                "The loader has come to the end of its pass, or of its steps=. To read the corpus again and again for "
                "as many steps as you take, pass epochs=None to the PackedDataset."
            )
        return batch

    def estimate_batches(self) -> int | None:
        """About how many batches a whole loop gives on this rank, such as for a progress bar. None if it never ends."""
        if not self.dataset.spec.is_finite:
            return self._steps
        number, size = 0 if self.is_evaluation else self.pass_number, self.batch_size * self.world_size
        (batches,), _ = self.dataset.estimate_steps([number], size)
        return min(batches, self._steps or batches)

    @property
    def stats(self) -> Stats:
        """A copy of this rank's counts so far."""
        progress = self._position.progress(asks_others=False)
        return self._position.stats.frozen({name: int(own.epochs) for name, own in progress.items()})

    def progress(self) -> dict[str, SourceProgress]:
        """Each source's tokens and epochs in the whole run so far. Any one rank can ask, as it is no collective.

        The figures are off by less than one window for each lane. Batches that you skip count as read.
        """
        return self._position.progress()

    def metrics(self) -> dict[str, float]:
        """For a logger: `progress()`, and this rank's share of padding and time waited for data."""
        stats = self._position.stats
        found = {
            "data/padding": stats.padding / max(1, stats.padding + stats.tokens),
            "data/wait_seconds": stats.wait_seconds,
        }
        if self.dataset.spec.blocks.skips_repetition:
            found["data/repetitive_blocks"] = stats.repetitive_blocks
        for name, progress in self.progress().items():
            found |= {f"data/{name}/tokens": progress.tokens, f"data/{name}/epochs": progress.epochs}
        return found

    @checked(batches=FROM_0)
    def skip(self, batches: int) -> int:
        """Move on by so many batches without making them. Call it on every rank at the same step.

        It stops at the end of the pass, and gives the number that it has skipped.

        Args:
            batches: How many. With gradient accumulation, a step takes several.
        """
        if self._prepared:
            self._prepared.lacks_position = None
        if not self._position.has_begun:
            self._begin(evaluates=False)
        return self._position.skip(self.batch_size, batches)

    @checked(weights=WEIGHT, block_size=BLOCK_SIZE)
    def change(self, *, weights: Mapping[str, SupportsFloat] | None = None, block_size: int | None = None) -> None:
        """Go on with other weights or another block size, from the next batch on. No text is lost or repeated.

        Call it on every rank after the same batch, with the same values. It waits for the other ranks. The state
        remembers the change, so a job that is started again with the same script goes on with these values.

        A change takes about as long as a resume, and cuts the documents that were partly handed out. If you change
        often, begin the run with a `buffer_bytes` of about the text that one rank trains on between two changes.

        With `PackedTrainer`, call `trainer.train_loader.change` in a callback's `on_step_end`. With Lightning, call
        `trainer.train_dataloader.change` in `on_train_batch_end`.

        Args:
            weights: By the sources' names. A source that is not named keeps its weight, and 0 pauses one. A weight
                takes the place of that source's schedule.
            block_size: Tokens in a block.
        """
        if self.is_evaluation:
            raise StreamPackError("An evaluation always has the same blocks. Make another PackedDataset for it.")
        check_batch("batch_size", self.batch_size, block_size or 1)
        iterator = self._position
        self._runtime.registry.place(iterator)
        old = iterator.standing.position
        held = self._last if self._looks_ahead() and iterator.next_slot != old.slot else None
        if held and self._held_batches and not any(batch is held for batch in self._held_batches()):
            raise StreamPackError(
                "Lightning has fetched a batch ahead, and your wrapper has made a copy of it, which a change cannot "
                "replace. Give Lightning the PackedLoader itself, and edit batches in on_before_batch_transfer."
            )
        live = with_change(old.run, weights, block_size)
        self._ranks.agree(old, iterator.next_slot, describe(live), self._peer_timeout)
        if live == (old.run.record.live or LiveValues()):
            return
        new = changed(iterator.position_now(), live)  # only now have all ranks told their bookmarks
        if self.context:
            self.context.check(new.run.spec)
        prepare_loop(new.run)
        new.run.check_sources()
        if new.run.spec.blocks != old.run.spec.blocks:
            expect_model(new.run.spec.stages.labeler)
        iterator.change(new)
        self._runtime.go_on_with(new.run)
        if held:  # the caller has this very dict
            batch = self._take() or self._take()  # the change may have ended the pass
            held.clear()
            held.update(batch)
            self._last = held

    @checked()
    def context_parallel(self, own_attention: bool = False) -> AbstractContextManager[None]:
        """Put the forward and backward pass in a `with` block of this, if the mesh has a dimension called "cp".

        Inside it, torch's `scaled_dot_product_attention` also attends over the other ranks' parts of each block. The
        objective must be "clm", and `block_size` must divide by twice the number of those ranks, since each gets a
        piece from the head and one from the tail. A batch has the `shift_labels` and `position_ids` from before the
        cut. It also has the `target_count` of the whole blocks, and `num_items_in_batch`, by which a model divides the
        sum of its losses.

        torch's way cannot keep documents apart. For that, pass isolate="flex", and let your model gather the keys and
        values in the order of the ranks. With `PackedTrainer`, `ParallelismConfig(cp_size=...)` is all that you need. A
        loader that Accelerate has prepared gives whole blocks, for `accelerator.maybe_context_parallel`. None of this
        has run on a GPU.

        Args:
            own_attention: True if your model exchanges keys and values by itself.
        """
        self._batches_until_attention = inf
        context = None if own_attention or self.dataset.spec.blocks.isolate else self.context
        return context.ring_attention() if context else nullcontext()

    @checked(epoch=FROM_0)
    def set_epoch(self, epoch: int) -> None:
        """Go to the start of a pass. You do not need this, since each whole loop leads to the next pass.

        It does nothing if that pass is under way, and never undoes a state that was just loaded.

        Args:
            epoch: The number of the pass, from 0.
        """
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, in plain JSON types. One rank's serves all."""
        if not self.is_evaluation:
            self._runtime.registry.place(self._position)
        return self._position.state()

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved position. Call it on every rank. It raises StateError if the state does not fit.

        Args:
            state: What `state_dict` gave. If the ranks have no process group, pass the list of all their states.
        """
        self._position.load(self._runtime.restore(state))

    def close(self) -> None:
        """End the threads and helpers, and free their memory. Iterating again starts new ones at the same position."""
        self._position.close()
        if self._helpers:
            self._helpers.close()

    def __enter__(self) -> "PackedLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest is for the package's own use, and no part of the public API.

    @property
    def is_evaluation(self) -> bool:
        return self._is_evaluation

    @property
    def pass_number(self) -> int:
        return self._position.standing.position.pass_number

    @property
    def world_size(self) -> int:
        """How many ranks get different batches."""
        return self._ranks.world_size

    @property
    def context(self) -> ContextPart | None:
        return self._ranks.replicas.context if self._ranks.replicas else None

    def use_replicas(self, replicas: Replicas | None, gives_whole_blocks: bool = False) -> "PackedLoader":
        """For a framework. A mesh that the user has given goes first."""
        if replicas and not self._ranks.replicas:
            if replicas.context:
                replicas.context.check(self.dataset.spec)
            self._position.close()  # it may hold batches that are ready
            self._ranks, self._context = self._ranks.among(replicas), None if gives_whole_blocks else replicas.context
            if self._context and self._context.mesh is not None and not self.dataset.spec.blocks.isolate:
                self._batches_until_attention = _BATCHES_BEFORE_A_STEP
        return self

    def epochs_read(self) -> float:
        """Of the source that is furthest behind, among those that have been begun. It goes by this rank's lanes."""
        progress = self._position.progress(asks_others=False)
        begun = (progress[source.name].epochs for source in self._runtime.spec.active)
        return min(filter(None, begun), default=0.0)

    def is_at_end(self) -> bool:
        """Within a loop: whether the pass has no further batch."""
        return self._position.is_at_end()

    def expect_look_ahead(self, looks_ahead: Callable[[], bool], held_batches: Callable[[], list[Any]]) -> None:
        """While that is true, the caller holds a batch that the model has not seen, so the state stands before it."""
        self._looks_ahead, self._held_batches = looks_ahead, held_batches

    def with_guarded_loss(self) -> "PackedLoader":
        """For a caller that weighs each batch by its targets. A batch with none then needs no stand-in."""
        self._guards_loss = True
        return self

    def begin_new_run(self) -> None:
        """Start where the dataset was put, whatever earlier loaders have read."""
        self._position.stay()

    def for_evaluation(self) -> "PackedLoader":
        """The same loader with `evaluation=True`, and with a position of its own."""
        other = copy.copy(self)
        vars(other).update(_is_evaluation=True, _position=self._runtime.new_iterator(self._steps is not None))
        return other

    def _begin(self, evaluates: bool) -> None:
        finish = partial(_finish, self._context, self._copier)
        circumstances = self._threads, self._peer_timeout, self._looks_ahead, self._helpers, self._guards_loss, finish
        self._runtime.begin(self._position, evaluates, Caller(self._ranks, *circumstances, self._processes is None))

    def _take(self) -> Any:
        own = vars(self)  # an assignment would call `__setattr__`, and every call counts between two steps
        own["_batches_until_attention"] -= 1
        if self._batches_until_attention < 0:
            raise StreamPackError(
                "The mesh has context ranks, so each batch holds only this rank's part of the blocks, and attention "
                "has to reach the other parts. Put the forward and backward pass inside `with "
                "loader.context_parallel():`, in place of torch's context_parallel, which would cut them once more."
            )
        if (batch := self._position.take(self._batch_size)) is None:
            return None
        if self._copier.works_ahead:
            self._position.work_ahead(self._batch_size)
        batch = self._copier.finish(batch) if type(batch) is Copy else batch
        own["_last"] = batch if self._held_batches else None
        return batch


def _finish(context: ContextPart | None, copier: Copier, batches: list[dict[str, Any]]) -> list[Any]:
    batches = [context.cut(context.completed(batch)) for batch in batches] if context else batches
    return list(map(copier.start, batches)) if copier.is_needed else batches
