"""Which batches each of a Trainer's steps gets, and what its checkpoints say of that."""

import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from .._util.checks import checked
from ..dataset import PackedDataset
from ..errors import StateError, logger
from ..loader import PackedLoader
from ..state.codec import BATCH_FILE, STATE_FILE


def steps_for(dataset: PackedDataset, passes: float, batch_size: int) -> int:
    """The estimate for `num_train_epochs`, with so many blocks a step over all ranks.

    It errs on the long side, as a schedule that ends early stops learning.
    """
    if not dataset.spec.is_finite:
        raise ValueError(
            "This PackedDataset has epochs=None, so it repeats for ever and num_train_epochs has no meaning. Set "
            "max_steps, or leave epochs=None out."
        )
    lengths, error = dataset.estimate_steps(range(math.ceil(passes)), batch_size)
    steps = sum(min(1, passes - number) * length for number, length in enumerate(lengths))
    return max(1, math.ceil(steps * (1 + error * float(passes).is_integer())))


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

    def __iter__(self) -> Iterator[dict[str, Any]]:
        batches = iter(self._loader)
        if (batch := self._next(batches)) is None:  # as in a state saved at the very end of a pass
            batch = self._next(batches := iter(self._loader))
        while batch is not None:
            yield self._prepare(batch, self.dataset)
            batch = self._next(batches)

    @property
    def is_finished(self) -> bool:
        """Whether the last of `passes` has no further batch."""
        assert self.passes is not None
        left = self.passes - self._loader.pass_number
        return left <= 0 or (left == 1 and self._loader.is_at_end())

    def _next(self, batches: Iterator[dict[str, Any]]) -> dict[str, Any] | None:
        goes_on = self._before_batch(self._loader) and self._loader.pass_number < (self.passes or math.inf)
        return next(batches, None) if goes_on else None


class StepRecord:
    """It is saved in each checkpoint, so that a requeue repeats no skip and `peek` can count the steps."""

    def __init__(self, skip_steps: Iterable[int]) -> None:
        steps = sorted(set(skip_steps))
        runs = (list(run) for _, run in groupby(enumerate(steps), lambda pair: pair[1] - pair[0]))
        self._wanted = {run[0][1]: len(run) for run in runs}  # the length of each run of steps, by its first
        self.load(None)

    def load(self, folder: Path | None) -> None:
        """None begins a new run."""
        saved = json.loads((folder / BATCH_FILE).read_text()) if folder and (folder / BATCH_FILE).exists() else {}
        self._skipped, self._sizes = (dict[int, int](saved.get(name, ())) for name in ("skips", "sizes"))
        step = json.loads((folder / "trainer_state.json").read_text())["global_step"] if folder else 0
        if late := [
            first for first, count in self._wanted.items() if first <= step and self._skipped.get(first) != count
        ]:
            raise StateError(
                f"skip_steps has a run of steps from {late[0]} on, but {folder} is past that step and did not skip "
                "just those. Resume from a checkpoint before it, or take them out of skip_steps."
            )

    def save(self, folder: Path) -> None:
        (folder / BATCH_FILE).write_text(
            json.dumps({"sizes": [*self._sizes.items()], "skips": [*self._skipped.items()]})
        )

    def before_batch(self, step: int, loader: PackedLoader, accumulation: int) -> None:
        """Note the step's size, and skip if that is due."""
        size = loader.batch_size * accumulation * loader.world_size
        if size != next(reversed(self._sizes.values()), None):
            self._sizes[step if self._sizes else 1] = size
        if step in self._wanted and step not in self._skipped:
            left = self._skipped[step] = self._wanted[step]
            logger.warning("streampack: skipping the data of %d steps before step %d", left, step)
            # The last step of a pass may be a short one. An empty loop then goes on to the next pass.
            while left := left - -(-loader.skip(left * accumulation) // accumulation):
                next(iter(loader), None)


@checked()
def last_complete_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The path of the newest checkpoint that was written to its end, or None if there is none.

    Args:
        output_dir: The folder in which the trainer saves its checkpoints.
    """
    for folder in _checkpoints(output_dir):
        with suppress(StateError):
            read_state(folder)
            return str(folder)
        logger.warning("streampack: passing over %s, which is incomplete", folder)
    return None


def checkpoint_to_resume(output_dir: str) -> str | None:
    """None if the run has yet to begin. A checkpoint that another Trainer wrote is not passed over in silence."""
    found = last_complete_checkpoint(output_dir)
    # Ours write the data's position before Trainer's own state, so one that was cut short has the latter only in part.
    others = (folder for folder in _checkpoints(output_dir) if not (folder / STATE_FILE).exists())
    found = found or next((str(folder) for folder in others if (folder / "trainer_state.json").exists()), None)
    if found is None:
        logger.warning("streampack: %s has no complete checkpoint, so the run begins at its first step", output_dir)
    return found


def _checkpoints(output_dir: str | os.PathLike[str]) -> list[Path]:
    """The newest first."""
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.partition("-")[2]), reverse=True)


def read_state(folder: Path) -> dict[str, Any]:
    try:
        json.loads((folder / "trainer_state.json").read_text())
        state: dict[str, Any] = json.loads((folder / STATE_FILE).read_text())
    except (OSError, ValueError) as error:
        raise StateError(
            f"{folder} is incomplete, or PackedTrainer did not write it ({error}). To keep its model and optimizer "
            "and start the data afresh, set ignore_data_skip=True."
        ) from error
    return state
