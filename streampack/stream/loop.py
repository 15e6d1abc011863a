"""What the stream needs to know of the loop that takes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..arrays import Columns
from .peers import Meeting


@dataclass(frozen=True)
class Seat:
    """One of `count` consumers. It takes the slots g with g % count == index."""

    index: int
    count: int
    is_worker: bool = False

    @property
    def keeps_filler(self) -> bool:
        """Ranks move through the slots in step. A lone rank and a DataLoader's worker have nobody to match."""
        return self.count > 1 and not self.is_worker


@dataclass
class Loop:
    """The circumstances of one `for` loop."""

    seat: Seat
    threads: int
    present: Callable[[Columns], Any]  # gives a batch the form in which it is handed out
    meet: Callable[[int, int, int], Meeting | None] = lambda *_: None  # from the pass, the slot and the lanes
    looks_ahead: Callable[[], bool] = lambda: False  # whether the caller holds a batch that the model has not seen
