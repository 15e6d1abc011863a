"""What the stream needs to know of the loop that takes its batches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._util.arrays import Columns
from ..blocks.objectives.base import Labeler
from ..state.run import Position
from .coordinator import PassCoordinator
from .helpers import Helpers
from .ranks import ConsumerRank, Ranks
from .store import PEER_TIMEOUT


class Caller(NamedTuple):
    """What a loader has been told. A loop over the dataset itself has the defaults."""

    ranks: Ranks
    threads: int | None = None
    timeout: float = PEER_TIMEOUT
    looks_ahead: Callable[[], bool] = lambda: False  # whether it holds a batch that the model has not seen
    helpers: Helpers | None = None
    guards_loss: bool = False  # whether it copes with a batch that has no target
    finish: Callable[[list[dict[str, Any]]], list[Any]] = list  # for some batches, as soon as they have been made
    may_move: bool = False  # whether a long run may get an `AutomaticHelper`


@dataclass
class Loop:
    """The circumstances of one `for` loop."""

    consumer: ConsumerRank
    threads: int
    present: Callable[[Labeler, Columns, int], list[Any]]  # makes so many batches, in the form that is handed out
    join: Callable[[Position], PassCoordinator | None] = lambda position: None
    looks_ahead: Callable[[], bool] = lambda: False  # these three are the `Caller`'s
    helpers: Helpers | None = None
    guards_loss: bool = False
    may_move: bool = False  # the same, if this machine allows it too
    on_open: Callable[[Position], None] = lambda position: None  # before it reads from a position
