"""The training data as Trainer's loop sees it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from ..dataset import PackedDataset
from ..inspection.estimate import steps_in_pass
from ..loader import PackedLoader
from ..runtime.iterator import StreamIterator


def steps_for(dataset: PackedDataset, passes: float, global_batch_size: int) -> int:
    """The estimate for `num_train_epochs`. It errs on the long side, as a schedule that ends early stops learning."""
    spec = dataset.runtime.run.as_new
    if not spec.is_finite:
        raise ValueError(
            "This PackedDataset has epochs=None, so it repeats for ever and num_train_epochs has no meaning. Set "
            "max_steps, or leave epochs=None out."
        )
    found = dataset.estimate()
    shares = (min(1, passes - number) for number in range(math.ceil(passes)))
    steps = sum(share * steps_in_pass(spec, found, number, global_batch_size) for number, share in enumerate(shares))
    return max(1, math.ceil(steps * (1 + found.error * float(passes).is_integer())))


class Passes:
    """The loader without `set_epoch`: a resumed Trainer counts its epochs from 0 again, and the loader knows better.

    `before_batch` says whether training goes on. With `passes`, it also ends after so many.
    """

    def __init__(
        self,
        loader: PackedLoader,
        prepare: Callable[..., dict[str, Any]],
        before_batch: Callable[[PackedLoader], bool],
        passes: int | None,
    ) -> None:
        self._prepare, self._before_batch, self.passes = prepare, before_batch, passes
        self._loader, self.dataset, self.batch_size = loader, loader.dataset, loader.batch_size
        self._position: StreamIterator = loader._position  # noqa: SLF001 - no user needs it

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = iter(self._loader)
        if (batch := self._next(batches)) is None:  # as in a state saved at the very end of a pass
            batch = self._next(batches := iter(self._loader))
        while batch is not None:
            yield self._prepare(batch, self.dataset)
            batch = self._next(batches)

    @property
    def pass_number(self) -> int:
        return self._position.standing.position.pass_number

    @property
    def is_finished(self) -> bool:
        """Whether the last of `passes` has no further batch."""
        assert self.passes is not None
        left = self.passes - self.pass_number
        return left <= 0 or (left == 1 and self._position.is_at_end(self.batch_size))

    def _next(self, batches: Iterator[dict[str, Any]]) -> dict[str, Any] | None:
        goes_on = self._before_batch(self._loader) and self.pass_number < (self.passes or math.inf)
        return next(batches, None) if goes_on else None
