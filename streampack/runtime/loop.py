"""What the stream needs to know of the loop that takes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._util.arrays import Columns
from ..state.run import Position
from .coordinator import PassCoordinator
from .helpers import Helpers
from .ranks import ConsumerRank


@dataclass
class Loop:
    """The circumstances of one `for` loop."""

    consumer: ConsumerRank
    threads: int
    present: Callable[[Columns], Any]  # gives a batch the form in which it is handed out
    join: Callable[[Position], PassCoordinator | None] = lambda position: None
    looks_ahead: Callable[[], bool] = lambda: False  # whether the caller holds a batch that the model has not seen
    helpers: Helpers | None = None
    guards_loss: bool = False  # whether the caller copes with a batch that has no target
