"""A dataset's rank, which is looked up whenever a loop begins and never when the dataset is made."""

from collections.abc import Callable
from typing import Any

from . import cluster
from .checks import check_count
from .errors import StreamPackError, warn_once
from .stream.definition import Stream
from .stream.loop import Seat
from .stream.peers import Meeting, Peers
from .stream.state import seal

PEER_TIMEOUT = 30.0


class Ranks:
    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.chosen: tuple[int, int] | None = None
        if rank is not None and world_size is not None:
            check_count("rank", rank, least=0)
            check_count("world_size", world_size, least=rank + 1)
            self.chosen = rank, world_size
        elif rank is not None or world_size is not None:
            raise ValueError("Give both rank and world_size, or neither.")
        self._of_parent: tuple[int, int] | None = None
        self._began_alone = False
        self._names: dict[tuple[Peers, int], str] = {}
        self._meetings: dict[tuple[Peers, str, int], Meeting] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask.
        return {**vars(self), "_of_parent": cluster.find_rank(), "_names": {}, "_meetings": {}}

    def find(self, in_worker: bool = False) -> tuple[int, int]:
        inherited = self._of_parent if in_worker and not cluster.has_group() else None
        return self.chosen or inherited or cluster.find_rank()

    def take_seat(self, stream: Stream, timeout: float) -> tuple[Seat, Callable[[int, int, int], Meeting | None]]:
        """Our seat, and a function that joins the other ranks at a position."""
        rank, world_size = self.find()
        peers, is_finite = cluster.find_peers(world_size), stream.order.epochs is not None
        self._began_alone = world_size == 1 and not self.chosen and not cluster.has_group()
        if world_size > 1 and is_finite and not peers:
            warn_once(
                "without a process group, ranks cannot agree on where a pass ends, and can get different numbers of "
                "batches. Call init_process_group before iterating, or use epochs=None and a fixed number of steps."
            )

        def meet(pass_number: int, slot: int, lanes: int) -> Meeting | None:
            if not peers:
                return None
            digest = seal(stream.settings(), stream.sources())
            if (peers, digest) not in self._names:
                self._names[peers, digest] = peers.name_stream(f"{digest:x}")
            name = f"{self._names[peers, digest]}/{lanes}/{world_size}/{pass_number}"
            meeting = self._meetings.setdefault((peers, name, rank), Meeting(peers, name, rank, world_size))
            # With chosen ranks, the processes may rightly read different datasets.
            meeting.join(slot, is_finite, must_agree=not self.chosen, timeout=timeout)
            return meeting

        return Seat(rank, world_size), meet

    def check_unchanged(self) -> None:
        if self._began_alone and cluster.has_group() and cluster.find_rank()[1] > 1:
            raise StreamPackError(
                "This loop began as the only rank, and a process group has been made since, so every rank would get "
                "the same data. Call init_process_group before iterating."
            )
