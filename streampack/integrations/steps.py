"""What a Trainer's steps have been: how many blocks each had, and where data was skipped."""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from .._util.checks import check_count
from ..errors import StateError, logger
from ..loader import PackedLoader
from ..state.saving import BATCH_FILE


class StepRecord:
    """It is saved in each checkpoint, so that a requeue repeats no skip and `peek` can count the steps."""

    def __init__(self, skip_steps: Iterable[int]) -> None:
        for step in (steps := sorted(set(skip_steps))):
            check_count("Each of skip_steps", step)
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
        size = loader.batch_size * accumulation * loader.dataset.runtime.ranks.find()[1]
        if size != next(reversed(self._sizes.values()), None):
            self._sizes[step if self._sizes else 1] = size
        if step in self._wanted and step not in self._skipped:
            left = self._skipped[step] = self._wanted[step]
            logger.warning("streampack: skipping the data of %d steps before step %d", left, step)
            # The last step of a pass may be a short one. An empty loop then goes on to the next pass.
            while left := left - -(-loader.skip(left * accumulation) // accumulation):
                next(iter(loader), None)
